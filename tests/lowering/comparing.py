"""Run JAX functions in the real runtimes, many to a model, and compare with JAX."""

import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jax
import numpy as np
import support

from coldchain.graph import ops, storage
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.sources.jax import lowering
from coldchain.targets.base import Plan

RUNTIMES = list(support.RUNTIMES)


@dataclass(frozen=True)
class Dynamic:
    """Random floats of a symbolic shape, such as "batch, 3"."""

    shape: str

    def array(self, sizes):
        shape = [eval(size, {}, dict(sizes)) for size in self.shape.split(",")]
        return np.random.default_rng(shape).standard_normal(shape, np.float32)


def traced(function, inputs, constraints=()):
    scope = jax.export.SymbolicScope(constraints)
    types = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(x.shape, scope=scope), np.float32) if type(x) is Dynamic else x
        for x in inputs
    ]
    return jax.make_jaxpr(function)(*types)


def graph_of(function, *inputs, constraints=()):
    jaxpr = traced(function, inputs, constraints)
    shapes = [tuple(size if isinstance(size, int) else None for size in aval.shape) for aval in jaxpr.in_avals]
    arguments = [ops.placeholder(aval.dtype.name, shape) for aval, shape in zip(jaxpr.in_avals, shapes, strict=True)]
    results = lowering.lower(jaxpr, arguments)
    return Graph({f"x{i}": x for i, x in enumerate(arguments)}, {f"y{i}": y for i, y in enumerate(results)})


@dataclass(eq=False)
class Suite:
    """`cases[name]` is a function and its inputs. Each is run once for each of `sizes`."""

    cases: dict
    sizes: list = field(default_factory=lambda: [{}])
    constraints: tuple = ()
    tolerance: float = 1e-4

    def check(self, name, runtime):
        for sizes, outputs in enumerate(_answers(self, runtime)):
            for index, want in enumerate(_wanted(self, name, sizes)):
                got = outputs[f"{name}_y{index}"]
                assert got.shape == want.shape
                if want.dtype.kind in "biu":
                    np.testing.assert_array_equal(got, want)
                else:
                    want = want.astype(np.float32)
                    sizable = abs(want[np.isfinite(want) & (want != 0)])  # padding says nothing about the scale
                    scale = np.median(sizable) if sizable.size else 0
                    np.testing.assert_allclose(got, want, self.tolerance, self.tolerance * scale, err_msg=f"y{index}")

    def inputs(self, name, sizes):
        return [x.array(self.sizes[sizes]) if type(x) is Dynamic else x for x in self.cases[name][1:]]


@cache
def _wanted(suite, name, sizes):
    compiled = jax.jit(suite.cases[name][0])
    return [np.asarray(y) for y in jax.tree.leaves(compiled(*suite.inputs(name, sizes)))]


@cache
def _optimized(suite):
    whole = Graph({}, {})
    for name, case in suite.cases.items():
        graph = graph_of(*case, constraints=suite.constraints)
        whole.inputs |= {f"{name}_{key}": value for key, value in graph.inputs.items()}
        whole.outputs |= {f"{name}_{key}": value for key, value in graph.outputs.items()}
    return storage.save(support.optimized(Model({DEFAULT_ENTRY: whole})))


@cache
def _answers(suite, runtime):
    format, model, running = support.format_of(runtime), storage.load(_optimized(suite)), support.started(runtime)
    format.legalize(model)
    with tempfile.TemporaryDirectory() as folder:
        format.write(model, format.options(format=format.name), Plan(), Path(folder))
        running.load(Path(folder))
        calls = [
            {f"{name}_x{i}": x for name in suite.cases for i, x in enumerate(suite.inputs(name, sizes))}
            for sizes in range(len(suite.sizes))
        ]
        return [running.call(DEFAULT_ENTRY, inputs).outputs for inputs in calls]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)
