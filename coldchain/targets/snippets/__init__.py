"""Code that loads and calls a published target, for its report. Each format fills in templates of its own."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from coldchain.core.records import Signature
from coldchain.store.rollouts import Decoding

NEW_TOKENS = 16


@dataclass(frozen=True)
class Snippet:
    title: str
    code: str
    is_tested: bool = True  # coldchain's own tests run what its template gives


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Usage:
    release: str  # its folder or URL
    target: str
    signatures: dict[str, Signature]
    shapes: dict[str, dict[str, list[int]]]  # by entry point and input: ones that are known to work
    runtimes: Sequence[str]  # that it was validated in
    integer_io: bool = False
    state: dict[str, str] = field(default_factory=dict)
    order: Sequence[str] = ()  # entry points that give the first state, and last the one that rolls it forward
    decoding: Decoding | None = None
    steps: int = 0  # how many calls the state was seen to last for

    @property
    def folder(self) -> str:
        return f"{self.release}/{self.target}" if self.release else self.target

    @property
    def is_on_the_web(self) -> bool:
        return self.release.startswith(("gs://", "gcs://", "http://", "https://"))

    def address(self, file: str) -> str:
        """For a browser, which cannot read a disk: there it is relative to the release's folder."""
        within = quote(f"{self.target}/{file}")
        scheme, _, rest = self.release.partition("://")
        if scheme in ("gs", "gcs"):
            return f"https://storage.googleapis.com/{quote(rest)}/{within}"
        return f"{self.release}/{within}" if self.is_on_the_web else within

    @property
    def main(self) -> str:
        if self.order:
            return self.order[-1]
        return "serving_default" if "serving_default" in self.signatures else next(iter(self.signatures))

    def inputs(self, entry: str) -> list[Input]:
        """But for the state."""
        return [each for each in self._inputs(entry) if each.name not in self.state]

    def takes(self, entry: str) -> list[str]:
        return [name for name in self.signatures[entry].inputs if name in self.state]

    @property
    def first_state(self) -> list[Input]:
        every = {each.name: each for entry in reversed(self.order) for each in self._inputs(entry)}
        return [every[name] for name in self.state if name in every]

    @property
    def loop(self) -> Decoding | None:
        """Only for a model that can take one token."""
        decoding = self.decoding if self.decoding and self.decoding.entry == self.main else None
        return decoding if decoding and math.prod(self.shapes[decoding.entry][decoding.tokens]) == 1 else None

    @property
    def prompt_entry(self) -> str | None:
        """The entry point that reads a whole prompt, if there is one that needs nothing else."""
        if loop := self.loop:
            for entry in self.order:
                signature, inputs = self.signatures[entry], {each.name: each for each in self.inputs(entry)}
                if loop.tokens in inputs and loop.scores in signature.outputs:
                    shapes = [signature.inputs[name].shape or () for name in inputs if name != loop.tokens]
                    declared, shape = signature.inputs[loop.tokens].shape or (), inputs[loop.tokens].shape
                    reads_many = len(shape) == 2 and shape[0] == 1 and declared[1] != 1
                    if reads_many and not any(declared[1] in each for each in shapes):
                        return entry
        return None

    @property
    def prompt(self) -> list[int]:
        loop, entry = self.loop, self.prompt_entry
        return [1] * (self.shapes[entry][loop.tokens][1] if loop and entry else 1)

    @property
    def repeats(self) -> int:
        return max(1, min(NEW_TOKENS, self.steps - 1))

    def _inputs(self, entry: str) -> list[Input]:
        specs = self.signatures[entry].inputs
        return [Input(name, spec.dtype, self.shapes[entry][name]) for name, spec in specs.items()]


def render(template: str, usage: Usage, **values: object) -> str:
    """`template` is a path within `coldchain.targets`."""
    return _templates().get_template(template).render(usage=usage, **values).strip() + "\n"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("coldchain.targets", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["literal"] = lambda value: json.dumps(value, ensure_ascii=False)  # in all four languages
    return templates
