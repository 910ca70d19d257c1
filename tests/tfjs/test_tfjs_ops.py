"""TensorFlow programs that stock TF.js lacks or gets wrong, against TensorFlow's own answers."""

import functools
import itertools

import numpy as np
import pytest
import support
import tensorflow as tf

from coldchain.core.errors import GateError, UnsupportedError
from coldchain.graph.ir import DEFAULT_ENTRY

rng = np.random.default_rng(0)
raw = tf.raw_ops


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def integers(*shape, low=-9, high=10, dtype="int32"):
    return rng.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return rng.random(shape) < 0.5


def pairs(values, dtype, second=None):
    return list(np.array(list(itertools.product(values, second or values)), dtype).T)


SPECIAL = [np.nan, np.inf, -np.inf, 0.0, 0.5, -0.5, 1.0, -1.0, 2.5, 1e-6, -7.0, 300.0]
WIDE = [0, 1, -1, 7, -7, 256, 2**24 + 1, 123456789, -987654321, 2**31 - 1, -(2**31) + 1]
DIVISORS = [1, 3, -3, 256, -65537, 2**24 + 1, 2**31 - 1, -(2**31)]
KERNEL, WIDE_KERNEL, TABLE = floats(3, 3, 2, 6), floats(5, 4, 3, 6), floats(300, 64)


