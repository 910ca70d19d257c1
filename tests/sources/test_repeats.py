import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from coldchain.sources.jax import repeats

LAYERS = 60


@pytest.fixture(autouse=True)
def short_programs_too(monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_STEPS", 100)
    monkeypatch.setattr(repeats, "STEPS_PER_COMPILE", 1)


@pytest.fixture
def compiles():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def stacked(layer):
    def model(weights, x, cache):
        first = x
        for index in range(LAYERS):
            x, cache = layer(index, jnp.tanh(x @ weights[index]), cache, first)
        return [x, cache, first, 2.5]

    return model


def with_cache(index, x, cache, first):
    cache = lax.dynamic_update_slice(cache, x[None], (index, 0, 0))
    return x + cache[index // 2], cache


def with_numbers_of_its_own(index, x, cache, first):
    sign = jnp.sign(1 / (x * x * [0.0, -0.0][index % 2]))  # equal in Python, but not the same
    return x * (1 + index / 100) + sign * 0.1 + np.full(4, index / 50, np.float32), cache


def with_operands_swapped(index, x, cache, first):
    y = jnp.sin(x)
    return (y - x if index % 3 else x - y) + first, cache


def with_values_passed_through(index, x, cache, first):
    same = jax.device_put(lax.stop_gradient(jnp.copy(x)))
    return jax.checkpoint(jax.nn.relu)(same) + first, jax.device_put(lax.stop_gradient(cache))


def with_strides_and_dead_code(index, x, cache, first):
    jnp.linalg.inv(x @ x.T + index)
    return x + jnp.tile(first[:, index % 2 :: 2], 2), cache.at[index].add(x)


def with_random_keys(index, x, cache, first):
    return x + jax.random.uniform(jax.random.fold_in(jax.random.key(1), index), x.shape), cache


def with_branches_and_sorting(index, x, cache, first):
    x = lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)
    return jnp.cumsum(jnp.sort(x, 1), 0) / 2, cache


def with_a_mesh(index, x, cache, first):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    return lax.with_sharding_constraint(x + first, jax.NamedSharding(mesh, jax.P("rows"))), cache


def arguments():
    random = np.random.default_rng(0)
    shapes = (LAYERS, 4, 4), (3, 4), (LAYERS, 3, 4)
    return [jnp.asarray(random.normal(size=shape) * 0.3, jnp.float32) for shape in shapes]


@pytest.mark.parametrize(
    "layer",
    [
        with_cache,
        with_numbers_of_its_own,
        with_operands_swapped,
        with_values_passed_through,
        with_strides_and_dead_code,
        with_random_keys,
        with_branches_and_sorting,
        with_a_mesh,
    ],
)
def test_pieces_answer_as_the_model_does_and_leave_its_inputs_alone(layer, compiles):
    model, given = stacked(layer), arguments()
    wanted = model(*given)
    run = repeats.in_pieces(jax.make_jaxpr(model)(*given))
    compiles.clear()

    for inputs in (given, given, [np.asarray(each) for each in given]):
        for got, want in zip(run(*inputs), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    assert 0 < len(compiles) <= LAYERS // 5
    for after, before in zip(given, arguments(), strict=True):
        np.testing.assert_array_equal(after, before)


def with_no_two_alike(index, x, cache, first):
    return lax.integer_pow(x, index), cache


def with_an_effect(index, x, cache, first):
    jax.debug.print("{}", index)
    return x, cache


def with_64_bits_for_a_while(index, x, cache, first):
    with jax.enable_x64(True):
        return ((x.astype("float64") + 1e9) - 1e9).astype("float32"), cache


@pytest.mark.parametrize("layer", [with_no_two_alike, with_an_effect, with_64_bits_for_a_while])
def test_other_programs_stay_whole(layer):
    assert repeats.in_pieces(jax.make_jaxpr(stacked(layer))(*arguments())) is None


def test_a_program_that_may_span_devices_stays_whole(monkeypatch):
    jaxpr = jax.make_jaxpr(stacked(with_a_mesh))(*arguments())
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert repeats.in_pieces(jaxpr) is None


DEEP = """
def f(x):
    x = x.astype("%s")
    for _ in range(60):
        x = jnp.sin(x) * 0.75 + x * 0.5
    return x.astype("float32")
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_float32_program_is_cut_for_each_shape_and_16_bits_stay_whole(project, monkeypatch, dtype):
    results = []
    in_pieces = repeats.in_pieces
    monkeypatch.setattr(repeats, "in_pieces", lambda jaxpr: results.append(in_pieces(jaxpr)) or results[-1])
    model = jax.jit(project.define(DEEP % dtype)["f"])
    project.trace(inputs={"x": {"shape": ["n", 3]}})

    answers = project.answers()

    assert all(results)
    assert len(results) == len({inputs["x"].shape for inputs, _ in answers}) > 1
    for inputs, outputs in answers:
        np.testing.assert_allclose(outputs["output"], model(inputs["x"]), rtol=1e-6)
