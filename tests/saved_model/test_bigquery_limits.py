import pytest
import support

from coldchain.core.records import Signature, TensorSpec
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model
from coldchain.validation import bigquery_limits

VECTOR = TensorSpec(dtype="float32", shape=(2,))
SIGNATURES = {"serving_default": Signature(inputs={"x": VECTOR}, outputs={"y": VECTOR})}


def failures(*arguments):
    return {verdict.gate: verdict.detail for verdict in bigquery_limits.check(*arguments) if not verdict.passed}


@pytest.fixture(params=["tensorflow", "litert"])
def written(request, tmp_path):
    x = ops.placeholder("float32", (2,), "x")
    support.write_model(Model({"serving_default": Graph({"x": x}, {"y": ops.add(x, 1)})}), request.param, tmp_path)
    return support.format_of(request.param).name, tmp_path


def test_size_and_memory_say_by_how_much(written):
    name, folder = written
    assert not failures(name, folder, SIGNATURES, 250_000_000)
    with (folder / "vocabulary").open("wb") as sparse:
        sparse.truncate(470_000_000)
    failed = failures(name, folder, SIGNATURES, 400_000_000)
    assert "20.0 MB over" in failed["bigquery size"]
    assert ("150.0 MB over" in failed.get("bigquery memory", "")) == (name == "saved_model")


def test_columns_need_a_default_signature_and_plain_types(written):
    spectrum = Signature(inputs={"x": VECTOR}, outputs={"y": TensorSpec(dtype="complex64", shape=(2,))})
    assert "output `y` is complex64" in failures(*written, {"serving_default": spectrum}, 0)["bigquery columns"]
    assert "serving_default" in failures(*written, {"encode": spectrum}, 0)["bigquery columns"]


@pytest.mark.parametrize(
    ("name", "core", "foreign"),
    [("saved_model", "MatMul", "XlaCallModule"), ("saved_model", "Mul", "Addons>Gelu"), ("tflite", "FlexErf", "MyOp")],
)
def test_only_core_ops_pass(name, core, foreign):
    assert bigquery_limits.operations(name, {core: 1}).passed
    verdict = bigquery_limits.operations(name, {core: 1, foreign: 1})
    assert not verdict.passed and foreign in verdict.detail and core not in verdict.detail
