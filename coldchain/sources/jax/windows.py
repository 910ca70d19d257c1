"""The least sizes at which a model's windows fit, where it has nothing to say below them."""

from bisect import bisect_left
from typing import Any

from coldchain.sources import sizes
from coldchain.sources.jax.lowering.dimensions import may_be_zero
from coldchain.sources.jax.lowering.program import Step, flatten
from coldchain.sources.jax.lowering.rules.emptiness import reduced_empty_axes, unfitting_windows

LARGEST = 1 << 16


def least_sizes(jaxpr: Any) -> list[str]:
    """A model that sums over no windows has an answer there, and is converted to give it, which costs two copies a
    layer. Most give an empty array, or the NaN of a mean over nothing, and are spared that."""
    steps = list(flatten(jaxpr).all_steps())
    if any(map(_absorbs, steps)) and not any(map(_divides, steps)):
        return []
    least: dict[str, int] = {}
    for count in {str(count) for step in steps for _, count in unfitting_windows(step).values()}:
        if len(words := sizes.words(count)) == 1:
            (word,) = words
            size = bisect_left(range(LARGEST), True, lo=1, key=lambda n: sizes.holds(f"{count} >= 1", {word: n}))
            least[word] = max(size, least.get(word, 1))
    return [f"{word} >= {size}" for word, size in sorted(least.items()) if 1 < size < LARGEST]


def _absorbs(step: Step) -> bool:
    """Whether an empty operand can give a result that is not empty."""
    joins = step.name in ("concatenate", "pad") and _may_be_empty(step.operands) and not _may_be_empty(step.results)
    return joins or (step.name not in ("reduce_max", "reduce_min") and any(reduced_empty_axes(step)))


def _divides(step: Step) -> bool:
    return step.name == "dim_as_value" and may_be_zero(step.params["dim"])


def _may_be_empty(slots: list[Any]) -> bool:
    return any(may_be_zero(size) for slot in slots for size in slot.aval.shape)
