import numpy as np
import pytest
import support

from coldchain.core.errors import ColdchainError, ConfigError

IMAGE = {"x": {"shape": ["batch", "height", "width", 2]}}
SEQUENCE = {"x": {"shape": [1, "length", 2]}}
POOL = "jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), 'VALID')"


def trace(project, body, inputs, shape, **options):
    function = project.define(f"def f(x):\n    b, h, w, c = (*x.shape, 0, 0)[:4]\n    {body}")["f"]
    if shape:
        options["examples"] = project.examples(x=np.random.default_rng(0).standard_normal(shape))
    project.trace(inputs=inputs, **options)
    return function


@pytest.mark.parametrize(
    ("body", "inputs", "shape", "derived"),
    [
        (f"return {POOL}.mean((1, 2))", IMAGE, (2, 16, 12, 2), ["height >= 2", "width >= 2"]),
        ("return x[:, 1:].reshape(-1)", {"x": {"shape": ["b", "n"]}}, (2, 6), ["b*n - b >= 0"]),
        ("return jax.image.resize(x, (b, 2 * h, 2 * w, c), 'nearest')", IMAGE, (2, 6, 4, 2), []),
        (
            "return x.reshape(b, h // 4, 4, w // 2, 2, c).mean((2, 4))",
            IMAGE,
            (2, 16, 12, 2),
            ["mod(height, 4) == 0", "mod(width, 2) == 0"],
        ),
        (f"return x + {POOL}.repeat(2, 1).repeat(2, 2)", IMAGE, None, ["mod(height, 2) == 0", "mod(width, 2) == 0"]),
        ("return x + jnp.arange(40.0).reshape(20, 2)[:h]", SEQUENCE, (1, 8, 2), ["length <= 20"]),
        (
            "return x + jax.lax.dynamic_slice_in_dim(jnp.arange(40.0).reshape(20, 2), 0, h)",
            SEQUENCE,
            None,
            ["length <= 20"],
        ),
        ("assert h < 10\n    return x * h", SEQUENCE, (1, 8, 2), ["length <= 9"]),
        ("return x[:, :3].reshape(1, 6)", SEQUENCE, (1, 8, 2), ["length >= 3"]),
        ("return jnp.pad(x, ((0, 0), (2, 2), (0, 0)), 'reflect')", SEQUENCE, (1, 8, 2), ["length >= 3"]),
        (
            "return x.reshape(1, -1, 4, 2).sum(2) + jnp.ones((5, 2))[: h // 4]",
            SEQUENCE,
            (1, 8, 2),
            ["mod(length, 4) == 0", "floordiv(length, 4) <= 5"],
        ),
    ],
)
def test_what_the_model_cannot_run_without_is_assumed(project, body, inputs, shape, derived):
    function = trace(project, body, inputs, shape)
    assert project.traced.constraints == derived
    calls = [given for given, _ in project.answers()]
    assert len({call["x"].shape[1] for call in calls}) == 2
    for call, got in zip(calls, support.run_model(project.convert(), calls, "tensorflow"), strict=True):
        np.testing.assert_allclose(got["output"], function(call["x"]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return x * 2 if h > 16 else x", r'constraints: \["length <= 16"\]'),
        ("return x * 2 if h >= 4 else x", r'constraints: \["length >= 4"\]'),
        ("return sum(x[:, i] for i in range(h))", r"8 for length"),
        ("return x.reshape(b, 16)", r"8 for length"),
        ("return x.reshape(b, -1) @ jnp.ones((16, 3))", r"8 for length"),
    ],
)
def test_a_model_that_depends_on_the_size_is_refused_by_dimension_and_line(project, body, words):
    with pytest.raises(ColdchainError, match=rf"(?s)with a dynamic length\. .*models\.py:4 in f.*{words}"):
        trace(project, body, {"x": {"shape": ["batch", "length", 2]}}, (2, 8, 2))


def test_stated_constraints_settle_it_and_name_the_outputs_sizes(project):
    body = "return x.reshape(1, -1, 4, 2) if h > 16 else x"
    trace(project, body, SEQUENCE, (1, 24, 2), constraints=["length > 16", "length % 4 == 0"])
    assert project.traced.signatures["serving_default"].outputs["output"].shape == (1, "length_over_4", 4, 2)
    assert [given["x"].shape[1] for given, _ in project.answers()] == [24, 20, 24]


@pytest.mark.parametrize("constraint", ["lenght <= 5", "length is small", "length <= ("])
def test_a_bad_constraint_is_a_config_error(project, constraint):
    with pytest.raises(ConfigError):
        trace(project, "return x", SEQUENCE, None, constraints=[constraint])


def test_a_fault_at_any_size_is_reported_with_real_sizes(project):
    with pytest.raises(ColdchainError, match=r"Tracing the model failed.*\(1, 8, 2\)"):
        trace(project, "return x + jnp.ones(3)", SEQUENCE, (1, 8, 2))


def test_examples_of_many_lengths_are_each_traced_once(project):
    log = project.folder / "traced"
    project.write(f"def f(x):\n    print(x.shape[1], file=open({str(log)!r}, 'a'), flush=True)\n    return x.sum(1)")
    files = [project.examples(f"{n}.npz", x=np.full((1, n, 2), n, np.float32)) for n in range(3, 9)]
    project.trace(inputs=SEQUENCE, examples=files)
    log.unlink()
    project.assert_computes(lambda x: x.sum(1))
    assert sorted(map(int, log.read_text().split())) == list(range(3, 9))