def transposed_convolutions(x):
    height, width = tf.unstack(tf.shape(x)[1:3])
    same = [
        tf.nn.conv2d_transpose(x, kernel, [2, height * a - a // 2, width * b, kernel.shape[2]], [a, b], "SAME")
        for kernel in (KERNEL, WIDE_KERNEL, KERNEL[:1, :2])
        for a, b in ((1, 1), (2, 2), (3, 2))
    ]
    return [*same, tf.nn.conv2d_transpose(x, KERNEL, [2, height * 2 + 2, width * 3, 2], [2, 3], "VALID")]


def high_ranks(flat):
    x = tf.reshape(flat, [-1, 2, 3, 2, 2, 3, 2])
    results = [
        tf.transpose(x, [6, 0, 5, 1, 4, 2, 3]),
        tf.where(x > 0, x, tf.reduce_mean(x, [1, 3, 5], keepdims=True)),
        tf.cumsum(tf.reverse(x, [2]), 4),
        tf.concat([x, support.softmax(x)], 3)[:, 1:],
        tf.gather(x, [[1, 0]], axis=2),
        tf.matmul(x, x, transpose_b=True),
    ]
    return [tf.reshape(result, [-1]) for result in results]


def recurrent(x):
    def step(at, state, first, second):
        state = tf.tanh(tf.matmul(state, TABLE[:4, :4]) + x[at])
        return at + 1, state, first.write(at, state), second.write(at, -state)

    lists = [tf.TensorArray(tf.float32, 5, element_shape=[2, 4]) for _ in range(2)]
    _, state, first, second = tf.while_loop(lambda at, *_: at < 5, step, [0, x[0], *lists])
    return [state, first.stack(), second.stack(), tf.scan(lambda a, b: a + b, x)]


def shifting_loop(x):
    shifted = tf.while_loop(lambda n, *_: n < 4, lambda n, a, b, c: (n + 1, tf.ones(3), a + c, a), [0, x, x, x])
    return list(shifted)


def branches(x, index):
    options = [lambda: x + 1, lambda: tf.matmul(x, TABLE[:3, :3]), lambda: x]
    picked = [tf.switch_case(index[at], options) for at in range(5)]
    return [*picked, *tf.cond(index[0] > 0, lambda: (x, x), lambda: (x * 2, x))]


# name: (function, inputs, axes that are also tried as dynamic)
CASES = {
    "batched products": (
        lambda a, b: [
            tf.matmul(a, b, transpose_b=True),
            tf.matmul(a, b, transpose_a=True),
            tf.matmul(a[:1], b[:, :1], transpose_b=True),
            tf.matmul(a, b[:1, :1], transpose_b=True),
            tf.matmul(a[0, 0], b, transpose_b=True),
            tf.matmul(a, b[:, :, :1], transpose_b=True),
            tf.matmul(a[:, :, :1], b, transpose_b=True),
            tf.matmul(a[0, 0], b[0, 0], transpose_a=True),
        ],
        [floats(2, 3, 24, 20), floats(2, 3, 24, 20)],
        (2,),
    ),
    "one tensor as two right sides": (
        lambda x: [tf.reshape(x, [-1, 1]) @ tf.reshape(x, [1, -1]), tf.reshape(x, [2, 3]) @ tf.reshape(x, [3, 2])],
        [floats(6)],
        (),
    ),
    "integer products": (lambda a, b: [a @ b, a[0] @ b[0]], [integers(2, 3, 4), integers(2, 4, 5)], (0,)),
    "tied table": (
        lambda ids: [tf.matmul(tf.gather(TABLE, ids), TABLE, transpose_b=True)],
        [integers(5, low=0, high=300)],
        (0,),
    ),
    "convolutions": (
        lambda x: [
            tf.nn.conv2d(x, KERNEL, 1, "SAME"),
            tf.nn.conv2d(x, KERNEL[:, :, :1].repeat(2, 3), 2, "VALID"),
            tf.nn.relu6(tf.nn.conv2d(x, WIDE_KERNEL.reshape(5, 4, 6, 3), 2, "SAME") + TABLE[0, :3]),
            tf.nn.relu(tf.nn.depthwise_conv2d(x, KERNEL.reshape(3, 3, 6, 2), [1] * 4, "SAME") + TABLE[0, :12]),
            tf.nn.conv2d(x, KERNEL.reshape(3, 3, 6, 2), 2, [[0, 0], [1, 2], [0, 3], [0, 0]]),
            raw.Conv2D(
                input=x, filter=KERNEL.reshape(3, 3, 6, 2), strides=[1, 2, 2, 1], dilations=[1, 2, 3, 1], padding="SAME"
            ),
            tf.nn.space_to_depth(x, 2),
            tf.nn.avg_pool(x, 3, 2, "SAME"),
            tf.image.resize(x, [5, 13]),
            tf.image.resize(x, [5, 13], "nearest"),
        ],
        [floats(2, 8, 10, 6)],
        (0, 1, 2),
    ),
    "transposed convolutions": (transposed_convolutions, [floats(2, 4, 3, 6)], (1, 2)),
    "three dimensions": (
        lambda x: [
            tf.nn.max_pool3d(x, [2, 3, 2], [1, 2, 2], "SAME"),
            tf.nn.avg_pool3d(x, 2, 2, "VALID"),
            tf.nn.conv3d(x, KERNEL.reshape(3, 3, 2, 2, 3), [1, 2, 1, 1, 1], "SAME"),
        ],
        [floats(2, 4, 5, 6, 2) - 2],
        (0,),
    ),
    **{
        f"moving {x.dtype}": (
            lambda x, mask: [
                tf.reverse(x, [0, -1]),
                x[::2, 1:, ::-3],
                x[..., None, 1::2],
                x[1, None, ::-1, -1],
                tf.gather(x, [[2, 0], [1, 1]], axis=1),
                tf.gather(x, tf.argmax(tf.cast(mask, "float32")[0, 0]), axis=-1),
                tf.gather(x, [[1], [0], [3]], batch_dims=1),
                tf.gather(x, [[1, 9], [0, 0], [3, 4]], batch_dims=1, axis=2),
                tf.where(mask, x, x[:1, :1]),
                tf.where(mask[:, :, :1], x, tf.cast(1, x.dtype)),
                tf.compat.v1.where(mask[:, 0, 0], x, tf.reverse(x, [1])),
                tf.broadcast_to(x[:, :1], tf.shape(x)),
                tf.pad(x, [[0, 1], [2, 0], [0, 0]], constant_values=tf.cast(1, x.dtype)),
                tf.pad(x, [[0, 1], [2, 0], [0, 0]], "REFLECT"),
                tf.tensor_scatter_nd_update(x, [[1]], x[:1]),
                tf.tile(x, [1, 2, 1]),
                *tf.split(x, [1, -1], 1),
                *tf.split(x, 2, 1),
                *tf.unstack(x, axis=1),
                x,
            ],
            [x, flags(3, 4, 50)],
            (0, 2),
        )
        for x in (floats(3, 4, 50), integers(3, 4, 50), flags(3, 4, 50))
    },
    "broadcast comparisons": (
        lambda a, b, c: (
            [f(a, b) for f in (tf.maximum, tf.minimum, tf.less)] + [tf.minimum(c[:, :1], c[0]), c[:, :1] > c]
        ),
        [floats(30, 40), floats(30, 1), integers(2, 3)],
        (0,),
    ),
    "scatters": (
        lambda x, ids: [
            tf.math.unsorted_segment_sum(x, ids, 4),
            tf.tensor_scatter_nd_add(x, [[1], [1], [0]], x[:3]),
            tf.one_hot(ids, 3, 0.5, -1.0),
            tf.one_hot(ids, 1, axis=0),
            tf.linalg.band_part(x, 1, 0),
            tf.linalg.band_part(x, -1, 1),
            tf.cumsum(x, -1, exclusive=True, reverse=True),
            tf.math.cumprod(x, -2),
            raw.Bucketize(input=x, boundaries=[-0.5, 0.0, 1.0]),
            tf.where(x > 0),
            raw.DenseBincount(input=abs(ids), size=5, weights=TABLE[0, :0]),
            raw.DenseBincount(input=tf.cast(abs(x), "int32"), size=3, weights=TABLE[0, :0], binary_output=True),
            ids & (ids - 3),
            *tf.math.top_k(x, 2),
        ],
        [floats(6, 4), np.int32([0, 3, -1, 2, 0, 0])],
        (0,),
    ),
    "high ranks": (high_ranks, [floats(2, 144)], (0,)),
    "empty tensors": (
        lambda x, nothing: [
            tf.reduce_sum(nothing, 1),
            tf.reduce_max(nothing, 1),
            tf.reduce_all(nothing > 0),
            tf.matmul(nothing, nothing, transpose_b=True),
            tf.concat([x, nothing], 1),
            tf.broadcast_to(x[:, :1], [3, 0]),
            tf.pad(nothing, [[0, 0], [1, 1]]),
        ],
        [floats(3, 2), floats(3, 0)],
        (),
    ),
    "other types": (
        lambda byte, long, x: [
            byte + byte,
            tf.cast(byte, "int8"),
            tf.cast(byte, "float32"),
            tf.cast(long * 100, "uint8"),
            tf.cast(tf.cast(long, "int32") * 256, "bool"),
            tf.cast(x, "bool"),
            tf.cast(tf.tanh(x) * 3, "int64") // 2,
            tf.cast(x, "float64") * 0.5,
            tf.reduce_mean(tf.cast(tf.cast(long, "int32"), "int64")),
            tf.cast(long, "int32") ** 3,
        ],
        [integers(9, low=0, high=256, dtype="uint8"), integers(9, dtype="int64"), floats(9)],
        (0,),
    ),
    "activations": (
        lambda x: [
            0.5 * x * tf.math.erfc(-x * 0.70710678),
            tf.nn.gelu(x, approximate=True),
            x * tf.nn.relu6(x + 3) / 6,
            tf.nn.softsign(x),
            tf.clip_by_value(x, -1, x[0]),
            tf.math.divide_no_nan(x, tf.round(x)),
            tf.math.xlogy(tf.round(x), tf.abs(x)),
            x // 0.3,
            raw.Mod(x=x, y=-0.7),
        ],
        [floats(50) * 2],
        (0,),
    ),
    "tensor lists": (recurrent, [floats(5, 2, 4)], ()),
    "shifting loop": (shifting_loop, [floats(3)], ()),
    "branches": (branches, [floats(2, 3), np.int32([0, 1, 2, 7, -1])], ()),
}

# WebGL holds integers as float32, and leaves NaN to the GPU.
NOT_ON_WEBGL = {
    "large integers as floats": (
        lambda x: [tf.sin(tf.cast(x, tf.float32)), tf.cast(x, tf.float32) % 7],
        [np.int32(WIDE)],
        (0,),
    ),
    "wide integers": (
        lambda a, b: [
            a * b,
            a + b,
            -a,
            tf.abs(a),
            tf.square(a),
            a & b,
            a & 1023,
            a | b,
            a ^ b[0],
            ~a,
            tf.pad(a, [[1, 1]], constant_values=WIDE[7]),
        ],
        pairs(WIDE, "int32"),
        (0,),
    ),
    "wide division": (
        lambda a, b: [a // b, a % b, tf.truncatediv(a, b), tf.truncatemod(a, b), a // 1024],
        pairs([*WIDE, -(2**31), *integers(40, low=-(2**31), high=2**31)], "int32", DIVISORS),
        (),
    ),
    "infinite ties": (
        lambda x: [result for k in (1, 7, 40, 50) for result in tf.math.top_k(x, k)],
        [rng.choice(np.float32([np.inf, -np.inf, -np.inf, -np.inf, 0, 1]), (8, 50))],
        (0,),
    ),
    "wide reductions": (
        lambda x: [f(x, 1) for f in (tf.reduce_prod, tf.reduce_sum, tf.reduce_max, tf.cumsum, tf.argmin)],
        [integers(4, 7, low=-(2**31), high=2**31) | 1],
        (),
    ),
    "special values": (
        lambda a, b: [
            tf.maximum(a, b),
            tf.minimum(a, b),
            tf.maximum(0.5, a),
            tf.pow(a, b),
            tf.sign(a),
            tf.nn.relu6(a),
            tf.math.log1p(a) * 1e6,
            tf.math.erfc(a) * 1e9,
            tf.cast(a, "bool"),
        ],
        pairs(SPECIAL, "float32"),
        (),
    ),
}
ALL = CASES | NOT_ON_WEBGL
# WebGL compiles a shader for each op and shape, which takes long without a GPU.
QUICK_ON_WEBGL = ("tied table", "activations", "tensor lists")
VARIANTS = [
    pytest.param(
        name,
        axes,
        backend,
        id=f"{backend}-{name}" + " dynamic" * bool(axes),
        marks=[pytest.mark.slow] * (backend == "webgl" and (name not in QUICK_ON_WEBGL or bool(axes))),
    )
    for name, (_, _, dynamic) in ALL.items()
    for axes in dict.fromkeys([(), dynamic])
    for backend in ("wasm", "cpu", "webgl")
    if backend != "webgl" or name in CASES
]


@pytest.fixture(scope="module")
def converted(traced, tmp_path_factory):
    @functools.cache
    def convert(name, dynamic):
        function, arrays, _ = ALL[name]
        inputs = {f"x{at}": array for at, array in enumerate(arrays)}
        folder = tmp_path_factory.mktemp("model")
        support.write_model(traced(function, inputs, dynamic), "wasm", folder)
        return folder, inputs, [np.asarray(result) for result in function(*map(tf.constant, arrays))]

    return convert


@pytest.mark.parametrize(("name", "dynamic", "backend"), VARIANTS, indirect=["backend"])
def test_answers_as_tensorflow_does(name, dynamic, backend, converted):
    folder, inputs, expected = converted(name, dynamic)
    runtime = support.started(backend)
    runtime.load(folder)
    for _ in range(2):  # the second call meets whatever the first has cached or overwritten
        outputs = runtime.call(DEFAULT_ENTRY, inputs).outputs
        for at, want in enumerate(expected):
            got = outputs[f"y{at}"]
            assert got.shape == want.shape, at
            assert (got.dtype.kind == "f", got.dtype.kind == "b") == (want.dtype.kind == "f", want.dtype.kind == "b")
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, err_msg=f"output {at}")
            else:
                np.testing.assert_array_equal(got, want, err_msg=f"output {at}")


def test_refuses_every_missing_op_at_once(traced, tmp_path):
    def function(x, words):
        return (
            tf.linalg.cholesky(x),
            tf.linalg.det(x),
            tf.equal(words, words[::-1]),
            tf.cast(x, "uint32"),
        )

    model = traced(function, {"x": floats(2, 2), "words": np.array([b"a", b"b"], object)})
    with pytest.raises(
        UnsupportedError, match=r"(?s)Cholesky.*Equal on strings.*MatrixDeterminant.*uint32 as output 'y3'"
    ):
        support.write_model(model, "wasm", tmp_path)


def test_refuses_integers_beyond_32_bits(traced, tmp_path):
    inputs = {"x": np.int64([2**40])}
    with pytest.raises(UnsupportedError, match=r"(?s)constant beyond 32 bits.*input 'x'.*`dtype: int32`"):
        support.write_model(traced(lambda x: x + 2**35, inputs), "wasm", tmp_path)
    with pytest.raises(GateError, match="'x' holds integers beyond 32 bits"):
        support.run_model(traced(lambda x: tf.gather(TABLE, x), inputs), inputs, "wasm")


def test_a_bad_index_is_an_error_on_wasm(traced):
    inputs = {"ids": np.int32([300])}
    with pytest.raises(GateError, match="300 is not in"):
        support.run_model(traced(lambda ids: tf.gather(TABLE, ids), inputs), inputs, "wasm")
