import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from coldchain.config import loading
from coldchain.config.schema import Config, Images, Input
from coldchain.core.errors import ConfigError
from coldchain.targets.registry import FORMATS


def test_a_plain_config(load, tmp_path):
    config = load()
    assert config.source.checkpoint == f"{tmp_path}/runs/7"
    assert config.source.model == f"{tmp_path}/models.py:small_cnn"
    assert config.inputs == {"x": Input(shape=["batch", 28, 28, 1], dtype="float32")}
    assert config.examples == [f"{tmp_path}/digits.npz"]
    assert config.targets == {
        "web": FORMATS["tfjs"].options(format="tfjs", quantize="uint8"),
        "phone": FORMATS["tflite"].options(format="tflite", quantize="int8", max_error=0.05),
    }
    assert config.publish.to == "gs://bucket/models"
    assert config.stages["fetch"].model_dump() == {"retries": 5, "retry_delay": 2, "timeout": 600}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, digits, encoding, line_end):
    text = digits.replace("name: digits", "name: modèle  # déjà vu").replace("\n", line_end)
    assert load(text.encode(encoding)) == load(digits, "name=modèle")


@pytest.mark.parametrize(
    ("plain", "written"),
    [
        ("format: tfjs, quantize: uint8", "format: TFJS, quantize: UInt8"),
        ("float32", "Float32"),
        (", dtype: float32", ""),
        ("  web: {format: tfjs, ", "\xa0\xa0web:\xa0{format:\xa0tfjs,\xa0"),
        ("0.05", "5e-2"),
        ("0.05", "5E-2"),
        ("0.05", "5 %"),
        ("0.05", "'.05'"),
        ("600", "10min"),
        ("retry_delay: 2", "retry_delay: 2000 MS"),
        ("UTC", "utc"),
        ("gs://", "GS://"),
        ("runs/7", "./logs/../runs/7/"),
        ("digits.npz", "[digits.npz]"),
        ("name: digits", "---\nname:\tdigits  "),
        ("name: digits", "name: >\n  digits"),
        ("timeout: 600}", "timeout: 600}\n---\n"),
        ("uint8}", "uint8, max_size: null, mixed_precision: Yes, backends: }"),
        ("targets:\n  web: {format: tfjs,", "x-web: &w {format: tfjs, quantize: none}\ntargets:\n  web: {<<: *w,"),
        ("targets:\n  web: {format: tfjs,", "a: [&a {format: tfjs}, &b {format: x}]\ntargets:\n  web: {<<: [*a, *b],"),
    ],
)
def test_other_spellings_give_the_same_config(load, digits, plain, written):
    assert plain in digits
    assert load(digits.replace(plain, written)) == load(digits)


@pytest.mark.parametrize(
    ("written", "size"),
    [("250MB", 250e6), ("250 mb", 250e6), ("250M", 250e6), ("1.5GiB", 1.5 * 2**30), ("2.5e8", 250e6), ("1_000", 1000)],
)
def test_sizes(load, digits, written, size):
    assert load(digits, f"targets.web.max_size={written}").targets["web"].max_size == size


@pytest.mark.parametrize("name", ["007", "1.10", "2024-01-01", "no", "1e3", "my model"])
def test_a_name_keeps_its_spelling(load, digits, name):
    config = load(digits.replace("name: digits", f"name: {name}").replace("web:", f"{name}:"))
    assert (config.name, list(config.targets)) == (name, [name, "phone"])


def test_keyword_arguments_have_yaml_types(load, digits, monkeypatch):
    monkeypatch.setenv("WIDTH", "64")
    args = (
        "{a: no, b: 'no', c: 1e-3, d: [1, -2], e: null, f: None, g: {on: SAME}, h: ${WIDTH}, i: ' ', j: '', k: -.inf}"
    )
    expected = {"a": False, "b": "no", "c": 0.001, "d": [1, -2], "e": None, "f": None, "g": {"on": "SAME"}, "h": 64}
    assert repr(load(digits, f"source.args={args}").source.args) == repr(expected | {"i": " ", "j": "", "k": -np.inf})
    assert load(digits, "source.args={}").source.args == {}
    assert load(digits, "entry_points.a={inputs: {y: {shape: []}}, call_args: {n: 2}, examples: a.npz}").entries[
        "a"
    ].call_args == {"n": 2}


