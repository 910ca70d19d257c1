"""A digest of all that decides a program's answers, the same in every process."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import numpy as np

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.program import Slot, flatten


def fingerprint(jaxpr: compat.Jaxpr) -> str:
    return hashlib.sha256("".join(f"{line}\n" for line in _lines(jaxpr)).encode()).hexdigest()


def _lines(jaxpr: compat.Jaxpr) -> Iterator[str]:
    program = flatten(jaxpr)
    names: dict[Slot, str] = {}
    type_of = cache(lambda aval: aval.str_short())

    def spelled(slots: list[Slot]) -> str:
        for slot in slots:
            if slot not in names:
                identity = len(names) if slot.value is None else _text(slot.value)
                names[slot] = f"{type_of(slot.aval)}={identity}"
        return " ".join(names[slot] for slot in slots)

    yield spelled(program.inputs)
    for step in program.steps:
        params = _text(sorted(step.params.items()))
        random_layout = compat.is_threefry_partitionable(step.equation)
        yield f"{step.name}{params}({spelled(step.operands)}) {random_layout} -> {spelled(step.results)}"
    yield spelled(program.outputs)


def _text(item: Any) -> str:
    if isinstance(item, tuple | list):
        return f"[{','.join(map(_text, item))}]"
    if item is None or isinstance(item, int | float | complex | str | np.dtype):
        return repr(item)
    if compat.is_jaxpr(item):
        return fingerprint(item)
    if isinstance(item, jax.Array) and jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key):
        return _text(jax.random.key_data(item))
    if hasattr(item, "__array__") and not isinstance(item, type):
        array = np.ascontiguousarray(item)
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()}"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(item))
