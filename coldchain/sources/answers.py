"""The source model's answers, and what rounding alone does to them."""

from collections.abc import Callable

import numpy as np

from coldchain.core import progress
from coldchain.core.differences import relative_error
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Blob, Example, Reference, Traced
from coldchain.sources import samples, sizes
from coldchain.store.arrays import Array, Arrays, put_arrays
from coldchain.store.rollouts import Call, Roller, Rollout

NUDGE = 2.0**-20  # about what a few layers' sums lose in float32

Ask = Callable[[Example, Arrays], Arrays]
"""Calls the example's entry point on these inputs, with the example's nudge."""


def reference(traced: Traced, ask: Ask, ask_in_float32: Ask) -> Reference:
    """`ask_in_float32` gives nothing unless the source computes in 16 bits."""
    answered: dict[int, tuple[Example, Blob, Blob | None]] = {}
    own_error, in_32_bits = 0.0, set[str]()
    as_written, widened = _Source(traced, ask), _Source(traced, ask_in_float32)
    for done, index in enumerate(_order(traced.examples), 1):
        progress.say(f"running the source model on example {done} of {len(traced.examples)}")
        example = traced.examples[index]
        try:
            inputs, outputs = as_written.run(example)
            exact = widened.run(example)[1] if example.origin != "probe" and example.entry not in in_32_bits else {}
        except _Exhausted:
            continue
        in_32_bits |= {example.entry} if not exact and example.origin != "probe" else set()
        errors = (relative_error(outputs[name], each) for name, each in exact.items() if each.dtype.kind == "f")
        own_error = max([own_error, *filter(np.isfinite, errors)])
        if example.step and not example.nudge:
            example = example.model_copy(update={"inputs": put_arrays(inputs)})
        answered[index] = example, put_arrays(outputs), put_arrays(exact) if exact else None
    rows = [answered[index] for index in sorted(answered)]
    examples = [example for example, _, _ in rows]
    return Reference(
        outputs=[outputs for _, outputs, _ in rows],
        widened=[exact for _, _, exact in rows],
        own_error=own_error,
        inputs={index: answered[index][0].inputs for index in sorted(answered)},
        samples={} if examples[0].nudge else samples.taken(traced.signatures, examples, ask),
    )


def nudged(array: Array, seed: int) -> Array:
    """With its last bits changed, the other way for `-seed`.

    Equal numbers stay equal. Whole and other short numbers stay exact, as they may be ids, masks or thresholds.
    """
    if not seed or array.dtype != np.float32:
        return array
    bits = np.ascontiguousarray(array).view(np.uint32)
    hashed = (bits * np.uint32(pow(2654435761, abs(seed), 2**32))).view(np.int32)
    with np.errstate(invalid="ignore", over="ignore"):
        moved = array + array * (hashed.astype(np.float32) * np.float32(np.sign(seed) * NUDGE / 2**31))
        is_exact = (bits % 4096 == 0) | (array == np.rint(array)) | ~np.isfinite(moved)
    return np.where(is_exact, array, moved).reshape(array.shape)


def _order(examples: list[Example]) -> list[int]:
    """Each rollout from its start, and each nudge once."""
    rollouts = {each.step.rollout: index for index, each in enumerate(examples) if each.step}

    def key(index: int) -> tuple[int, int, int]:
        step = examples[index].step
        return examples[index].nudge, rollouts[step.rollout] if step else index, step.index if step else 0

    return sorted(range(len(examples)), key=key)


class _Exhausted(Exception):
    """The model cannot take a call that we made up to lengthen a rollout."""


class _Source(Roller):
    def __init__(self, traced: Traced, ask: Ask) -> None:
        super().__init__(lambda entry, inputs: ask(self._example.model_copy(update={"entry": entry}), inputs))
        self._traced = traced
        self._example = traced.examples[0]
        self._exhausted: set[Blob] = set()

    def run(self, example: Example) -> tuple[Arrays, Arrays]:
        if example.nudge != self._example.nudge:
            self.forget()
        self._example = example
        if example.step and example.step.made_up and example.step.rollout in self._exhausted:
            raise _Exhausted
        try:
            return super().run(example)
        except _Exhausted:
            self._exhausted |= {example.step.rollout} if example.step else set()
            raise

    def advance(self, rollout: Rollout, call: Call, inputs: Arrays) -> Arrays:
        is_optional = call.made_up and not self._example.nudge  # a nudged call has been made without the nudge
        try:
            self._require_fit(call.entry, inputs)
            outputs = super().advance(rollout, call, inputs)
        except ColdchainError:
            if is_optional:
                raise _Exhausted from None
            raise
        if is_optional and outputs and not _is_sound(rollout, inputs, outputs):
            raise _Exhausted
        return outputs

    def _require_fit(self, entry: str, inputs: Arrays) -> None:
        specs = self._traced.signatures[entry].inputs
        found = sizes.found_in(inputs, specs)
        fix = "Give fewer calls in a row, or give the first state in the examples."
        for name, spec in specs.items():
            wanted = sizes.shape_at(spec, found)
            if spec.shape is not None and list(inputs[name].shape) != wanted:
                raise ColdchainError(
                    f"Rolled forward on its state, {entry} gets `{name}` of shape {list(inputs[name].shape)} where "
                    f"its other inputs ask for {wanted}. {fix}"
                )
        if unmet := sizes.broken(self._traced.constraints, found):
            raise ColdchainError(f"Rolled forward on its state, {entry} passes the limit `{unmet[0]}`. {fix}")


def _is_sound(rollout: Rollout, inputs: Arrays, outputs: Arrays) -> bool:
    """Not once the model is past its last position: it gives NaN, or finds no free place in its cache."""
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
        return False
    pairs = [(inputs[name], outputs[new]) for name, new in rollout.state.items() if new in outputs and name in inputs]
    pairs = [(before, after) for before, after in pairs if before.dtype.kind == "f" and before.shape == after.shape]
    used_before, used_after = (sum(np.count_nonzero(pair[side]) for pair in pairs) for side in (0, 1))
    kept = sum(np.count_nonzero((before == after) & (before != 0)) for before, after in pairs)
    return not (rollout.counts_positions and used_after <= used_before < 2 * kept)
