"""Assets are versioned with the model, and `diff` shows what changed."""

import json
import subprocess

import pytest
from operations.candidates import candidate, config_for, validated
from typer.testing import CliRunner

from coldchain.cli import app
from coldchain.config.loading import load
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.releases import operating
from coldchain.releases.publishing import publish
from coldchain.sources import assets
from coldchain.store import blobs

CONFIG = "name: model\nsource: {model: a.b:c}\ninputs: {x: {shape: [1]}}\ntargets: {web: {format: tfjs}}\n"


def fetched(folder, listed, files=(), *overrides):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "model.yaml").write_text(f"{CONFIG}publish: {{to: out}}\nassets: {listed}\n")
    return {name: blobs.read(blob) for name, blob in assets.fetch(load(folder / "model.yaml", overrides)).items()}


def with_assets(version, **files):
    stored = {f"{name}.txt": blobs.put_bytes(data) for name, data in files.items()}
    return candidate(version).model_copy(update={"assets": stored})


def test_files_and_folders_keep_their_names_and_hidden_files_stay_home(tmp_path):
    files = ["data/é labels.txt", "tok/vocab.json", "tok/more/merges", "tok/.env", "tok/.git/config"]
    assert fetched(tmp_path, "[data/é labels.txt, tok/, tok]", files) == {
        "é labels.txt": "data/é labels.txt".encode(),
        "tok/more/merges": b"tok/more/merges",
        "tok/vocab.json": b"tok/vocab.json",
    }
    assert list(fetched(tmp_path, "tok/vocab.json")) == ["vocab.json"]


def test_a_remote_asset_is_downloaded_again_only_when_it_changes(tmp_path, gcs):
    def downloaded():
        gcs.requests.clear()
        content = fetched(tmp_path, "[gs://bucket/shared/labels.txt]")["labels.txt"]
        return content, any(request.query.get("alt") == "media" for request in gcs.requests)

    gcs.write("bucket", "shared/labels.txt", b"cat")
    assert [downloaded(), downloaded()] == [(b"cat", True), (b"cat", False)]
    gcs.write("bucket", "shared/labels.txt", b"dog")
    assert downloaded() == (b"dog", True)


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("[absent.txt]", "absent.txt does not exist"),
        ("[a/labels.txt, b/Labels.txt]", "would both be assets/Labels.txt"),
        ("[.]", "holds the releases themselves"),
        ("[hidden]", "holds no files"),
        ("[odd]", "backslash"),
    ],
)
def test_what_cannot_be_released_is_named(tmp_path, listed, words):
    with pytest.raises(ColdchainError, match=words):
        fetched(tmp_path, listed, ["a/labels.txt", "b/Labels.txt", "hidden/.env", "odd/a\\b"])


def test_a_target_may_be_named_assets_only_where_there_are_none(tmp_path):
    assert list(config_for(tmp_path, assets={"format": "tfjs"}).targets) == ["assets"]
    with pytest.raises(ConfigError, match="would collide"):
        fetched(tmp_path, "[a]", ["a"], "targets.assets.format=tfjs")


def test_assets_are_part_of_the_release_and_go_back_with_it(place):
    first, second = (publish(place.config, with_assets(1, labels=text)).release for text in (b"cat", b"dog"))
    assert (first != second, place.read(f"{place.live}/assets/labels.txt")) == (True, b"dog")
    assert "asset `labels.txt` is gone" in publish(place.config, candidate(1)).reason
    operating.rollback(place.config)
    assert place.read(f"{place.live}/assets/labels.txt") == b"cat"
    place.write(f"{first}/assets/labels.txt", b"cow")
    assert operating.verify(place.config) == (first, ["assets/labels.txt has changed."])


def test_the_id_is_still_what_the_manual_computes(local):
    release = publish(local.config, with_assets(1, labels=b"cat")).release
    command = "find * -mindepth 1 -type f | LC_ALL=C sort | xargs -d '\\n' sha256sum | sha256sum | cut -c1-12"
    assert subprocess.check_output(command, shell=True, cwd=f"{local.root}/{release}", text=True).strip() == release


def test_diff_goes_from_the_live_release_to_the_newest(local, tmp_path):
    (tmp_path / "model.yaml").write_text(CONFIG)

    def diff(*more):
        arguments = ["diff", str(tmp_path / "model.yaml"), *more, "--set", f"publish.to={local.to}"]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    def changed(*releases):
        return {each["what"]: (each["old"], each["new"]) for each in json.loads(diff(*releases, "--json"))["changes"]}

    first = publish(local.config, with_assets(1, labels=b"cat", vocab=b"a")).release
    assert f"Nothing differs: both are {first}" in diff()
    second = publish(local.config, with_assets(1, labels=b"dog", vocab=b"a")).release
    assert list(changed(first[:6])) == list(changed(second, first)) == ["asset labels.txt"]
    assert "keep working" in diff(first)
    renamed = {"site": validated("site", "tfjs", candidate(2).targets["web"].artifact.files)}
    third = publish(local.config, with_assets(1, labels=b"dog", vocab=b"a").model_copy(update={"targets": renamed}))
    assert changed() == {"target site": (None, "tfjs, none, 3.0 KB"), "target web": ("tfjs, none, 3.0 KB", None)}
    assert diff().split()[:2] == [second, third.release]
    assert "The target `web` is gone." in diff()
    with pytest.raises(ConfigError, match="names no release"):
        diff("zzz")
