"""A TensorFlow source, released from after its first part. The whole model's examples pass through that part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.core.records import Reference, Signature, Snapshot, TensorSpec, Traced, digest_of
from coldchain.sources import sizes
from coldchain.sources.base import Frontend
from coldchain.sources.tensorflow import binding
from coldchain.sources.tensorflow.frontends import TensorFlowFrontend

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.sources.tensorflow.opened import OpenedSource
    from coldchain.store.arrays import Arrays

MAX_ERROR = 1e-4
PROVED_ON = 4  # examples


class AfterFrontend(Frontend):
    """The rest of the model stands in for the source, once the two parts together have given the source's answers."""

    def __init__(self, whole: TensorFlowFrontend) -> None:
        self.worker = whole.worker
        self._whole = whole

    def trace(self, config: Config, snapshot: Snapshot) -> Traced:
        from coldchain.sources.tensorflow import cutting
        from coldchain.store.arrays import put_arrays, read_arrays

        scopes, whole = config.source.after or [], self._whole.trace(config, snapshot)
        if any(example.step for example in whole.examples):
            raise UnsupportedError("`source.after` cannot cut a model with state. Save the later layers as a model.")
        rest = self._back(config, snapshot)
        with _runnable(cutting.front(self._whole.model(config, snapshot), scopes)) as front:
            passed = [put_arrays(front.call(each.entry, read_arrays(each.inputs))) for each in whole.examples]
        examples = [each.model_copy(update={"inputs": new}) for each, new in zip(whole.examples, passed, strict=True)]
        signatures = {}
        for name, graph in rest.entries.items():
            pairs = [(old.inputs, new) for old, new in zip(whole.examples, passed, strict=True) if old.entry == name]
            calls = [(read_arrays(old), read_arrays(new)) for old, new in pairs]
            types = {key: binding.spec_of(x.dtype, x.inferred_shape) for key, x in graph.inputs.items()}
            signatures[name] = _worded(types, whole.signatures[name], calls)
        words = {word for each in signatures.values() for word in sizes.dimensions(each.inputs.values())}
        constraints = [each for each in whole.constraints if words.issuperset(sizes.words(each))]
        changes = {"signatures": signatures, "examples": examples, "constraints": constraints}
        traced = whole.model_copy(update={"digest": digest_of(whole.digest, scopes, signatures), **changes})
        self._require_same_answers(config, snapshot, whole, traced)
        return traced

    def convert(self, config: Config, snapshot: Snapshot, traced: Traced) -> Model:
        from coldchain.sources import guarding

        model = self._back(config, snapshot)
        for name, graph in model.entries.items():
            guarding.guard(graph, traced.signatures[name].inputs, traced.constraints, tied=())
        return model

    def reference(self, config: Config, snapshot: Snapshot, traced: Traced) -> Reference:
        from coldchain.sources.tensorflow import reference

        def as_it_is(name: str, signature: Signature) -> binding.Binding:
            inputs, outputs = ({key: key for key in side} for side in (signature.inputs, signature.outputs))
            return binding.Binding(signature=signature, source=name, inputs=inputs, outputs=outputs)

        with _runnable(self._back(config, snapshot)) as rest:
            return reference.reference(
                rest, {name: as_it_is(name, each) for name, each in traced.signatures.items()}, traced
            )

    def text_scopes(self, config: Config, snapshot: Snapshot) -> list[str]:
        from coldchain.sources.tensorflow import cutting

        return cutting.text_scopes(self._back(config, snapshot))

    def _back(self, config: Config, snapshot: Snapshot) -> Model:
        from coldchain.sources.tensorflow import cutting

        return cutting.back(self._whole.model(config, snapshot), config.source.after or [])

    def _require_same_answers(self, config: Config, snapshot: Snapshot, whole: Traced, traced: Traced) -> None:
        from coldchain.core.differences import relative_error
        from coldchain.store.arrays import read_arrays

        theirs, ours = (
            frontend.reference(config, snapshot, each.model_copy(update={"examples": each.examples[:PROVED_ON]}))
            for frontend, each in ((self._whole, whole), (self, traced))
        )
        for want, got in zip(map(read_arrays, theirs.outputs), map(read_arrays, ours.outputs), strict=True):
            if not all(relative_error(got[name], want[name]) <= MAX_ERROR + theirs.own_error for name in want):
                raise ColdchainError("The model's two parts do not give its own answers. Remove `source.after`.")


@contextmanager
def _runnable(model: Model) -> Iterator[OpenedSource]:
    """As a SavedModel that nothing has optimized."""
    from coldchain.quantization.plan import Plan
    from coldchain.sources.tensorflow.saved_models import OpenedSavedModel
    from coldchain.store.home import scratch
    from coldchain.targets.registry import FORMATS

    for node in model.all_nodes():
        node.op = "Const" if node.op == "Variable" else node.op
    with scratch() as folder:
        format = FORMATS["saved_model"]
        format.write(model, format.options(format=format.name), Plan(), folder)
        yield OpenedSavedModel(folder)


def _worded(inputs: dict[str, TensorSpec], whole: Signature, calls: Sequence[tuple[Arrays, Arrays]]) -> Signature:
    """An open axis has the word of the whole model's axis whose sizes it has on every example, or one of its own."""
    found = [sizes.found_in(given, whole.inputs) for given, _ in calls]
    known = {tuple(each[word] for each in found): word for word in reversed(sizes.dimensions(whole.inputs.values()))}

    def worded(name: str, spec: TensorSpec) -> TensorSpec:
        shape = [
            size or known.get(tuple(passed[name].shape[axis] for _, passed in calls), f"axis_{axis}_of_{name}")
            for axis, size in enumerate(spec.shape or ())
        ]
        return TensorSpec(dtype=spec.dtype, shape=spec.shape and tuple(shape))

    return Signature(inputs={name: worded(name, spec) for name, spec in inputs.items()}, outputs=whole.outputs)
