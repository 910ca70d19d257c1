"""The manual's commands and configs work as written, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from coldchain.config import loading

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def test_getting_started(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, file, text in BLOCK.findall((ROOT / "docs/getting-started.md").read_text()):
        if file:
            (tmp_path / file).write_text(text)
        elif language == "sh":
            result = subprocess.run(["sh", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
    for name, target, mode in (("classifier", "web", "uint8"), ("from-python", "phone", "dynamic")):
        folder = tmp_path / "releases" / name
        live = json.loads((folder / "latest.json").read_text())["release"]
        assert json.loads((folder / live / "manifest.json").read_text())["targets"][target]["mode"] == mode


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "configuration"], ids=lambda page: page.name)
def test_configs_load(page, tmp_path):
    """A fragment is tried on top of a whole config. The configuration page has tests of its own."""
    whole = {
        "name": "model",
        "source": {"checkpoint": "weights", "model": "model.py:apply"},
        "inputs": {"x": {"shape": ["batch", "length"]}},
        "examples": "examples.npz",
        "targets": {"web": {"format": "tfjs"}},
        "publish": {"to": "gs://bucket/models"},
    }
    for language, _, text in BLOCK.findall(page.read_text()):
        if language == "yaml":
            document = yaml.safe_load(text)
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(whole | document, sort_keys=False))
            assert loading.load(tmp_path / "config.yaml").name == (whole | document)["name"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []
