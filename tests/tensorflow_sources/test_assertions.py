import numpy as np
import pytest
import support

from coldchain.core.errors import GateError

GOOD = np.array([[1, 2, 3], [4, 5, 6]], "f")


def asserting(tf, x):
    tf.debugging.assert_non_negative(x[:, 0], message="no debts")
    tf.debugging.assert_less_equal(tf.shape(x)[0], 4)
    x = tf.debugging.check_numerics(tf.ensure_shape(x, [None, 3]), "x")

    def capped():
        tf.Assert(x[0, 1] < 100, [x])
        return x

    def step(at, total):
        tf.debugging.assert_none_equal(x[at, 2], 13.0)
        return at + 1, total + x[at]

    rows = tf.cond(x[0, 0] > 0, capped, lambda: -x)
    return tf.while_loop(lambda at, _: at < tf.shape(x)[0], step, (0, rows[0]))[1]


def save(tf, folder, function, *shapes):
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    specs = [tf.TensorSpec(shape, name=name) for name, shape in zip("xy", shapes, strict=False)]
    module.f = tf.function(lambda *inputs: {"out": module.scale * function(*inputs)}, specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.f)
    return module.f


def changed(at, value):
    x = GOOD.copy()
    x[at] = value
    return x


@pytest.mark.parametrize("runtime", support.RUNTIMES)
def test_a_release_rejects_what_its_source_rejects(tf, source, tmp_path, runtime):
    function = save(tf, tmp_path / "saved", lambda x: asserting(tf, x), [None, None])
    loaded = source({"x": GOOD}, source={"saved_model": "saved"}, inputs={"x": {"shape": ["batch", 3]}})
    (tmp_path / "out").mkdir()
    support.write_model(loaded.model, runtime, tmp_path / "out")
    running = support.started(runtime)
    running.load(tmp_path / "out")
    bad = [changed((1, 0), -1), np.ones((5, 3), "f"), changed((1, 1), np.inf), changed((0, 1), 200)]
    for x in [*bad, changed((1, 2), 13)]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(x)
        with pytest.raises(GateError):
            running.call("serving_default", {"x": x})
    for x in (GOOD, np.array([[0, 200, 1]], "f")):
        np.testing.assert_allclose(running.call("serving_default", {"x": x}).outputs["out"], function(x)["out"])


def test_assertions_that_fixed_shapes_settle_leave_nothing(tf, source, tmp_path):
    def function(x):
        tf.debugging.assert_equal(tf.shape(x)[1], 3)
        return x

    save(tf, tmp_path / "saved", function, [None, None])
    loaded = source({"x": GOOD}, source={"saved_model": "saved"}, inputs={"x": {"shape": [2, 3]}})
    assert {node.op for node in support.optimized(loaded.model).all_nodes()} == {"Placeholder", "Const", "Mul"}


@pytest.mark.parametrize("named", [False, True])
def test_only_axes_that_the_config_names_alike_have_to_be_equal(tf, source, tmp_path, named):
    save(tf, tmp_path / "saved", lambda x, y: x + y, [None, 3], [None, 3])
    inputs = {name: {"shape": ["rows", 3]} for name in "xy" if named}
    loaded = source({"x": GOOD, "y": GOOD}, source={"saved_model": "saved"}, inputs=inputs)
    if named:
        with pytest.raises(GateError, match="axis 0 of x and axis 0 of y to have one size, rows"):
            loaded.run(x=GOOD, y=GOOD[:1])
    else:
        np.testing.assert_allclose(loaded.run(x=GOOD, y=GOOD[:1])["out"], 2 * (GOOD + GOOD[:1]))


def test_a_table_of_positions_bounds_the_length(tf, source, tmp_path):
    def function(x, y):
        return x * y + tf.gather(np.arange(12, dtype="f"), tf.range(2, tf.shape(x + y)[1] + 2)[None])

    save(tf, tmp_path / "saved", function, [None, None], [None, None])
    assert source({"x": GOOD, "y": GOOD}, source={"saved_model": "saved"}).traced.constraints == ["axis_1 <= 10"]
