import numpy as np
import pytest
import unoptimized

from coldchain.graph import ops, rewriting
from coldchain.graph.ir import Node
from coldchain.graph.rewrites import ranks


def programs(rng, x, array):
    """Pairs of a value and what NumPy says that it is."""
    order, axis = rng.permutation(7).tolist(), int(rng.integers(1, 7))
    axes = sorted(rng.choice(7, 3, replace=False).tolist())
    small = rng.standard_normal([size if at % 2 else 1 for at, size in enumerate(array.shape)]).astype(np.float32)
    at, pads = ops.const(axis, "int32"), rng.integers(0, 2, (7, 2)).astype(np.int32) * (np.arange(7) > 0)[:, None]
    padded = np.pad(array, pads)
    window = [0, *[1] * 6], [-1, *[1] * 6]
    strided = array[:, ::2, :, :, ::2]
    bounds = ops.vector([0] * 7), ops.vector(ops.sizes(x)), ops.vector([1, 2, 1, 1, 2, 1, 1])

    def like(expected):
        return (x.shape[0], *expected.shape[1:])

    yield ops.transpose(x, order), array.transpose(order)
    yield ops.sub(small, x), small - array
    yield ops.select(ops.const(small > 0), x, 2.0), np.where(small > 0, array, 2)
    yield ops.reduce("Max", x, axes), array.max(tuple(axes))
    yield ops.reduce("Sum", x, [1, 3, 5], keep_dims=True), array.sum((1, 3, 5), keepdims=True)
    yield ops.broadcast_to(ops.const(small), ops.sizes(x)), np.broadcast_to(small, array.shape)
    yield ops.slice_(x, *window), array[:, 1:2, 1:2, 1:2, 1:2, 1:2, 1:2]
    yield ops.emit("StridedSlice", [x, *bounds], "float32", like(strided)), strided
    yield ops.emit("Pad", [x, ops.const(pads, "int32")], "float32", like(padded)), padded
    yield ops.emit("ReverseV2", [x, ops.vector(axes)], "float32", x.shape), np.flip(array, axes)
    yield ops.emit("Cumsum", [x, at], "float32", x.shape), array.cumsum(axis)
    yield ops.emit("ArgMax", [x, at], "int32", like(array.argmax(axis))), array.argmax(axis)
    yield ops.concat([x, ops.mul(x, 2.0)], axis), np.concatenate([array, array * 2], axis)
    yield ops.gather(x, ops.const([[1, 0]], "int32"), axis), array.take([[1, 0]], axis)
    yield ops.matmul(x, x, transpose_b=True), array @ array.swapaxes(-1, -2)
    top = Node("TopKV2", [x, ops.const(1, "int32")], [(dtype, (*x.shape[:-1], 1)) for dtype in ("float32", "int32")])
    yield top.outputs[1], array.argmax(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(8))
def test_ops_above_the_limit_are_rewritten_to_the_same_answers(seed):
    rng = np.random.default_rng(seed)
    array, wanted = rng.standard_normal(rng.integers(2, 4, 7)).astype(np.float32), []

    def build(x):
        values, expected = zip(*programs(rng, x, array), strict=True)
        wanted.extend(expected)
        return list(values)

    model = unoptimized.model_of(build, (0,) * (seed % 2), x=array)
    rewriting.apply(model, ranks.limit_ranks(dict.fromkeys(ranks.LOWERERS, 4)))
    assert {node.op for node in model.all_nodes() if node.output.rank > 4} <= {"Placeholder", "Const", "Reshape"}
    for got, want in zip(unoptimized.run(model, {"x": array}).values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=False)
        assert got.shape == want.shape
