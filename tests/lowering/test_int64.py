"""int64 is exact where a runtime has it. TF.js takes it only where 32 bits are enough."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax import lax
from lowering.comparing import Dynamic, Suite, graph_of

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.graph.ir import DEFAULT_ENTRY, Model

LIMITS = np.iinfo(np.int64)
VALUES = np.int64([LIMITS.min, LIMITS.min + 1, LIMITS.max, LIMITS.max // 3, 2**53 + 1, -(2**40) - 7, 2**32, 2**31, 97])
VALUES = np.concatenate([VALUES, [0, 1, -1, 2, -7, 31, 33, 63]])
PAIRS = [x.ravel() for x in np.meshgrid(VALUES, VALUES)]
TABLE = np.arange(97, dtype=np.float32)
BINARY = (
    *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.max, lax.lt, lax.bitwise_and),
    *(lax.bitwise_xor, lax.bitwise_or, lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical),
)
UNARY = (jnp.abs, jnp.sign, lax.clz, lax.population_count, jnp.sort, jnp.argsort, jnp.cumsum, jnp.argmax, jnp.min)
EXACT = Suite(
    {
        "binary": (lambda a, b: [function(a, b) for function in BINARY], *PAIRS),
        "unary": (lambda x: [*(function(x) for function in UNARY), x @ x, lax.top_k(x, 3)], VALUES),
        "casts": (lambda x: [x.astype(t).astype(np.int64) for t in ("int32", "uint32", "int8", "float32")], VALUES),
        "bits": (lambda x: (x.view(np.int32), x.view(np.uint8)[::-1].view(np.int64)), VALUES),
        "indices": (lambda x: (jnp.asarray(TABLE)[x % 97], jnp.take(TABLE, x, fill_value=-1), x.at[x].add(x)), VALUES),
        "buckets": (lambda x: jnp.searchsorted(np.sort(VALUES[::2]), x), VALUES),
        "seeds": (lambda x: jax.random.bits(jax.random.key(x[3]), (3,), np.uint32).astype(np.int64), VALUES),
    },
    tolerance=0,
)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("runtime", ["litert", "tensorflow"])
@pytest.mark.parametrize("name", EXACT.cases)
def test_is_exact(name, runtime):
    EXACT.check(name, runtime)


def wide(x):
    return x.astype(np.int64)


IDS = np.int32([2**31 - 1, -(2**31), 0, 5, -98])
FITTING = Suite(
    {
        "lookup": (lambda x: jnp.asarray(TABLE)[wide(x) % 97], IDS),
        "wrapped": (lambda x: (x * 2654435761 + 2**40).astype(np.int32), wide(IDS)),
        "positions": (lambda x: (jnp.arange(x.shape[0]) + 1, (x > 0).sum(), x.argmax(), x.argsort()), Dynamic("n")),
        "clipped": (lambda x: wide(jnp.clip(x * 100, -50, 50)), Dynamic("n")),
        "counted": (lambda x: lax.fori_loop(0, wide(x[3]), lambda i, total: total + 2 * i, 0), IDS),
    },
    sizes=[{"n": 7}],
)


@pytest.mark.parametrize("name", FITTING.cases)
def test_tfjs_takes_what_fits(name):
    FITTING.check(name, "wasm")


@pytest.mark.parametrize(
    ("function", "x", "fix"),
    [
        (lambda x: x % 97, VALUES, "input 'x0'.*`dtype: int32`"),
        (lambda x: wide(x) * 1000003 % 97, IDS, "Mul.*compute it in int32"),
        (lambda x: wide(x) < 2**40 * (x > 0), IDS, "32 bits"),
        (wide, TABLE, "Cast.*clip"),
    ],
)
def test_tfjs_refuses_what_may_not_fit(function, x, fix, tmp_path):
    with pytest.raises(UnsupportedError, match=fix):
        support.write_model(Model({DEFAULT_ENTRY: graph_of(function, x)}), "wasm", tmp_path)


@pytest.mark.parametrize("runtime", ["wasm", "cpu"])
def test_tfjs_raises_when_a_sum_leaves_32_bits(runtime):
    model = Model({DEFAULT_ENTRY: graph_of(lambda x: wide(x).sum(), IDS[:2])})
    assert support.run_model(model, {"x0": np.int32([2**31 - 2, 1])}, runtime)["y0"] == 2**31 - 1
    with pytest.raises(ColdchainError):
        support.run_model(model, {"x0": np.int32([2**31 - 1, 1])}, runtime)
