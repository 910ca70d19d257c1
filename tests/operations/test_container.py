"""What can be checked of the container without building it."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deployments/Dockerfile").read_text()


def test_it_installs_what_the_nightly_examples_import():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r'"/source\[(.*)\]"', DOCKERFILE)[1].split(",")
    required = [
        *project["dependencies"],
        *(each for extra in extras for each in project["optional-dependencies"][extra]),
    ]
    installed = {canonicalize_name(Requirement(each).name) for each in required}
    files = list((ROOT / "examples").rglob("*.py"))
    imported = {name for file in files for name in re.findall(r"^\s*(?:from|import) (\w+)", file.read_text(), re.M)}
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {file.stem for file in files}:
        assert installed & set(map(canonicalize_name, providers[module])), module


def test_all_that_it_copies_exists():
    sources = [source for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M) for source in shlex.split(line)[:-1]]
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_its_workers_serve_every_queue_and_end_together(tmp_path):
    stand_in = f"""#!/bin/bash
        echo "$*" >> {tmp_path}/started
        [[ $* == *--limit* ]] || exec sleep 600
        until grep -q moves {tmp_path}/started; do sleep 0.05; done
        exit 3"""
    (tmp_path / "prefect").write_text(stand_in)
    (tmp_path / "prefect").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(ROOT / "deployments/start-workers", env=path, capture_output=True, timeout=60).returncode == 3
    limited = {
        re.search(r"queue (\w+)", line)[1]: "--limit" in line
        for line in (tmp_path / "started").read_text().splitlines()
    }
    for deployment in yaml.safe_load((ROOT / "deployments/prefect.yaml").read_text())["deployments"]:
        queue = deployment["work_pool"].get("work_queue_name", "default")
        assert limited[queue] == (".rollback." not in deployment["entrypoint"])
