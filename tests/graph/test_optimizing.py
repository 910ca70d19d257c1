from collections import Counter

import numpy as np
import pytest
import support
import unoptimized
from unoptimized import model_of

from coldchain.core.differences import relative_error
from coldchain.graph import constants, ops, scheduling, storage
from coldchain.graph.ir import Graph, Model
from coldchain.graph.table import LEAVES
from coldchain.tensorflow.startup import import_tensorflow

import_tensorflow()

from coldchain.tensorflow import freezing, grappler  # noqa: E402

rng = np.random.default_rng(0)
AWKWARD = np.float32([[-3, -1, -2, -5], [30, 50, 40, 60], [np.inf, 1, -np.inf, 0], [np.nan, 2, 0, 0]])


def floats(*shape, rng=rng):
    return rng.standard_normal(shape).astype(np.float32)


def ops_in(model):
    return Counter(node.op for node in model.all_nodes() if not constants.is_constant(node.output))


def same_answers(build, dynamic=(), **inputs):
    model = model_of(build, dynamic, **inputs)
    optimized = support.optimized(model)
    want, got = unoptimized.run(model, inputs), unoptimized.run(optimized, inputs)
    assert max(relative_error(got[name], want[name]) for name in want) < 1e-5
    return ops_in(optimized)


def conv(x, kernel):
    shape = (*x.shape[:3], kernel.shape[-1])
    return ops.emit("Conv2D", [x, kernel], "float32", shape, strides=[1, 1, 1, 1], padding="SAME")


def test_freezing_turns_tensorflow_variables_into_constants():
    bias = floats(3)
    model = model_of(lambda x: ops.add(x, ops.variable(bias, "dense/bias")), x=floats(2, 3))
    function = freezing.reading([[node for node in model.all_nodes() if node.op == "Variable"]])
    assert "ReadVariableOp" in {op.type for op in function.graph.get_operations()}

    freezing.freeze(model)
    assert {node.op for node in model.all_nodes()} == {"Placeholder", "Const", "AddV2"}
    (frozen,) = [node for node in model.all_nodes() if node.op == "Const"]
    assert frozen.name == "dense/bias"
    np.testing.assert_array_equal(frozen.attrs["value"], bias)


def test_weights_of_any_shape_come_through_the_store_and_the_freezer_unchanged():
    weights = [
        floats(3),
        floats(2, 5).T,
        floats(0, 4),
        np.float32(7),
        np.int8([1, -2, 3]),
        np.float64([0.1]),
        floats(0),
    ]
    model = Model({"f": Graph({}, {str(at): ops.variable(np.asarray(w), "w") for at, w in enumerate(weights)})})

    freezing.freeze(model := storage.load(storage.save(model)))

    for value, weight in zip(storage.load(storage.save(model)).entries["f"].outputs.values(), weights, strict=True):
        np.testing.assert_array_equal(constants.literal(value), weight, strict=True)
        assert constants.literal(value).flags.aligned


def test_a_product_of_weights_is_done_while_writing_unless_it_is_larger():
    def build(rows, inner):
        product = ops.matmul(ops.const(floats(rows, inner)), ops.const(floats(400, inner)), transpose_b=True)
        return lambda x: ops.add(x, product)

    for rows, inner, products in ((50, 400, 0), (400, 50, 1)):
        model = support.optimized(model_of(build(rows, inner), x=floats(rows, 400)))
        assert sum(node.op == "MatMul" for node in constants.split(model.entries["serving_default"])[0]) == products
        same_answers(build(rows, inner), x=floats(rows, 400))


def test_a_large_weight_stays_out_of_the_graph():
    model = support.optimized(model_of(lambda x: ops.matmul(x, ops.const(floats(500, 500))), x=floats(1, 500)))
    stored = storage.save(model)
    assert stored.graph.size < 2000
    assert [blob.size for blob in stored.weights] == [500 * 500 * 4]


def test_grappler_alone_shrinks_the_graph():
    def build(x):
        scale = ops.elementwise("Tanh", ops.elementwise("Exp", ops.const(floats(3))))
        return ops.add(ops.elementwise("Sin", ops.mul(x, scale)), ops.elementwise("Sin", ops.mul(x, scale)))

    model = model_of(build, x=floats(2, 3))
    grappler.run(model)
    left = Counter(node.op for node in model.all_nodes())
    assert (left["Tanh"], left["Exp"], left["Mul"]) == (0, 0, 1)


