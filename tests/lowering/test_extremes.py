"""Functions of numbers from the smallest float to the largest, where the runtimes' own kernels go wrong."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering.comparing import RUNTIMES, Dynamic, Suite, _answers, _wanted, floats, ints

SIZES = np.concatenate([10 ** np.arange(-37, 38.5, 0.37), [0, 1, 88.7, 4096, 1702040960, 2**34, 3.4e38, np.inf]])
NUMBERS = np.float32([*SIZES, *-SIZES, np.nan])
WAVES = {"sin": jnp.sin, "cos": jnp.cos}
OTHERS = {
    **{
        f.__name__: f for f in (jnp.exp, jnp.expm1, jnp.log, jnp.sqrt, lax.rsqrt, jnp.arcsinh, jnp.sign, lax.bessel_i0e)
    },
    "cube": lambda x: x**3.0,
    "lgamma": lambda x: lax.lgamma(jnp.where(abs(x) < 0.5, x, 3 * jnp.round(x / 3))),
    "small_sines": lambda x: jnp.sin(jnp.clip(x, -1, 1)),
}
FUNCTIONS = Suite({name: (function, NUMBERS) for name, function in (WAVES | OTHERS).items()})


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", FUNCTIONS.cases)
def test_is_right_at_every_magnitude(name, runtime):
    got, (want,) = _answers(FUNCTIONS, runtime)[0][f"{name}_y0"], _wanted(FUNCTIONS, name, 0)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=5e-6 if name in WAVES else 1e-37)


def strided(window, strides, groups=1):
    kernel, layout = floats(*window, 2 // groups, 2), ("NHWC", "HWIO", "NHWC")
    return lambda x: lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout, groups)


ONCE_WRONG = Suite(
    {
        "variance": (lambda x: jnp.var(x, -1, keepdims=True), floats(1, 8)),
        "buckets": (
            lambda x: [jnp.searchsorted(x.astype(t), x[::-1].astype(t)) for t in "iI?"],
            ints(0, 7),
        ),
        "long_strides": (lambda x: [strided((3, 1), (2, 2), groups)(x) for groups in (1, 2)], floats(2, 6, 4, 2)),
        "long_dynamic_strides": (strided((2, 1), (1, 2)), Dynamic("2, n, 4, 2")),
    },
    sizes=[{"n": 5}],
)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", ONCE_WRONG.cases)
def test_matches_jax(name, runtime):
    ONCE_WRONG.check(name, runtime)
