import hashlib
from pathlib import Path

import pytest

from coldchain.config import loading
from coldchain.core.records import (
    Artifact,
    Blob,
    Candidate,
    Example,
    Layer,
    Measurement,
    Reference,
    Signature,
    TensorSpec,
    Traced,
    Trial,
    Validated,
    Verdict,
)


def blob(content, size):
    return Blob(digest=hashlib.sha256(content.encode()).hexdigest(), size=size)


def validated(name, format, quantize, artifact, errors):
    return Validated(
        name=name,
        format=format,
        quantize=quantize,
        artifact=artifact,
        max_error=1e-4 if quantize == "none" else 0.05,
        measurements=[
            Measurement(
                runtime=runtime, version="4.22.0", error=error, load_seconds=0.31, latency_seconds=0.042, memory=9e7
            )
            for runtime, error in errors.items()
        ],
        verdicts=[
            Verdict(gate="runs", passed=True, detail="Loads and runs."),
            Verdict(gate="error", passed=True, detail="Within its budget."),
        ],
        oldest_runtime=f"{format} 2.3",
        nodes_before=1200,
        nodes_after=140,
    )


@pytest.fixture
def config():
    return loading.from_mapping(
        {
            "name": "birds",
            "source": {"checkpoint": "https://me:hunter22@example.com/birds.npz?sig=abc", "model": "birds.py:apply"},
            "inputs": {"image": {"shape": ["batch", 224, 224, 3]}},
            "targets": {
                "web": {"format": "tfjs", "quantize": "auto"},
                "phone": {"format": "tflite", "quantize": "dynamic"},
                "warehouse": {"format": "saved_model", "bigquery": "my-project.models.birds"},
            },
            "publish": {"to": "gs://bucket/models"},
        },
        Path(),
    )


@pytest.fixture
def candidate():
    estimates = [Layer(name=f"block{index}/conv/kernel", size=4096, error=index / 1000) for index in range(1, 13)]
    web = Artifact(
        files={"model.json": blob("graph", 100_000), "shard1.bin": blob("weights", 9_900_000)},
        mode="uint8",
        kept=["stem/kernel"],
        layers=[*estimates, Layer(name="stem/kernel", size=512, error=0.006, measured=True)],
        trials=[
            Trial(mode="uint8", kept=0, size=9_000_000, error=0.09),
            Trial(mode="uint8", kept=1, size=10**7, error=0.02),
        ],
    )
    phone = Artifact(files={"model.tflite": blob("flat", 10_200_000)}, mode="dynamic", layers=estimates)
    warehouse = Artifact(files={"saved_model.pb": blob("proto", 40_100_000)}, mode="none")
    signature = Signature(
        inputs={"image": TensorSpec(dtype="float32", shape=("batch", 224, 224, 3))},
        outputs={"output": TensorSpec(dtype="float32", shape=("batch", 525))},
    )
    examples = [Example(entry="serving_default", inputs=blob(str(n), 1), held_out=n > 5) for n in range(8)]
    return Candidate(
        name="birds",
        traced=Traced(digest="5" * 64, signatures={"serving_default": signature}, examples=examples, weight_bytes=4e7),
        reference=Reference(outputs=[]),
        targets={
            "web": validated("web", "tfjs", "auto", web, {"wasm": 0.02, "cpu": 0.021}),
            "phone": validated("phone", "tflite", "dynamic", phone, {"litert": 0.025}),
            "warehouse": validated("warehouse", "saved_model", "none", warehouse, {"tensorflow": 3.2e-7}),
        },
    )


@pytest.fixture
def changed():
    """A copy of a record with the values at some dotted paths replaced."""

    def change(record, changes):
        fields = record.model_dump()
        for path, value in changes.items():
            *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
            holder = fields
            for key in parents:
                holder = holder[key]
            holder[last] = value
        return type(record).model_validate(fields)

    return change
