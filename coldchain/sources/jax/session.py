"""The one model that this process has loaded and traced. Loading another leaves no trace of the first."""

from contextlib import nullcontext, suppress

import jax

from coldchain.config.schema import Config
from coldchain.core.errors import TransientError
from coldchain.core.records import Snapshot, Traced, digest_of
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Value
from coldchain.sources import checkpoints, examples, fetching, guarding, sizes, user_code
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.sources.jax import dimensions, exports, linen_params, lowering, models, settling, weights
from coldchain.sources.jax.adapter import Adapter
from coldchain.sources.jax.calling import Entry, TracedEntry
from coldchain.store.arrays import Array

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_traceback_filtering", "off")  # `user_code` picks the frames to show
linen_params.spare_plain_checks()
_CLEAN_SETTINGS = dict(jax.config.values)
_current: "Session | None" = None


def start(config: Config, snapshot: Snapshot) -> "Session":
    global _current
    _current = None
    user_code.unload()
    for name, value in jax.config.values.items():
        if value != _CLEAN_SETTINGS.get(name, value):
            with suppress(RuntimeError):  # the number of devices is fixed once JAX has started
                jax.config.update(name, _CLEAN_SETTINGS[name])
    _current = Session(config, snapshot)
    return _current


def resume(config: Config, snapshot: Snapshot, traced: Traced) -> "Session":
    """The session that gave `traced`, or a new one that is proved to be the same."""
    if _current and _current.digest == traced.digest and _current.config.source == config.source:
        return _current
    session = start(config, snapshot)
    if session.digest != traced.digest:
        raise TransientError(
            "The model changed while it was being released. Run again; if this repeats, "
            "look for unseeded random numbers or the time of day in the model's code."
        )
    return session


class Session:
    def __init__(self, config: Config, snapshot: Snapshot) -> None:
        self.config = config
        self.constraints = list(config.constraints)
        self.programs: dict[str, TracedEntry] = {}
        with fetching.opened(snapshot) if config.source.url else nullcontext() as path:
            adapters: dict[str, Adapter] = {}
            if path and config.source.jax_export:
                config, adapters[DEFAULT_ENTRY] = exports.load(config, path)
                self.config = config
            else:
                saved = checkpoints.read_tree(path) if path else None
                adapters = models.load(config, saved, snapshot)
            entries = [Entry(name, config.entries[name], adapter) for name, adapter in adapters.items()]
            sizes.require_known(self.constraints, [entry.dimensions for entry in entries])
            for entry in entries:
                self.programs[entry.name] = dimensions.trace(entry, config, self.constraints)
                lowering.check(self.programs[entry.name].jaxpr)
            needed = dict.fromkeys(tensor for program in self.programs.values() for tensor in program.weights)
            self.weights = weights.store(list(needed), snapshot)
            for program in self.programs.values():
                self._settle_doubts(program)
        identities = {name: self._identity(program) for name, program in self.programs.items()}
        self.digest = digest_of(identities, self.constraints)

    def traced(self) -> Traced:
        signatures = {name: program.signature for name, program in self.programs.items()}
        config = self.config.model_copy(update={"constraints": self.constraints})
        return Traced(
            digest=self.digest,
            signatures=signatures,
            examples=examples.collect(config, signatures),
            weight_bytes=sum(weight.nbytes for weight in self.weights.values()),
            constraints=self.constraints,
        )

    def converted(self) -> Model:
        return Model({name: self._graph(program) for name, program in self.programs.items()})

    def _settle_doubts(self, program: TracedEntry) -> None:
        if program.doubts:
            config = self.config.model_copy(update={"constraints": self.constraints})
            example = examples.first(config, program.entry.name, program.signature)
            settling.settle(program, example, self.constraints, self._array)

    def _array(self, tensor: Tensor) -> Array:
        """Also of a tensor that only another path needs."""
        return self.weights[tensor].read() if tensor in self.weights else tensor.read()

    def _identity(self, program: TracedEntry) -> object:
        stored = [(tensor.name, self.weights[tensor]) for tensor in program.weights]
        return lowering.fingerprint(program.jaxpr), program.signature, stored

    def _graph(self, program: TracedEntry) -> Graph:
        inputs = {
            name: ops.placeholder(spec.dtype, tuple(None if isinstance(n, str) else n for n in spec.shape or ()), name)
            for name, spec in program.signature.inputs.items()
        }
        outputs = lowering.lower(program.jaxpr, [*map(self._value, program.weights), *inputs.values()])
        graph = Graph(inputs, dict(zip(program.signature.outputs, outputs, strict=True)))
        guarding.guard(graph, program.signature.inputs, self.constraints)
        return graph

    def _value(self, tensor: Tensor) -> Value:
        weight = self.weights[tensor]
        if weight.offset is not None:
            return ops.variable(weight.read(), tensor.name)
        return ops.stored(weight.blob.digest, weight.dtype, weight.shape, tensor.name)
