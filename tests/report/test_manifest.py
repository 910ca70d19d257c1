import hashlib
import json
import math
from pathlib import Path

import pytest

from coldchain.core.errors import ColdchainError
from coldchain.releases import manifest

VERSION_1 = Path(__file__).with_name("manifest-v1.json").read_bytes()  # never regenerate it


def test_version_1_opens():
    opened = manifest.parse(VERSION_1)
    assert (opened.name, opened.release, opened.passed) == ("birds", manifest.release_id(opened.files), True)
    assert opened.files["web/shard1.bin"].size == 9_900_000
    assert opened.signatures["serving_default"].inputs["image"].shape == ("batch", 224, 224, 3)
    assert json.loads(opened.model_dump_json(exclude_unset=True)) == json.loads(VERSION_1)


def test_what_it_records(config, candidate):
    built = manifest.build(config, candidate)
    web = built.targets["web"]
    assert built.source.url == "https://example.com/birds.npz"
    assert (built.examples.by_origin, built.examples.held_out) == ({"given": 8}, 2)
    assert (web.quantize, web.mode, web.size, web.error) == ("auto", "uint8", 10_000_000, 0.021)
    assert [layer.name for layer in web.worst_layers[:2]] == ["stem/kernel", "block12/conv/kernel"]
    assert [target.bigquery for target in built.targets.values()] == [None, None, "my-project.models.birds"]
    assert manifest.parse(built.to_json()) == built


def test_the_id_comes_from_the_artifacts_alone(config, candidate, changed):
    def release(changes):
        return manifest.build(config, changed(candidate, changes)).release

    targets = candidate.model_dump()["targets"]
    flat = hashlib.sha256(b"flat").hexdigest()
    assert (
        release({"targets": {"a": targets["phone"]}})
        == hashlib.sha256(f"{flat}  a/model.tflite\n".encode()).hexdigest()[:12]
    )
    assert release({"name": "owls", "traced.digest": "6" * 64, "targets.web.measurements": []}) == release({})
    assert release({"targets": dict(reversed(targets.items()))}) == release({})
    assert release({"targets.web.artifact.files": targets["phone"]["artifact"]["files"]}) != release({})


def test_a_stopped_release_with_infinite_error_is_legal_json(config, candidate, changed):
    stopped = {"targets.web.measurements.0.error": math.inf, "targets.web.verdicts.1.passed": False}
    data = manifest.build(config, changed(candidate, stopped)).to_json()
    assert json.loads(data, parse_constant=pytest.fail)["targets"]["web"]["error"] == "Infinity"
    assert (manifest.parse(data).targets["web"].error, manifest.parse(data).passed) == (math.inf, False)


def test_unknown_fields_are_skipped():
    assert manifest.parse(VERSION_1.replace(b'"size"', b'"novel": [1], "size"')) == manifest.parse(VERSION_1)


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(ColdchainError, match=r"format version 2.*Upgrade coldchain"):
        manifest.parse(b'{"format_version": 2}')


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\x00\xfe",
        b"[]",
        b"[" * 100_000,
        b'{"format_version": 1}',
        VERSION_1[:500],
        VERSION_1.replace(b'"sha256": "', b'"sha256": "x'),
        VERSION_1.replace(b'"release": "', b'"release": "../'),
        VERSION_1.replace(b'"web"', b'".."'),
        *(VERSION_1.replace(b"shard1.bin", name) for name in (b"../up", b"/etc/x", b"a/../../x", b"..\\\\x", b"")),
    ],
    ids=lambda data: str(len(data)),
)
def test_damage_is_refused(data):
    with pytest.raises(ColdchainError, match=r"manifest\.json is damaged"):
        manifest.parse(data)


def fields_of(schema):
    kept = ("type", "$ref", "anyOf", "items", "additionalProperties", "enum")
    return {
        f"{owner}.{name}": {key: field[key] for key in kept if key in field}
        for owner, record in (schema["$defs"] | {"Manifest": schema}).items()
        for name, field in record["properties"].items()
    }


def test_no_stored_field_changes_and_new_ones_have_defaults():
    schema = manifest.Manifest.model_json_schema()
    stored, now = json.loads(Path(__file__).with_name("manifest_fields.json").read_text()), fields_of(schema)
    assert {name: now.get(name) for name in stored} == stored
    for owner, record in (schema["$defs"] | {"Manifest": schema}).items():
        if any(name.startswith(f"{owner}.") for name in stored):
            assert {f"{owner}.{name}" for name in record.get("required", ())} <= stored.keys()
