import numpy as np
import pytest

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model
from coldchain.quantization import rounding, weights
from coldchain.quantization.rounding import FLOAT16, Storage


def rounded_as(array, storage):
    if not storage.by_channel:
        return rounding.whole(array, storage)
    layout = rounding.Layout(array.shape, storage.axes)
    return rounding.by_channel(layout.matrix(array), layout, storage)


def channels(seed):
    """Columns whose ranges differ by orders of magnitude, one of them all zero."""
    rng = np.random.default_rng(seed)
    array = (rng.normal(rng.normal(), size=(40, 30)) * 10.0 ** rng.uniform(-6, 3, 30)).astype("float32")
    array[:, 3] = array[5] = 0
    return array


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("storage", "steps"), [(Storage("int8", (1,), 1e12), 127), (Storage("uint16"), 32000)])
def test_each_channel_is_within_a_step_and_zero_is_exact(seed, storage, steps):
    array = channels(seed)
    rounded = rounded_as(array, storage)
    widened = rounded.widened()
    assert (np.abs(widened - array) <= 0.7 * np.abs(array).max(0 if storage.axes else None) / steps).all()
    assert not widened[array == 0].any()
    assert rounded.error == pytest.approx(np.linalg.norm(widened - array) / np.linalg.norm(array), rel=0.01)


@pytest.mark.parametrize(
    ("value", "sentinel", "fits_half"),
    [
        (3.0, False, True),
        (-1e4, True, True),
        (-np.inf, True, True),
        (np.nan, True, True),
        (-1e9, True, False),
        (1e-7, False, False),
    ],
)
def test_sentinels_and_float16(value, sentinel, fits_half):
    array = np.array([0, value], "float32")
    assert Storage("int8").holds(*rounding.extent(array)) != sentinel
    assert FLOAT16.holds(*rounding.extent(array)) == fits_half


def test_which_weights_are_rounded_and_along_which_axes():
    def weight(name, *shape):
        return ops.const(np.random.default_rng(shape).normal(size=shape), "float32", name)

    x, ids = ops.placeholder("float32", (1, 40)), ops.placeholder("int32", (3,))
    outputs = [
        ops.matmul(x, weight("dense", 40, 50)),
        ops.matmul(x, weight("dense", 60, 40), transpose_b=True),
        ops.gather(weight("embedding", 70, 40), ids),
        ops.gather(weight("stacked", 4, 40, 40), ids),
        ops.matmul(x, weight("small", 40, 2)),
        ops.add(ops.reduce("Sum", x, [1]), weight("bias", 2000)),
        ops.elementwise("Less", x, weight("thresholds", 80, 40)),
    ]
    model = Model({"f": Graph({"x": x, "ids": ids}, {str(at): value for at, value in enumerate(outputs)})})
    axes = {found.name: found.axes for found in weights.find(model).values()}
    assert axes == {"dense": (1,), "dense#2": (0,), "embedding": (0,), "stacked": (0, 2)}
