"""Each kind of op gives TensorFlow's answer in LiteRT, or is refused by name."""

import numpy as np
import pytest
import support
from tflite.graphs import error, floats, kernel, op_counts, tf, write

from coldchain.core.errors import UnsupportedError

raw = tf.raw_ops
X, IMAGE, VOLUME = floats(3, 4), floats(2, 7, 8, 4), floats(1, 4, 5, 6, 2)
EDGES = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1])
SPREAD = np.concatenate([sign * np.geomspace(1e-6, 30, 60, dtype=np.float32) for sign in (1, -1)])
INTEGERS = np.int32([0, 1, -1, 7, -8, 12345678, 2**31 - 1, -(2**31)])
BINCOUNTS = [(X[0, :0], False), (X[0, :0], True), (X, False)]
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan Log Log1p
Neg Reciprocal Round Rsqrt Sigmoid Sin Sinh Sqrt Square Tan Tanh""".split()  # noqa: SIM905


def explicit(*pads):
    return [[0, 0], list(pads[:2]), list(pads[2:]), [0, 0]]


def transposed(padding, stride, window, sizes=(2, 7, 8, 3)):
    weights = kernel(window, window, 3, 4)
    forward = lambda: tf.nn.conv2d(tf.zeros(sizes), weights, stride, padding)  # noqa: E731
    return lambda x: tf.nn.conv2d_transpose(x, weights, sizes, stride, padding), floats(*forward().shape)


def counted_loop(x):
    weights = tf.constant(kernel(4, 4))
    step = lambda i, a, b: (i + 1, tf.tanh(b @ weights), a)  # noqa: E731
    return tf.while_loop(lambda i, a, b: i < 3, step, (0, x, x * 2))


def recurrent(x):
    return tf.scan(lambda state, row: tf.tanh(state + row), x), tf.map_fn(lambda row: row * 2, x)


CASES = {
    "activations": (lambda x: [f(x) for f in (tf.nn.elu, tf.nn.selu, tf.nn.softplus, tf.nn.softsign)], X * 9),
    "leaky_relu": (lambda x: (tf.nn.leaky_relu(x, 0.3), tf.nn.relu6(x * 9), tf.clip_by_value(x, -0.5, 0.5)), X),
    "extrema_with_nan": (lambda a, b: (tf.maximum(a, b), tf.minimum(a, b), tf.maximum(a, 0.5)), EDGES, EDGES[:, None]),
    "reductions_with_nan": (lambda x: (tf.reduce_max(x, 1), tf.reduce_min(x, 1)), EDGES.reshape(3, 2)),
    "reductions": (lambda x: [f(x, (0, 2)) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_mean)], floats(2, 3, 4)),
    "float_division": (lambda a, b: (a // b, a % b, tf.math.divide_no_nan(a, b)), X * 5, np.float32([2, -3, 0, 1])),
    "atan2_broadcasts": (tf.atan2, X, floats(4)),
    "integer_division": (lambda a: (a // 7, a % -7, tf.truncatediv(a, 3), tf.truncatemod(a // 2, 5)), INTEGERS),
    "bits": (
        lambda a, b: [f(a, b) for f in (tf.bitwise.bitwise_and, tf.bitwise.bitwise_or, tf.bitwise.bitwise_xor)],
        INTEGERS,
        INTEGERS[:, None],
    ),
    "shifts": (lambda a: (tf.bitwise.left_shift(a, 5), tf.bitwise.right_shift(a, 5), a & 255, ~a), INTEGERS),
    "integer_product": (lambda a: tf.matmul(a, a, transpose_b=True), np.int32(X * 9)),
    "int64": (lambda a: (abs(a) * 2**33 + 1, tf.sign(a), tf.reduce_sum(a, 0), tf.split(a, 2, 1)), np.int64(X * 9)),
    "int64_unpacked": (lambda a: (tf.unstack(a), a % 3), np.int64(X * 9) * 2**33),
    "uint8": (lambda a: (a + a, tf.maximum(a, 9), tf.pad(a, [[1, 0], [0, 1]])), np.uint8(abs(X) * 99)),
    "bool": (lambda a: (tf.stack([a, ~a]), tf.pad(a, [[1, 1], [0, 0]]), tf.reduce_any(a, 0), a[::-1]), X > 0),
    "strings": (lambda s: (s == "b", tf.gather(s, [2, 0]), s[1:]), np.array([b"a", b"b", b""], object)),
    "matrix_products": (
        lambda a: (tf.matmul(a, kernel(3, 5), True), kernel(5, 3) @ a, tf.matmul(a, a, False, True)),
        X,
    ),
    "batched_products": (lambda a: (tf.matmul(a, a, adjoint_a=True), a @ kernel(7, 4, 2)), IMAGE),
    "convolution": (lambda x: tf.nn.conv2d(x, kernel(3, 2, 4, 5), (2, 1), "SAME"), IMAGE),
    "dilated": (lambda x: tf.nn.conv2d(x, kernel(3, 3, 4, 5), 1, explicit(2, 2, 2, 2), dilations=2), IMAGE),
    "explicit_padding": (lambda x: tf.nn.conv2d(x, kernel(3, 3, 4, 5), 2, explicit(1, 1, 1, 1)), IMAGE),
    "padded_as_same": (lambda x: tf.nn.conv2d(tf.pad(x, explicit(1, 1, 1, 1)), kernel(3, 3, 4, 5), 1, "VALID"), IMAGE),
    "grouped": (lambda x: [tf.nn.conv2d(x, kernel(3, 3, n, 8), 1, "SAME") for n in (1, 2)], IMAGE),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(x, kernel(3, 3, 4, 2), [1, 2, 2, 1], "SAME") + floats(8), IMAGE),
    "kernel_as_input": (lambda x, w: tf.nn.conv2d(x, w, 1, "VALID") + floats(6), IMAGE, kernel(3, 3, 2, 6)),
    "transposed_same": transposed("SAME", 2, 3),
    "transposed_valid": transposed("VALID", 2, 3),
    "transposed_sparse": transposed("SAME", 3, 2),
    "transposed_explicit": transposed(explicit(1, 0, 2, 1), 2, 3),
    "convolution_3d": (lambda x: tf.nn.conv3d(x, kernel(2, 3, 3, 2, 3), [1, 2, 1, 2, 1], "SAME"), VOLUME),
    "transposed_3d": (lambda x: tf.nn.conv3d_transpose(x, kernel(2, 3, 3, 3, 2), [1, 8, 10, 12, 3], 2), VOLUME),
    "pools": (lambda x: [f(x, n, 2, "SAME") for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for n in (1, 3)], IMAGE),
    "padded_pool": (lambda x: tf.nn.max_pool2d(-abs(x), 3, 2, explicit(1, 1, 1, 1)), IMAGE),
    "pools_3d": (lambda x: [f(x, 3, 2, "SAME") for f in (tf.nn.max_pool3d, tf.nn.avg_pool3d)], VOLUME),
    "resizes": (lambda x: [tf.image.resize(x, (11, 5), method) for method in ("bilinear", "nearest")], IMAGE),
    "blocks": (lambda x: (tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x[:, 1:], 2), tf.nn.lrn(x)), IMAGE),
    "paddings": (lambda x: [tf.pad(x, [[1, 2], [2, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")], X),
    "slices": (lambda x: (x[1, ..., None, ::-2], tf.reverse(x, [0, 2]), tf.tile(x, [1, 2, 1, 1])), IMAGE),
    "gathers": (
        lambda x, i: (tf.gather(x, i, axis=1), tf.gather(x, i, batch_dims=1), tf.gather_nd(x, i), tf.one_hot(i, 4)),
        X,
        np.int32([[0, 3], [2, 1], [1, 1]]),
    ),
    "scatters": (
        lambda x, i, u: [getattr(tf, f"tensor_scatter_nd_{kind}")(x, i, u) for kind in ("add", "sub", "max", "min")],
        np.where(X > 1, -np.inf, X).astype("f"),
        np.int64([[2], [0], [2]]),
        floats(3, 4, seed=2),
    ),
    "updates": (
        lambda x, i, u: (tf.tensor_scatter_nd_update(x, i, u), tf.tensor_scatter_nd_update(x, i[:1, :1], x[:1])),
        X,
        np.int32([[2, 1], [0, 3]]),
        np.float32([np.inf, 5]),
    ),
    "ordering": (lambda x: (tf.math.top_k(x, 3), tf.argmin(x, 1), tf.cumsum(x, 1, True, True)), X.round()),
    "data_dependent_shapes": (lambda x: (tf.where(x < 0), tf.unique(x[0]), tf.size(tf.where(x < 0))), X.round()),
    "rank_8": (lambda x: tf.reduce_max(tf.transpose(x) + x[:, :, :1, :1], (1, 5)), floats(*[2] * 8)),
    "counts": (
        lambda x: [raw.DenseBincount(input=x, size=3, weights=w, binary_output=b) for w, b in BINCOUNTS],
        np.int64(abs(X) * 2),
    ),
    "band": (lambda x: (tf.linalg.band_part(x, -1, 0), tf.linalg.band_part(x, 1, 2)), IMAGE),
    "boxes": (lambda x: tf.image.non_max_suppression(x, x[:, 0], 9, 0.1), floats(12, 4)),
    "spectrum": (lambda x: tf.abs(tf.signal.rfft(x, [8])), floats(3, 7)),
    "scalars": (lambda x, s: (tf.reshape(x[:1, :1], []) + s, s), X, np.float32(2)),
    "empty": (lambda x: (x[:0] * 2, tf.zeros((2, 0)), tf.concat([x[:0], x], 0), tf.reduce_sum(x[:0], 0)), X),
    "loop_that_swaps": (counted_loop, X),
    "tensor_lists": (recurrent, X),
    "branch": (lambda x: [tf.cond(x[0, 0] > t, lambda: (x, X), lambda: (x * 2, x * 2)) for t in (-9, 9)], X),
    "case": (
        lambda x, i: [tf.switch_case(i[n], [lambda: x, lambda: -x, lambda: x * x]) for n in range(4)],
        X,
        INTEGERS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_tensorflow(name, tmp_path):
    write(tmp_path, *CASES[name])
    assert error(tmp_path, *CASES[name]) < 1e-5


def test_special_functions_are_right_at_every_point(tmp_path):
    from support import started

    x = np.concatenate([EDGES, SPREAD])
    write(tmp_path, lambda x: [getattr(raw, op)(x=x) for op in UNARY], x)
    runtime = started("litert")
    runtime.load(tmp_path)
    got = runtime.call("serving_default", {"x0": x}).outputs
    for position, op in enumerate(UNARY):
        want = getattr(raw, op)(x=x).numpy()
        np.testing.assert_allclose(got[f"y{position}"], want, rtol=2e-5, atol=1e-37, err_msg=op)


@pytest.mark.parametrize(
    ("op", "activation"),
    [
        ("GELU", tf.nn.gelu),
        ("GELU", lambda x: tf.nn.gelu(x, approximate=True)),
        ("GELU", lambda x: x * tf.math.erfc(-x * 0.5**0.5) / 2),
        ("LEAKY_RELU", lambda x: tf.where(x >= 0, x, 0.2 * x)),
        ("HARD_SWISH", lambda x: x * (tf.nn.relu6(x + 3) / 6)),
    ],
)
def test_a_dense_layer_and_its_activation_are_two_ops(op, activation, tmp_path):
    def block(x):
        return activation(x @ kernel(4, 6) + floats(6))

    write(tmp_path, block, IMAGE)
    assert op_counts(tmp_path) == {"FULLY_CONNECTED": 1, op: 1}
    assert error(tmp_path, block, IMAGE) < 1e-5


def test_what_only_resembles_gelu_is_left_alone(tmp_path):
    def almost(x):
        return 0.5 * x * (1 + tf.math.erf(x * 0.7))

    write(tmp_path, almost, X)
    assert "GELU" not in op_counts(tmp_path)
    assert error(tmp_path, almost, X) < 1e-5


def test_bias_and_activation_fuse_unless_the_sum_is_needed_too(tmp_path):
    def block(x):
        hidden = tf.nn.relu(tf.nn.conv2d(x, kernel(3, 3, 4, 4), 1, "SAME") + floats(4))
        total = tf.nn.conv2d(hidden, kernel(1, 1, 4, 4), 1, "SAME") + floats(4)
        return total, tf.nn.relu(total)

    write(tmp_path, block, IMAGE)
    assert op_counts(tmp_path) == {"CONV_2D": 2, "RELU": 1}
    assert error(tmp_path, block, IMAGE) < 1e-5


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -3.0])
def test_masked_softmax_with_rows_that_are_all_masked_or_nan(fill, tmp_path):
    def attention(scores, mask):
        return support.softmax(tf.where(mask, scores, fill))

    scores, mask = floats(2, 3, 4) * 4, np.array([[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
    scores[0, 0, 1] = scores[1, 0, 3] = np.nan
    write(tmp_path, attention, scores, mask)
    assert error(tmp_path, attention, scores, mask) < 1e-5


def test_every_obstacle_is_named_at_once(tmp_path):
    def unfit(x, words):
        return tf.linalg.det(x[:, :3]), tf.strings.lower(words), tf.sqrt(tf.cast(x, tf.float64))

    with pytest.raises(UnsupportedError, match=r"(?s)MatrixDeterminant.*StringLower"):
        write(tmp_path, unfit, X, np.array([b"A"], object))
