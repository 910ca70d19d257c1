"""The source model's own answers, from the user's function under jax.jit."""

from functools import partial
from typing import Any

import jax
import numpy as np

from coldchain.core import progress
from coldchain.core.records import Example, Reference
from coldchain.sources import user_code
from coldchain.sources.answers import Answers, nudged
from coldchain.sources.jax import lowering
from coldchain.sources.jax.calling import TracedEntry
from coldchain.sources.jax.session import Session
from coldchain.store.arrays import Arrays, read_arrays
from coldchain.store.home import home

COMPILED_BYTES = 64 << 20  # a large model's program takes about 100 kB


def compute(session: Session, examples: list[Example]) -> Reference:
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
    answers = Answers()
    for number, example in enumerate(examples, 1):
        progress.say(f"running the source model on example {number} of {len(examples)}")
        runner, given = runners[example.entry], read_arrays(example.inputs)
        program = session.programs[example.entry]
        arguments = [weights[tensor] for tensor in program.weights], [given[name] for name in program.entry.inputs]
        if example.nudge:
            arguments = jax.tree.map(partial(nudged, seed=example.nudge), jax.device_get(arguments))
        with user_code.running(_doing(example, given)), jax.default_matmul_precision("highest"):
            written = [np.asarray(answer) for answer in runner.as_written(*arguments)]
            exact = runner.in_float32(*arguments) if runner.in_float32 and example.origin != "probe" else []
        names = program.signature.outputs
        answers.add(dict(zip(names, written, strict=True)), dict(zip(names, map(np.asarray, exact), strict=False)))
    return answers.reference()


def _doing(example: Example, inputs: Arrays) -> str:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    hint = "; if that size is not valid, say which are in `constraints`" if example.origin == "cropped" else ""
    return f"Running the model in JAX on a {example.origin} example ({shapes}{hint})"


class _Runner:
    def __init__(self, program: TracedEntry) -> None:
        self.program = program
        self.as_written = jax.jit(self._call)
        self.in_float32 = jax.jit(self._call_widened) if lowering.in_float32(program.jaxpr) else None

    def _call(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        return list(self.program.entry.call(dict(zip(self.program.weights, weights, strict=True)), inputs).values())

    def _call_widened(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        widened = lowering.in_float32(jax.make_jaxpr(self._call)(weights, inputs))
        return widened(*weights, *inputs) if widened else []