def arg(op, x):
    return ops.emit(op, [x, ops.const(1, "int32")], "int32", x.shape[:1])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: arg("ArgMin", ops.elementwise("Maximum", x, 0.0)),
        lambda x: arg("ArgMax", ops.elementwise("Tanh", x)),
        lambda x: ops.mul(x, 0.0),
        lambda x: ops.div(np.zeros((4, 4), np.float32), x),
        lambda x: ops.matmul(x, ops.const(np.zeros((4, 4), np.float32))),
        lambda x: ops.sub(ops.add(x, 1e9), 1e9),
        lambda x: ops.mul(ops.mul(x, 1e38), 1e-38),
        lambda x: ops.sub(x, x),
        lambda x: ops.elementwise("NotEqual", x, x),
        lambda x: ops.sub(ops.add(ops.matmul(x, ops.const(np.eye(4, dtype=np.float32))), 1e9), 1e9),
    ],
)
def test_ties_infinities_and_nans_are_kept(build):
    same_answers(build, x=AWKWARD)


def test_a_broadcast_is_not_expanded_into_a_constant():
    model = support.optimized(
        model_of(lambda x: ops.concat([x, ops.broadcast_to(ops.const(floats(100)), [100, 100])], 0), x=floats(1, 100))
    )
    assert max(node.output.size for node in model.all_nodes() if node.op in LEAVES) == 100


def test_batch_norm_folds_into_a_channels_first_convolution():
    def layer(x):
        return ops.transpose(conv(ops.transpose(x, (0, 2, 3, 1)), ops.const(floats(3, 3, 64, 64))), (0, 3, 1, 2))

    def block(x):
        y = ops.add(ops.mul(ops.sub(layer(x), floats(1, 64, 1, 1)), floats(64, 1, 1)), floats(64, 1, 1))
        return ops.elementwise("Maximum", ops.add(y, x), 0.0)

    left = same_answers(lambda x: ops.reduce("Sum", block(block(layer(x))), [2, 3]), x=floats(2, 64, 5, 6))
    assert left == {"Placeholder": 1, "Transpose": 1, "Conv2D": 3, "AddV2": 4, "Relu": 2, "Sum": 1}


def test_shared_weights_are_not_stored_twice():
    def build(x):
        weights = ops.const(floats(200, 200))
        return ops.mul(ops.matmul(ops.mul(ops.matmul(x, weights), 2.0), weights), 3.0)

    (graph,) = support.optimized(model_of(build, x=floats(1, 200))).entries.values()
    assert sum(value.size == 200 * 200 for value in constants.split(graph)[1]) == 1


@pytest.mark.parametrize("dynamic", [(), (0,), (0, 1)])
def test_a_dense_layer_on_a_sequence_gets_its_bias_and_activation(dynamic):
    def build(x):
        heads = ops.reshape(ops.matmul(x, ops.const(floats(6, 8))), [*ops.sizes(x)[:2], 2, 4])
        return ops.elementwise("Maximum", ops.div(ops.add(heads, floats(2, 4)), 2.0), 0.0)

    model = support.optimized(model_of(build, dynamic, x=floats(2, 3, 6)))
    same_answers(build, dynamic, x=floats(2, 3, 6))
    relu = model.entries["serving_default"].outputs["output_0"].node.inputs[0]
    assert [relu.op, relu.node.inputs[0].op, relu.node.inputs[0].node.inputs[0].op] == ["Relu", "AddV2", "MatMul"]


@pytest.mark.parametrize("before", ["Neg", "Relu"])
@pytest.mark.parametrize("dynamic", [(), (1, 2)])
def test_max_pool_needs_no_infinite_padding(before, dynamic):
    def build(x):
        widths = ops.const([[0, 0], [1, 2], [1, 0], [0, 0]], "int32")
        padded = ops.emit("PadV2", [ops.elementwise(before, x), widths, ops.const(-np.inf, "float32")], "float32", None)
        return ops.emit("MaxPool", [padded], "float32", None, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="VALID")

    assert "PadV2" not in same_answers(build, dynamic, x=np.abs(floats(2, 8, 8, 3)))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,cde->abde", [(2, 3, 4), (4, 5, 2)]),
        ("aecd,abcd->acbe", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij,jk->...ik", [(2, 3, 4, 5), (5, 6)]),
        ("ab,cd->da", [(2, 3), (4, 5)]),
        ("abc->ca", [(2, 3, 4)]),
    ],
)
def test_einsum_becomes_matrix_products(equation, shapes):
    def build(**operands):
        return ops.emit("Einsum", list(operands.values()), "float32", None, equation=equation)

    assert "Einsum" not in same_answers(build, (0,), **{f"x{at}": floats(*shape) for at, shape in enumerate(shapes)})


