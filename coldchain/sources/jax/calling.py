"""One entry point as a function of flat weights and inputs, and its trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from coldchain.config.schema import EntryPoint
from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Signature, TensorSpec
from coldchain.graph.ops import LARGE_BYTES
from coldchain.sources import names, sizes, user_code
from coldchain.sources.checkpoints.tensors import Tensor, Tree, map_leaves, tensors_of
from coldchain.sources.jax import structure, weights
from coldchain.sources.jax.adapter import Adapter
from coldchain.sources.jax.branches import Doubt, noting_doubts
from coldchain.store.arrays import Array

HALF_FLOATS = ("float16", "bfloat16")
NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class TracedEntry:
    entry: "Entry"
    jaxpr: Any  # closed; takes `weights`, then the inputs
    weights: list[Tensor]  # only those that an output depends on
    signature: Signature
    doubts: dict[Doubt, str]  # where the model may take a path that this trace lacks, and the lines that ask


class Entry:
    def __init__(self, name: str, options: EntryPoint, model: Adapter) -> None:
        self.name, self.options, self.model = name, options, model
        declared = [leaf for _, leaf in names.walk(options.inputs)]
        self.dtypes = [leaf.dtype for leaf in declared]
        if "string" in self.dtypes:
            raise UnsupportedError("JAX has no strings. Turn text into numbers before the model, and declare those.")
        self.inputs = {  # no runtime's caller can make bfloat16
            name: TensorSpec(dtype="float32" if leaf.dtype == "bfloat16" else leaf.dtype, shape=tuple(leaf.shape))
            for name, leaf in zip(names.input_paths(options.inputs), declared, strict=True)
        }
        self.dimensions = sizes.dimensions(self.inputs.values())
        self.doing = "Tracing the model" if name == "serving_default" else f"Tracing the entry point {name}"
        self._as_fields = self._tried_fields = self._dict_failed = False
        self._known: dict[Tensor, Array] = {}  # passed as plain values, not as weights
        self._variables: Tree = None

    def trace(self, size_of: Mapping[str, Any], doubts: dict[Doubt, str] | None = None) -> TracedEntry:
        """With each dynamic dimension as a number or a symbol. `doubts` is filled even if the trace fails."""
        doubts = {} if doubts is None else doubts
        inputs = [
            jax.ShapeDtypeStruct([size_of.get(size, size) for size in spec.shape or ()], np.dtype(spec.dtype))  # type: ignore[arg-type]
            for spec in self.inputs.values()
        ]
        inputs = [item.update(dtype=jax.dtypes.canonicalize_dtype(item.dtype)) for item in inputs]
        output_names: list[str] = []

        def flat(arrays: list[Any], values: list[Any]) -> list[Any]:
            outputs = self.call(dict(zip(tensors, arrays, strict=True)), values)
            output_names[:] = outputs
            return list(outputs.values())

        # Finding the variables counts too: a jitted function that it traces is not traced again.
        with (
            user_code.running(self.doing, self.model.use.reference),
            jax.default_matmul_precision("highest"),
            noting_doubts(size_of, doubts),
        ):
            if self._variables is None:
                self._variables = self.model.variables(self._arguments, inputs)
            tensors = [tensor for tensor in tensors_of(self._variables) if tensor not in self._known]
            closed = jax.make_jaxpr(flat)([weights.abstract(tensor) for tensor in tensors], inputs)
        always = [False] * len(tensors) + [True] * len(inputs)
        live, used = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=always)
        jaxpr = ClosedJaxpr(live, closed.consts)  # without what no output needs
        outputs = {name: _spec(aval, size_of) for name, aval in zip(output_names, closed.out_avals, strict=True)}
        needed = [tensor for tensor, is_used in zip(tensors, used, strict=False) if is_used]
        return TracedEntry(self, jaxpr, needed, Signature(inputs=self.inputs, outputs=outputs), doubts)

    def call(self, arrays: Mapping[Tensor, Any], inputs: Sequence[Any]) -> dict[str, Any]:
        """The user's own code, on traced values."""

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf in self._known:
                return self._known[leaf]
            array = arrays[leaf] if leaf in arrays else _stand_in(leaf)
            return jax.random.wrap_key_data(array, impl=leaf.key_kind) if leaf.key_kind else array

        result = self.model.apply(map_leaves(value_of, self._variables), self._arguments(inputs))
        outputs = structure.named_outputs(result, self.options.outputs)
        return {name: x.astype(jnp.float32) if x.dtype.name in HALF_FLOATS else x for name, x in outputs.items()}

    def adapt_to(self, error: BaseException | None) -> bool:
        """Change how the model is called, if this failure suggests a way that has not been tried."""
        if not self._known and (isinstance(error, NEEDS_A_VALUE) or "Tracer" in str(error) or "traced" in str(error)):
            # A saved step, flag or list of sizes may steer Python code, which a traced value cannot.
            small = [tensor for tensor in tensors_of(self._variables) if tensor.nbytes < LARGE_BYTES]
            settings = [t for t in small if (not t.shape or np.dtype(t.dtype).kind in "iub") and not t.key_kind]
            self._known = {tensor: tensor.read() for tensor in settings}
            if self._known:
                return True
        if not self._tried_fields and any(isinstance(member, Mapping) for member in self.options.inputs.values()):
            self._as_fields = self._tried_fields = True
            self._dict_failed = "'dict'" in str(error) or isinstance(error, KeyError)
            return True
        if self._as_fields and not self._dict_failed:  # that was not it, and the first failure is the one to report
            self._as_fields = False
            return True
        return False

    def _arguments(self, inputs: Sequence[Any]) -> list[Any]:
        typed = (x.astype(dtype) if dtype == "bfloat16" else x for x, dtype in zip(inputs, self.dtypes, strict=True))
        return structure.nested_inputs(self.options.inputs, typed, self.model.input_classes(), self._as_fields)


def _stand_in(tensor: Tensor) -> Any:
    """For a tensor that the trace did not need. Should it be needed after all, NaN will show it."""
    abstract = weights.abstract(tensor)
    return jnp.full(abstract.shape, jnp.nan if jnp.issubdtype(abstract.dtype, jnp.floating) else 0, abstract.dtype)


def _spec(aval: Any, size_of: Mapping[str, Any]) -> TensorSpec:
    words = {str(size): word for word, size in size_of.items()}
    shape = tuple(words.get(str(size), str(size)) if jax.export.is_symbolic_dim(size) else size for size in aval.shape)
    return TensorSpec(dtype=aval.dtype.name, shape=shape)