def test_nested_inputs_keep_their_order_and_may_be_called_shape(load, digits):
    config = load(digits, "inputs={z: {shape: [2]}, box: {shape: {shape: []}, a: {shape: 3, dtype: bool}}}")
    box = {"shape": Input(shape=[]), "a": Input(shape=[3], dtype="bool")}
    assert list(config.inputs.items()) == [("z", Input(shape=[2])), ("box", box)]


def test_unnamed_dimensions_are_never_assumed_equal(load, digits):
    config = load(digits, "inputs={a: {shape: [null, -1]}, b-c: {shape: [None, a_dim0]}}")
    assert [leaf.shape for leaf in config.inputs.values()] == [["a_dim0_", "a_dim1"], ["b_c_dim0", "a_dim0"]]


def test_a_list_of_outputs_keeps_their_names(load, digits):
    assert load(digits, "outputs=[logits, probs]").outputs == {"logits": "logits", "probs": "probs"}


def test_paths_start_from_the_file(tmp_path, digits, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    folder = tmp_path / "mes modèles [v2]"
    (folder / "zoo").mkdir(parents=True)
    (folder / "zoo" / "nets.py").touch()
    (folder / "c.yaml").write_text(digits)
    examples = "[~/a.npz, data.py:batches, pkg.data:batches, 'hf://a/b.npz', {images: my photos, scale: 1/127.5}]"
    overrides = [f"examples={examples}", "publish.to=../out", "source.model=zoo.nets:apply"]
    config = loading.load(*loading.find([folder]), overrides)
    assert config.examples == [
        "/home/me/a.npz",
        f"{folder}/data.py:batches",
        "pkg.data:batches",
        "hf://a/b.npz",
        Images(images=f"{folder}/my photos", scale=1 / 127.5),
    ]
    assert (config.publish.to, config.source.model) == (f"{tmp_path}/out", f"{folder}/zoo/nets.py:apply")


def test_the_environment(load, digits, monkeypatch):
    monkeypatch.setenv("BUCKET", "a, b: c")
    monkeypatch.setenv("EMPTY", "")
    text = digits.replace("publish:\n  to: gs://bucket/models", "publish: {to: gs://${BUCKET}/$${KEPT}}  # ${UNSET}")
    config = load(text.replace("retries: 5", "retries: ${EMPTY:-7}").replace("timeout: 600", "timeout: ${UNSET:-}"))
    assert config.publish.to == "gs://a, b: c/${KEPT}"
    assert (config.stages["fetch"].retries, config.stages["fetch"].timeout) == (7, None)


def test_an_overridden_reference_needs_no_value(load, digits):
    assert load(digits.replace("gs://bucket", "${UNSET}"), "publish.to=/out").publish.to == "/out"


def test_shared_defaults(load, digits, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "_first.yaml").write_text(digits)
    (tmp_path / "_second.yaml").write_text("stages: {fetch: {retries: 1}}")
    config = load(
        "extends: [shared/_first.yaml, _second.yaml]\n"
        "source: {model: mine.py:f}\n"
        "inputs: {tokens: {shape: [8]}}\n"
        "targets: {web: {quantize: float16}, phone: null}"
    )
    assert (config.source.checkpoint, config.source.model) == (f"{tmp_path}/shared/runs/7", f"{tmp_path}/mine.py:f")
    assert list(config.inputs) == ["tokens"]
    assert config.targets == {"web": FORMATS["tfjs"].options(format="tfjs", quantize="float16")}
    assert (config.stages["fetch"].retries, config.stages["fetch"].timeout) == (1, 600)


def test_overrides(load, digits):
    config = load(
        digits,
        "inputs.x.shape.0=1",
        "targets.phone=null",
        "targets.server.format=saved_model",
        "schedule.cron=*/5 * * * *",
        "source.checkpoint=https://example.com/w.npz?a=b",
    )
    assert config.inputs["x"].shape == [1, 28, 28, 1]
    assert list(config.targets) == ["web", "server"]
    assert (config.schedule.cron, config.source.url) == ("*/5 * * * *", "https://example.com/w.npz?a=b")


def test_an_override_leaves_other_uses_of_an_anchor_alone(load, digits):
    text = digits.replace("web: {", "web: &web {").replace("  phone:", "  twin: *web\n  phone:")
    targets = load(text, "targets.twin.quantize=float16").targets
    assert (targets["web"].quantize, targets["twin"].quantize) == ("uint8", "float16")


@pytest.mark.parametrize("cron", ["@daily", "*/5 0-6 1,15 JAN-MAR mon", "0 0 L * *", "* * * * * */10", "0 3 ? * 7"])
def test_prefect_takes_the_cron_lines_that_we_do(load, digits, cron):
    from prefect.client.schemas.schedules import CronSchedule

    assert CronSchedule(**load(digits, f"schedule.cron={cron}").schedule.model_dump()).cron == cron


def test_a_mapping_from_python(tmp_path):
    args = {"sizes": (1, 2), "dtype": np.float16, "table": np.arange(3), "text": " ${NOT_A_REFERENCE} "}
    mapping = {
        "name": 7,
        "source": {"model": "m.py:Net", "checkpoint": Path("w.npz"), "args": args},
        "inputs": {"x": {"shape": (None, 3), "dtype": np.int32}},
        "targets": {"web": {"format": "tfjs", "max_error": 1e-3}},
    }
    config = loading.from_mapping(mapping, tmp_path)
    assert (config.name, config.source.checkpoint, config.publish) == ("7", f"{tmp_path}/w.npz", None)
    assert all(config.source.args[key] is args[key] for key in args)
    assert config.inputs["x"] == Input(shape=["x_dim0", 3], dtype="int32")
    with pytest.raises(ConfigError, match=r"^targets\.web\.format: 'tfsj' .* Did you mean 'tfjs'"):
        loading.from_mapping(mapping | {"targets": {"web": {"format": "tfsj"}}}, tmp_path)


def test_a_fresh_process_unpickles_and_dumps_it_without_heavy_imports(load, digits):
    config = load(digits, "targets.phone.integer_io=true", "examples={images: photos}", "inputs.a.b.shape=[1]")
    program = (
        "import pickle, sys, coldchain.config.loading; print(pickle.load(sys.stdin.buffer).model_dump_json());"
        "assert not {'numpy', 'prefect', 'fsspec'} & set(sys.modules)"
    )
    dumped = subprocess.check_output([sys.executable, "-W", "error", "-c", program], input=pickle.dumps(config))
    assert json.loads(dumped)["targets"]["phone"]["integer_io"] is True
    assert Config.model_validate_json(dumped) == config


def test_finding_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c/deep").mkdir(parents=True)
    for name in ("b.yml", "a.yaml", "_defaults.yaml", ".hidden.yaml", "notes.md", "deep/d.yaml"):
        Path("c", name).touch()

    def find(*patterns):
        return [str(path) for path in loading.find(patterns)]

    assert find("c") == ["c/a.yaml", "c/b.yml"]
    assert find("c/**/*.yaml") == ["c/a.yaml", "c/deep/d.yaml"]
    assert find("c/_defaults.yaml", "c/b.yml", "c/deep/../b.yml", "c") == ["c/b.yml", "c/a.yaml"]
    assert find("gone.yaml", "c/a.yaml", "none/*") == ["gone.yaml", "c/a.yaml", "none/*"]
    assert find("c/_defaults.yaml") == ["c/_defaults.yaml"]


def test_a_bad_config_still_has_a_name(tmp_path):
    (tmp_path / "a.yaml").write_text("name: birds\ntargets: 3")
    (tmp_path / "b.yaml").write_text("name: [")
    assert [loading.name_of(tmp_path / f"{stem}.yaml") for stem in "abc"] == ["birds", "b", "c"]
    assert loading.name_of(tmp_path / "a.yaml", ["name=owls"]) == "owls"
