"""The source model's own answers, from the user's function under jax.jit."""

from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from coldchain.core.records import Example, Reference, Traced
from coldchain.sources import answers, user_code
from coldchain.sources.answers import nudged
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.sources.jax import lowering
from coldchain.sources.jax.calling import TracedEntry
from coldchain.sources.jax.compiling import Jitted, compiling_ahead
from coldchain.sources.jax.session import Session
from coldchain.store.arrays import Arrays, read_arrays
from coldchain.store.home import home

COMPILED_BYTES = 64 << 20  # a large model's program takes about 100 kB


def compute(session: Session, traced: Traced) -> Reference:
    # Weights are arguments, so a new checkpoint of the same architecture finds its program compiled.
    jax.config.update("jax_compilation_cache_dir", str(home("xla")))
    jax.config.update("jax_compilation_cache_max_size", COMPILED_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    weights = dict(
        zip(session.weights, jax.device_put([each.read() for each in session.weights.values()]), strict=True)
    )
    # The conversion has these as float32, which is only right if the model widens them too.
    weights |= {tensor: weights[tensor].astype(tensor.dtype) for tensor in weights if tensor.dtype.startswith("float8")}
    runners = {name: _Runner(program) for name, program in session.programs.items()}

    @lru_cache(maxsize=1)
    def weights_with(nudge: int) -> dict[Tensor, Any]:
        return {tensor: nudged(np.asarray(each), nudge) for tensor, each in weights.items()} if nudge else weights

    def ask(example: Example, given: Arrays, widened: bool = False) -> Arrays:
        runner, program = runners[example.entry], session.programs[example.entry]
        if (function := runner.in_float32 if widened else runner.as_written) is None:
            return {}
        own = [weights_with(example.nudge)[tensor] for tensor in program.weights]
        inputs = [nudged(given[name], example.nudge) for name in program.entry.inputs]
        with user_code.running(_doing(example, given)):
            return dict(zip(program.signature.outputs, map(np.asarray, function(own, inputs)), strict=False))

    weights_of = {name: [weights[tensor] for tensor in each.weights] for name, each in session.programs.items()}

    def foreseen(example: Example) -> tuple[Jitted, list[Any], list[Any]]:
        runner, given = runners[example.entry], read_arrays(example.inputs)
        inputs = [jax.ShapeDtypeStruct(given[name].shape, given[name].dtype) for name in runner.program.entry.inputs]
        return runner.as_written, weights_of[example.entry], inputs

    with compiling_ahead([foreseen(each) for each in traced.examples if not (each.step or each.nudge)]):
        return answers.reference(traced, ask, partial(ask, widened=True))


def _doing(example: Example, inputs: Arrays) -> str:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    hint = "; if that size is not valid, say which are in `constraints`" if example.origin == "cropped" else ""
    return f"Running the model in JAX on a {example.origin} example ({shapes}{hint})"


class _Runner:
    def __init__(self, program: TracedEntry) -> None:
        self.program = program
        self.in_float32 = Jitted(self._call_widened) if lowering.in_float32(program.jaxpr) else None
        # XLA carries more than 16 bits from op to op, so a cut would add to the source's own error.
        self.as_written = Jitted(self._call, may_cut=self.in_float32 is None)

    def _call(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        return list(self.program.entry.call(dict(zip(self.program.weights, weights, strict=True)), inputs).values())

    def _call_widened(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        widened = lowering.in_float32(jax.make_jaxpr(self._call)(weights, inputs))
        return widened(*weights, *inputs) if widened else []
