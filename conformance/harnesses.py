"""JAX's harnesses, their inputs, and the answers that JAX gives."""

import hashlib
import warnings
import zlib
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.internal_test_util import test_harnesses

from coldchain.core.differences import relative_error
from coldchain.graph import ops
from coldchain.graph.ir import Graph
from coldchain.sources.jax import lowering
from coldchain.store import arrays
from coldchain.store.arrays import Arrays

DTYPES = (np.float32, np.int32, np.bool_)
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


@cache
def by_name() -> dict[str, Any]:
    """Those in float32, int32 or bool that JAX itself runs on a CPU, as `group/name`."""
    found, seen = {}, Counter[str]()
    for harness in test_harnesses.all_harnesses:
        if harness.dtype in DTYPES and harness.filter("cpu"):
            name = f"{harness.group_name}/{harness.name}"
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name}_{seen[name]}"] = harness
    return found


def example(name: str, folder: Path) -> tuple[Arrays, Arrays]:
    """Inputs and JAX's outputs. They are kept in `folder`, since compiling takes longer than converting."""
    file = folder / f"jax-{jax.__version__}" / hashlib.sha256(name.encode()).hexdigest()[:24]
    if not file.exists():
        harness = by_name()[name]
        inputs = [np.asarray(x) for x in harness.dyn_args_maker(np.random.RandomState(zlib.crc32(name.encode())))]
        # JavaScript has no negative NaN, and which operations make one depends on the processor.
        inputs = [np.where(np.isnan(x), abs(x), x) if x.dtype.kind == "f" else x for x in inputs]
        outputs = jax.tree.leaves(jax.jit(_reference(harness), compiler_options=QUICK_TO_COMPILE)(*inputs))
        named = {f"input_{index}": _storable(x) for index, x in enumerate(inputs)}
        named |= {f"output_{index}": _storable(y) for index, y in enumerate(outputs)}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".part").write_bytes(arrays.pack(named))
        file.with_suffix(".part").replace(file)
    saved = arrays.unpack(file.read_bytes())
    inputs_, outputs_ = ({key: x for key, x in saved.items() if key.startswith(role)} for role in ("input", "output"))
    return inputs_, outputs_


def lowered(name: str) -> Graph:
    jaxpr = _trace(name)
    dtypes = ["float32" if aval.dtype.name in ("bfloat16", "float16") else aval.dtype.name for aval in jaxpr.in_avals]
    arguments = [ops.placeholder(dtype, aval.shape) for dtype, aval in zip(dtypes, jaxpr.in_avals, strict=True)]
    results = lowering.lower(jaxpr, arguments)
    return Graph(
        {f"input_{index}": value for index, value in enumerate(arguments)},
        {f"output_{index}": value for index, value in enumerate(results)},
    )


def narrowness(name: str, inputs: Arrays, outputs: Arrays) -> float:
    """How far 16-bit arithmetic takes a harness from its float32 evaluation. A release's budget widens by this too."""
    wide = lowering.in_float32(_trace(name))
    pairs = zip(wide(*inputs.values()), outputs.values(), strict=True) if wide else ()
    return max((relative_error(np.asarray(exact), output) for exact, output in pairs), default=0.0)


def _trace(name: str) -> Any:
    harness = by_name()[name]
    with warnings.catch_warnings(action="ignore"):  # some discard imaginary parts on purpose
        return jax.make_jaxpr(harness.dyn_fun)(*harness.dyn_args_maker(np.random.RandomState(0)))


def _reference(harness: Any) -> Any:
    """An unstable sort may leave ties in any order. Of its right answers, ours is always the stable one."""
    if harness.group_name != "sort":
        return harness.dyn_fun
    axis, keys = harness.params["dimension"], harness.params["num_keys"]
    return lambda *operands: jax.lax.sort(operands, axis, is_stable=True, num_keys=keys)


def _storable(x: Any) -> Any:
    """16-bit floats cross a model's edges as float32, and 64-bit values as JAX narrows them."""
    x = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
    return x.astype(np.float32) if x.dtype.name in ("bfloat16", "float16") else x
