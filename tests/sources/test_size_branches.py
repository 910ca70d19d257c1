import jax
import numpy as np
import pytest
import support

from coldchain.core.errors import ColdchainError, GateError

PAIR = {"q": {"shape": ["b", "n", 4]}, "k": {"shape": ["b", "m", 4]}}


def pair(n, m, rows=(2, 2)):
    random = np.random.default_rng(0)
    return {"q": random.standard_normal((rows[0], n, 4), "f"), "k": random.standard_normal((rows[1], m, 4), "f")}


def trace(project, body, **options):
    code = (
        f"SCALES = {{5: 3.0}}\ndef f(q, k):\n    (b, n, _), m, y = q.shape, k.shape[1], q.sum(1) + k.sum(1)\n    {body}"
    )
    function = project.define(code)["f"]
    project.trace(inputs=PAIR, examples=project.examples(**pair(6, 10)), **options)
    return function


@pytest.mark.parametrize(
    "condition",
    [
        "n == m",
        "q.shape != k.shape",
        "n % 2",
        "n % 2 == 0",
        "(n + m) // 2 == 16",
        "n * m == 49",
        "n in (1, 64)",
        "n in {1, 64}",
        "SCALES.get(n)",
        "len({n, m}) == 1",
        "not n - 1",
        "n == 8.0",
        "(n, m) == (32, 16)",
        "n == m and b == 3",
        "n % 4 == 1 and n > 40",
        "n == m and n > 40",
        "np.array_equal(q.shape, k.shape)",
    ],
)
def test_a_branch_that_the_trace_lacks_is_refused_with_its_line(project, condition):
    with pytest.raises(ColdchainError, match=r"(?s)takes another path.*models\.py:5 in f\n    return 2 \* y if"):
        trace(project, f"return 2 * y if {condition} else y")


@pytest.mark.parametrize(
    ("body", "stated", "constraints"),
    [
        ("return y[0][None] if b == 1 else y", [], []),
        ("assert q.shape[0] == k.shape[0] and q.shape[1:] != (n + 1, 4)\n    return y", [], []),
        ("return y + jax.nn.dot_product_attention(*(x[:, :, None] for x in (q, k, k))).sum((1, 2))", [], []),
        ("return 2 * y if n == m else y", ["n != m"], ["n != m"]),
        ("return 2 * y if n == m else y", ["n < m"], ["n < m"]),
        ("return 2 * y if n % 2 == 1 else y", ["n % 2 == 0"], ["n % 2 == 0"]),
        ("assert n != 3\n    return y", [], ["n != 3"]),
        ("return y if m > 0 else -y", [], ["m >= 1"]),
        ("return y + jnp.take(jnp.ones((12, 4)), jnp.arange(n)[None] + 2, 0).sum(1)", [], ["n <= 10"]),
        ("return y + jnp.ones(12)[jnp.arange(m)].sum()", [], ["m <= 12"]),
        ("return y + jnp.ones(12)[jnp.minimum(jnp.arange(m), 11)].sum()", [], []),
        ("return y + jnp.ones(12).at[jnp.arange(m)].get(mode='clip').sum()", [], []),
    ],
)
def test_what_is_assumed_of_a_model_that_has_one_path(project, body, stated, constraints):
    trace(project, body, constraints=stated)
    assert project.traced.constraints == constraints


@pytest.mark.parametrize(
    ("runtime", "mode"), [*((name, "none") for name in support.RUNTIMES), ("litert", "dynamic"), ("wasm", "float16")]
)
def test_a_release_raises_outside_its_constraints(project, runtime, mode, tmp_path):
    function = trace(project, "return 2 * y if n > 8 else y", constraints=["n <= 8", "m % 2 == 0"])
    support.write_model(project.convert(), runtime, tmp_path, mode)
    running = support.started(runtime)
    running.load(tmp_path)
    for outside in (pair(9, 2), pair(8, 3), pair(8, 2, rows=(1, 3))):
        with pytest.raises(GateError, match="The model needs" if runtime == "tensorflow" else None):
            running.call("serving_default", outside)
        got = running.call("serving_default", pair(8, 2)).outputs["output"]
        np.testing.assert_allclose(got, function(**pair(8, 2)), atol=1e-5)


def test_a_model_without_constraints_has_no_checks(project):
    project.define("def f(x):\n    return x + 1")
    project.trace(inputs={"x": {"shape": ["b", 3]}})
    assert not project.convert().entries["serving_default"].effects


EMPTY = """
def f(x):
    rest = x[:, 3:]
    pooled = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 4, 1), (1, 4, 1), "VALID")
    slid = jax.lax.conv_general_dilated(x, jnp.ones((5, 4, 3)), (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))
    halved = jax.lax.reduce_window(x[:, 1::2, None], 0.0, jax.lax.add, (3, 1, 1, 3), (3, 1, 1, 1), "SAME")
    return {
        "pool": pooled.sum(1),
        "convolution": slid.sum(1),
        "product": rest.mT @ rest,
        "all": (rest > 0).all(1),
        "prod": rest.prod(1),
        "max": rest.max(1, initial=-5.0),
        "einsum": jnp.einsum("bcde,ez->bcdz", halved, jnp.ones((4, 3))).sum((0, 1)),
    }
"""


@pytest.mark.parametrize("runtime", support.RUNTIMES)
def test_axes_that_are_empty_at_some_sizes(project, runtime):
    function = jax.jit(project.define(EMPTY)["f"])
    assert project.trace(inputs={"x": {"shape": ["b", "n", 4]}}).constraints == []
    calls = [{"x": pair(n, 1)["q"]} for n in (9, 3, 1)]
    for call, got in zip(calls, support.run_model(project.convert(), calls, runtime), strict=True):
        for name, want in function(call["x"]).items():
            np.testing.assert_allclose(got[name], want, atol=1e-5, err_msg=name, strict=True)
