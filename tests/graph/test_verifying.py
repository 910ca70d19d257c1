import numpy as np
import pytest
import unoptimized

from coldchain.graph import constants, ops, rewriting, verifying
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node
from coldchain.graph.table import OPS, Trait, having

X = ops.placeholder("float32", (None, 3))


def model_of(y):
    return Model({DEFAULT_ENTRY: Graph({"x": X}, {"y": y})})


def branch(y):
    function = Graph({"x": (inner := ops.placeholder("float32", (None, 3)))}, {"y": y(inner)})
    attrs = {"then_branch": function, "else_branch": function}
    return Node("StatelessIf", [ops.const(True), X], [("float32", (None, 3))], attrs).output


@pytest.mark.parametrize(
    ("y", "fault"),
    [
        (ops.emit("Transpose", [X, ops.vector([1, 0])], "float32", (4, None)), r"the shape \(3, None\)"),
        (ops.emit("Less", [X, X], "float32", X.shape), "should give bool"),
        (ops.emit("AddV2", [X, ops.const(1, "int32")], "float32", X.shape), "mixes types"),
        (ops.emit("MatMul", [X, ops.const(np.ones((4, 2), "f"))], "float32", (None, 2)), "do not fit"),
        (ops.emit("Tanh", [X], "float32", X.shape, seen={X}), "keeps a set in `seen`"),
        (branch(lambda x: ops.add(x, X)), "reads a value from outside"),
        (branch(lambda x: ops.cast(x, "int32")), "other results than its function"),
    ],
)
def test_a_malformed_graph_is_named_with_the_pass_that_made_it(y, fault):
    @rewriting.rewrite("Neg")
    def careless(node):
        return y

    with pytest.raises(verifying.MalformedGraphError, match=f"After careless, .*{fault}"):
        rewriting.apply(model_of(ops.apply("Neg", X)), [careless])


def test_one_switch_dumps_the_graph_after_each_pass(tmp_path, monkeypatch):
    @rewriting.rewrite("Neg")
    def as_product(node):
        return ops.mul(node.inputs[0], -1)

    monkeypatch.setenv("COLDCHAIN_DUMP_GRAPHS", str(tmp_path))
    rewriting.apply(model_of(ops.apply("Neg", X)), [as_product])
    (dump,) = tmp_path.glob("*-as_product.txt")
    assert "%2: float32(None, 3) = Mul(%0, %1)" in dump.read_text()


@pytest.mark.parametrize("seed", range(4))
def test_the_table_gives_tensorflows_shapes_and_values(seed):
    rng = np.random.default_rng(seed)

    def floats(*shape):
        return ops.const(rng.uniform(0.1, 0.9, shape), "float32")

    def build(x):
        a, b, c = (int(size) for size in rng.integers(3, 7, 3))
        y, image, axis = floats(a, b, c), floats(1, a + 4, b + 4, 2), int(rng.integers(3))
        window = {"strides": [1, a // 2, a // 2, 1], "padding": ("SAME", "VALID")[seed % 2]}
        unary = [op for op in having(Trait.UNARY) if OPS[op].evaluate and op != "Cast"]
        return [
            *(ops.apply(op, y) for op in unary),
            *(ops.apply(op, y, floats(b, 1)) for op in ("AddV2", "Sub", "RealDiv", "Maximum", "SquaredDifference")),
            *(ops.reduce(op, y, [axis], bool(seed % 2)) for op in ("Sum", "Mean", "Max", "Min", "Prod")),
            ops.transpose(y, rng.permutation(3).tolist()),
            ops.slice_(y, [1, 0, 2], [-1, 2, 1]),
            ops.concat([y, y], axis),
            ops.gather(y, ops.const([[2, 0]], "int32"), axis),
            ops.matmul(y, floats(2, c), transpose_b=True),
            ops.apply("Pack", y, y, axis=axis),
            ops.apply("ExpandDims", y, ops.scalar(-axis - 1)),
            ops.apply("Tile", y, ops.vector([1, 2, 3])),
            ops.apply("Pad", y, ops.const(rng.integers(0, 3, (3, 2)), "int32")),
            ops.apply("Conv2D", image, floats(3, 2, 2, 5), **window),
            ops.apply("DepthwiseConv2dNative", image, floats(2, 3, 2, 2), **window),
            ops.apply("MaxPool", image, ksize=[1, 3, 2, 1], **window),
        ]

    inputs = {"x": np.zeros(1, "f")}
    model = unoptimized.model_of(build, **inputs)
    for name, want in unoptimized.run(model, inputs).items():
        value = model.entries[DEFAULT_ENTRY].outputs[name]
        assert value.shape == want.shape, value
        if constants.is_constant(value):
            np.testing.assert_allclose(constants.evaluate(value), want, rtol=1e-5, atol=1e-6, err_msg=value.op)
