"""How far a target may be from its source."""

import math
from collections.abc import Iterable

from coldchain.core.records import OutputError, Record
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS

DEFAULT_MAX_ERROR = {32: 1e-4, 16: 1e-2, 8: 5e-2, 4: 0.25}
DEFAULT_MAX_KL = {32: 1e-4, 16: 1e-3, 8: 1e-2, 4: 0.1}
INTEGER_IO_ROOM = 2  # int8 inputs and outputs bring an error of their own, which no bits can buy back


class Budget(Record):
    max_error: float
    max_kl: float
    is_default: bool
    is_exact: bool = False  # no id may differ
    aim: float = 1.0  # the share of it that is meant for the weights and activations

    def error_for(self, output: OutputError) -> float:
        return 0.0 if self.is_exact and output.meaning == "ids" else self.max_error

    def kl_for(self, output: OutputError) -> float:
        """Probabilities in 8 bits round their tail to zero, which only a user's own limit holds against them."""
        return math.inf if self.is_default and output.meaning != "logits" else self.max_kl

    def used_by(self, outputs: Iterable[OutputError]) -> float:
        """1 is all of it. It grows in proportion to the noise in a model, as KL grows with its square."""
        shares = [0.0]
        for output in outputs:
            shares.append(_share(output.error, self.error_for(output)))
            shares.append(math.sqrt(_share(output.kl or 0, self.kl_for(output))))
        return max(shares)


def budget_of(target: Target) -> Budget:
    if target.max_error or target.max_kl:
        return Budget(max_error=target.max_error or math.inf, max_kl=target.max_kl or math.inf, is_default=False)
    modes = FORMATS[target.format].modes
    bits = (modes | {"auto": 8, "fit": min(modes.values())}).get(target.quantize, 32)
    room = INTEGER_IO_ROOM if getattr(target, "integer_io", False) else 1
    max_error, max_kl = DEFAULT_MAX_ERROR[bits] * room, DEFAULT_MAX_KL[bits] * room**2
    return Budget(max_error=max_error, max_kl=max_kl, is_default=True, is_exact=bits == 32, aim=1 / room)


def _share(spent: float, limit: float) -> float:
    return 0.0 if not spent else spent / limit if limit and math.isfinite(spent) else math.inf
