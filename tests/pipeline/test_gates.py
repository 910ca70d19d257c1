"""Each gate is fed a really faulty artifact, in place of the one that quantize wrote."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from coldchain.pipeline.precision import quantizing
from coldchain.store import blobs

pytestmark = pytest.mark.usefixtures("warm_workers")


@pytest.fixture
def stopped(project, monkeypatch):
    """Run with overrides and damaged files over a live release, and return the message."""

    def run(*overrides, **damage):
        assert project.run().status == "released"
        before = {file: file.read_bytes() for file in project.releases.rglob("*.json")}

        def faulty(honest, *arguments):
            artifact = honest(*arguments)
            files = {
                name: blobs.put_bytes(bytes(damage[suffix](bytearray(blobs.read(blob)))))
                for name, blob in artifact.files.items()
                if (suffix := name.rpartition(".")[2]) in damage
            }
            return artifact.model_copy(update={"files": artifact.files | files})

        for writer in ("quantize", "unquantized"):
            monkeypatch.setattr(quantizing, writer, partial(faulty, getattr(quantizing, writer)))
        monkeypatch.setattr("coldchain.store.cache.save", lambda *_: None)
        outcome = project.run(*overrides, rerun_from="quantize")
        assert (outcome.status, outcome.bad_config) == ("failed", False)
        assert {file: file.read_bytes() for file in project.releases.rglob("*.json")} == before
        assert "<html" in Path(outcome.report).read_text()
        return outcome.error

    return run


def test_an_absurd_scale(stopped):
    def rescale(data):
        graph = schema.Model.GetRootAs(data).Subgraphs(0)
        quantizations = [graph.Tensors(at).Quantization() for at in range(graph.TensorsLength())]
        next(each for each in quantizations if each and each.ScaleLength()).ScaleAsNumpy()[0] = 1.33e36
        return data

    assert "1.33e+36" in stopped("targets.phone.quantize=int8", tflite=rescale)


def test_all_zero_outputs_whatever_the_budget(stopped):
    assert "`output` ignores the input" in stopped("targets.web.max_error=100", bin=lambda data: bytes(len(data)))


def test_a_truncated_shard(stopped):
    assert ".bin" in stopped(bin=lambda data: data[:-100])


def test_a_nan(stopped):
    assert "is nan at [0, 0]" in stopped("targets.web.max_error=100", bin=lambda data: b"\xff" * len(data))


def test_a_missing_output(stopped):
    def rename(data):
        model = json.loads(data)
        model["signature"]["outputs"] = {"other": model["signature"]["outputs"]["output"]}
        return json.dumps(model).encode()

    assert "`output`" in stopped(json=rename)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("max_error=1e-12", "over max_error of 1e-12"),
        ("max_size=100kB", "over max_size of 100.0 KB"),
        ("max_latency=1e-9", "over max_latency"),
        ("max_memory=1kB", "largest tensors alive"),
    ],
)
def test_budgets(stopped, option, words):
    assert words in stopped(f"targets.phone.{option}")


def test_top_classes(stopped):
    def spoil(data):
        floats = np.frombuffer(data, np.float32)
        return np.where(np.abs(floats) > 1e-6, np.abs(floats), floats).tobytes()

    limits = [f"targets.web.{limit}" for limit in ("max_error=100", "min_agreement=0.9", "min_accuracy=0.9")]
    message = stopped(*limits, bin=spoil)
    assert "under min_agreement of 90.0%" in message
    assert "under min_accuracy of 90.0%" in message


def test_an_oversized_arena_costs_only_its_worker(project):
    """XLA fuses this into a loop; a runtime holds the whole 3 GB intermediate."""
    (project.folder / "model.py").write_text(
        "import jax.numpy as jnp\n"
        "def classify(weights, x):\n"
        "    return jnp.abs(x[:, :, None, None] - jnp.linspace(0, 1, 1100)[:, None] * x[:, :1, None, None]\n"
        "                   - jnp.linspace(0, 1, 1100)).max((2, 3))\n"
    )
    outcome = project.run("targets={phone: {format: tflite, max_memory: 100MB}}")
    assert "over max_memory of 100.0 MB" in outcome.error
    assert "3.1 GB" in outcome.error
    assert not project.releases.exists()


def test_mixed_precision_keeps_the_layer_at_fault(project):
    """Large weights that cancel, on pairs of equal inputs, leave 8 bits nothing for what the layer computes."""
    before, layer = project.weights["layers"]["1"], project.weights["layers"]["2"]
    before["kernel"][:, 80:], before["bias"][80:] = before["kernel"][:, :80], before["bias"][:80]
    large = 3 * np.random.default_rng(1).standard_normal((80, 160), np.float32)
    layer["kernel"] += np.concatenate([large, -large])
    project.save_weights()
    targets = "targets={web: {format: tfjs, quantize: uint8}, phone: {format: tflite, quantize: auto}}"

    outcome = project.run(targets)
    assert outcome.status == "released", outcome.error
    manifest = (project.releases / outcome.release / "manifest.json").read_text()
    for target in outcome.targets:
        assert [name.startswith("layers/2/kernel") for name in target.kept] == [True]
        assert target.error < 0.05
        assert target.kept[0] in manifest
    assert "over max_error" in project.run(targets, "targets.web.mixed_precision=false").error


def test_a_path_for_exactly_one_size_is_noticed(project):
    (project.folder / "model.py").write_text("def classify(weights, x):\n    return -x if x.shape[0] == 7 else x\n")
    error = project.run("targets={phone: {format: tflite}}").error
    assert "another path where batch == 7" in error
    assert "model.py:2" in error
