"""Releases made by hand, for testing what follows validation without the stages before it."""

import json
import random
from pathlib import Path

from coldchain.config.loading import from_mapping
from coldchain.core.records import Artifact, Candidate, Measurement, Reference, Signature, Traced, Validated, Verdict
from coldchain.releases.publishing import publish
from coldchain.store import blobs


def config_for(to, name="model", **targets):
    mapping = {
        "name": name,
        "source": {"model": "operations.candidates:unused"},
        "inputs": {"x": {"shape": ["batch", 3]}},
        "targets": targets or {"web": {"format": "tfjs"}},
        "publish": {"to": str(to)},
    }
    return from_mapping(mapping, Path.cwd())


def validated(name, format, files, passed=True, seconds=0.1):
    timings = {"load_seconds": seconds, "latency_seconds": seconds}
    return Validated(
        name=name,
        format=format,
        quantize="none",
        artifact=Artifact(files=files, mode="none"),
        max_error=1e-4,
        measurements=[Measurement(runtime="test", version="1", error=0, memory=1, **timings)],
        verdicts=[Verdict(gate="error", passed=passed, detail="made by hand")],
        oldest_runtime="any",
        nodes_before=1,
        nodes_after=1,
    )


def candidate_of(*targets, examples=(), outputs=()):
    rows = {"dtype": "float32", "shape": ("batch", 3)}
    signatures = {"serving_default": Signature(inputs={"x": rows}, outputs={"output": rows})}
    traced = Traced(digest="0" * 64, signatures=signatures, examples=list(examples), weight_bytes=1)
    by_name = {target.name: target for target in targets}
    return Candidate(name="model", traced=traced, reference=Reference(outputs=list(outputs)), targets=by_name)


def contents_of(version, shard_bytes=1000):
    shards = {f"shard{index}.bin": random.Random(f"{version} {index}").randbytes(shard_bytes) for index in range(3)}
    return {"model.json": json.dumps({"version": version}).encode(), "assets/é vocab.txt": b"", **shards}


def candidate(version, shard_bytes=1000, **options):
    files = {name: blobs.put_bytes(data) for name, data in contents_of(version, shard_bytes).items()}
    return candidate_of(validated("web", "tfjs", files, **options))


def release_all(config, *versions):
    return [publish(config, candidate(version)).release for version in versions]
