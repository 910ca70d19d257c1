import numpy as np
import pytest
import support

from coldchain.core.records import Example
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.store.arrays import put_arrays
from coldchain.targets.tfjs import limits


def verdict(folder, function, array):
    x = ops.placeholder(array.dtype.name, array.shape)
    support.write_model(Model({DEFAULT_ENTRY: Graph({"x": x}, {"y": function(x)})}), "wasm", folder)
    return limits.check(folder, [Example(entry=DEFAULT_ENTRY, inputs=put_arrays({"x": array}))])


def test_an_integer_that_float32_lacks_stops_a_release(tmp_path):
    found = verdict(tmp_path, lambda x: ops.sub(ops.add(x, 2**24), x), np.array([1, 2], np.int32))
    assert not found.passed
    assert "16,777,217" in found.detail


def test_large_tensors_and_floats_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PHONE_TEXTURE", 8)
    found = verdict(tmp_path, lambda x: ops.div(ops.mul(x, x), x), np.full((9, 9), 300, np.float32))
    assert found.passed
    assert "up to 9 pixels a side" in found.detail
    assert "reaches 9e+04" in found.detail


@pytest.mark.slow
def test_webgpu_gives_the_right_answer(browser_installed):
    x, weights = ops.placeholder("float32", (None, 4)), np.arange(12, dtype=np.float32).reshape(4, 3)
    model = Model({DEFAULT_ENTRY: Graph({"x": x}, {"y": ops.elementwise("Relu", ops.matmul(x, ops.const(weights)))})})
    rows = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    got = support.run_model(model, {"x": rows}, "webgpu")["y"]
    np.testing.assert_allclose(got, np.maximum(rows @ weights, 0), rtol=1e-5, atol=1e-5)