def random_step(rng, x, earlier):
    shape, axis = x.shape, int(rng.integers(x.rank))
    constant = floats(*[size if size and rng.random() < 0.5 else 1 for size in shape], rng=rng)
    alike = [y for y in earlier if y.shape == shape]
    match rng.integers(11):
        case 0 | 1:
            return ops.transpose(x, rng.permutation(x.rank).tolist())
        case 2:
            return ops.elementwise(str(rng.choice(["AddV2", "Sub", "Mul", "Maximum"])), x, constant)
        case 3:
            return ops.elementwise(
                str(rng.choice(["Sub", "Mul"])), ops.broadcast_to(ops.const(constant), ops.sizes(x)), x
            )
        case 4:
            return ops.elementwise(str(rng.choice(["AddV2", "Sub", "Minimum"])), x, alike[rng.integers(len(alike))])
        case 5 if shape[-1]:
            return ops.matmul(x, ops.const(floats(shape[-1], 3, rng=rng)))
        case 6:
            total = ops.reduce(str(rng.choice(["Sum", "Max"])), x, [axis])
            kept = ops.reshape(total, [1 if at == axis else size for at, size in enumerate(ops.sizes(x))])
            return ops.broadcast_to(ops.div(kept, float(shape[axis] or 1)), ops.sizes(x))
        case 7 if shape[axis]:
            return ops.concat([x, alike[0]], axis)
        case 8 if x.rank < 5:
            return ops.reshape(x, [*ops.sizes(x)[:axis], 1, *ops.sizes(x)[axis:]])
        case 9 if x.rank > 2 and None not in shape[-2:]:
            return ops.reshape(x, [*ops.sizes(x)[:-2], shape[-1] * shape[-2]])
    return ops.elementwise("Maximum", x, 0.0)


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_keep_their_answers(seed):
    rng = np.random.default_rng(seed)

    def program(x):
        values = [x]
        for _ in range(12):
            values.append(random_step(rng, values[-1], values))
        return values[-1]

    same_answers(lambda x: [program(x) for _ in range(6)], (0,) * (seed % 2), x=floats(2, 3, 4, rng=rng))


@pytest.mark.parametrize("seed", range(20))
def test_the_order_runs_operands_first_and_takes_no_more_memory(seed):
    rng = np.random.default_rng(seed)
    values = [ops.placeholder("float32", (2, 3, 4))]
    for _ in range(40):
        values.append(random_step(rng, values[rng.integers(len(values))], values))
    graph = Graph({"x": values[0]}, {str(at): value for at, value in enumerate(values[::-3])})
    given = constants.split(graph)[0]
    order = scheduling.ordered(graph, given)
    assert Counter(order) == Counter(given)
    assert all(x.node not in order[at:] for at, node in enumerate(order) for x in node.inputs)
    assert scheduling.peak(graph, order) <= scheduling.peak(graph, given)


def test_a_large_tensor_is_summed_before_the_next_is_made():
    layers = [ops.placeholder("float32", (1000,))]
    for _ in range(10):
        layers.append(ops.elementwise("Tanh", layers[-1]))
    graph = Graph({"x": layers[0]}, {str(at): ops.reduce("Sum", x, [0]) for at, x in enumerate(layers[::-1])})
    given = constants.split(graph)[0]
    assert scheduling.peak(graph, scheduling.ordered(graph, given)) < 2100 < 10_000 < scheduling.peak(graph, given)


def test_a_shield_that_a_control_dependency_pins_is_removed_too():
    x = ops.placeholder("float32", (4,))
    (y := ops.elementwise("Tanh", x)).node.after = [grappler._behind_shield(ops.const(floats(4))).node]
    grappler.run(model := Model({"main": Graph({"x": x}, {"y": y})}))
    assert [earlier.op for node in model.all_nodes() for earlier in node.after] == ["Identity"]
