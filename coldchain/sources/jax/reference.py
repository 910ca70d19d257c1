"""The source model's own answers, from the user's function under jax.jit."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from coldchain.core.records import Example, Reference, Traced
from coldchain.sources import answers, user_code
from coldchain.sources.answers import nudged
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.sources.jax import lowering, repeats
from coldchain.sources.jax.calling import TracedEntry
from coldchain.sources.jax.session import Session
from coldchain.store.arrays import Arrays, read_arrays
from coldchain.store.home import home

COMPILED_BYTES = 64 << 20  # a large model's program takes about 100 kB
MANY_SHAPES = 4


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
        with user_code.running(_doing(example, given)), jax.default_matmul_precision("highest"):
            return dict(zip(program.signature.outputs, map(np.asarray, function(own, inputs)), strict=False))

    _compile_side_by_side(runners, weights, traced)
    return answers.reference(traced, ask, partial(ask, widened=True))


def _compile_side_by_side(runners: dict[str, "_Runner"], weights: dict[Tensor, Any], traced: Traced) -> None:
    """JAX compiles anew for each shape, which for texts of many lengths takes far longer than the calls."""
    distinct: dict[tuple[_Runner, tuple[Any, ...]], None] = {}
    for example in (each for each in traced.examples if not (each.step or each.nudge)):
        given, runner = read_arrays(example.inputs), runners[example.entry]
        inputs = tuple(
            jax.ShapeDtypeStruct(given[name].shape, given[name].dtype) for name in runner.program.entry.inputs
        )
        distinct[runner, inputs] = None

    def compile_for(runner: _Runner, inputs: tuple[Any, ...]) -> None:
        with suppress(Exception), jax.default_matmul_precision("highest"):  # the call itself will say what is wrong
            with tracing, user_code.running("Tracing the model"):
                lowered = runner.as_written.lower([weights[tensor] for tensor in runner.program.weights], list(inputs))
            if lowered:
                lowered.compile()

    tracing = threading.Lock()  # a user's code need not be safe for threads
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MANY_SHAPES)) as threads:
        for runner, inputs in distinct if len(distinct) >= MANY_SHAPES else ():
            threads.submit(compile_for, runner, inputs)


def _doing(example: Example, inputs: Arrays) -> str:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    hint = "; if that size is not valid, say which are in `constraints`" if example.origin == "cropped" else ""
    return f"Running the model in JAX on a {example.origin} example ({shapes}{hint})"


class _Jitted:
    """A function of weights and inputs, compiled for each shape: whole, or in pieces if it repeats itself."""

    def __init__(self, function: Callable[[list[Any], list[Any]], list[Any]], may_cut: bool = True) -> None:
        self._whole, self._may_cut = jax.jit(function), may_cut
        self._in_pieces: dict[Hashable, Callable[..., list[Any]] | None] = {}

    def __call__(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        cut = self._cut(weights, inputs)
        return cut(*weights, *inputs) if cut else list(self._whole(weights, inputs))

    def lower(self, weights: list[Any], inputs: list[Any]) -> jax.stages.Lowered | None:
        return None if self._cut(weights, inputs) else self._whole.lower(weights, inputs)

    def _cut(self, weights: list[Any], inputs: list[Any]) -> Callable[..., list[Any]] | None:
        key = tuple((each.shape, each.dtype) for each in inputs)
        if self._may_cut and key not in self._in_pieces:
            self._in_pieces[key] = repeats.in_pieces(self._whole.trace(weights, inputs).jaxpr)
            self._may_cut = self._in_pieces[key] is not None  # other shapes will hardly differ
        return self._in_pieces.get(key)


class _Runner:
    def __init__(self, program: TracedEntry) -> None:
        self.program = program
        self.in_float32 = _Jitted(self._call_widened) if lowering.in_float32(program.jaxpr) else None
        # XLA carries more than 16 bits from op to op, so a cut would add to the source's own error.
        self.as_written = _Jitted(self._call, may_cut=self.in_float32 is None)

    def _call(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        return list(self.program.entry.call(dict(zip(self.program.weights, weights, strict=True)), inputs).values())

    def _call_widened(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        widened = lowering.in_float32(jax.make_jaxpr(self._call)(weights, inputs))
        return widened(*weights, *inputs) if widened else []
