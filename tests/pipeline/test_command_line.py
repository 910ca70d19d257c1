import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import support
from operations.loopback import free_port

import coldchain
from coldchain.cli.run import StageName
from coldchain.config.schema import STAGES


def test_help_imports_nothing_heavy():
    script = "import sys, coldchain.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "prefect", "fsspec"} & set(modules)
    assert tuple(StageName) == STAGES


def test_the_flows_process_imports_no_framework():
    script = "import sys, coldchain.flows.batch, coldchain.api; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "tensorflow", "flax", "ai_edge_litert"} & set(modules)


def test_people_see_stages_and_a_table_and_no_noise(project):
    (project.folder / "tasks.py").write_text("raise SystemExit('not ours')")
    result = support.cli("run", "tiny.yaml", "--set", "targets.server.format=saved_model", cwd=project.folder)
    assert result.returncode == 0, result.stderr
    assert {line.split()[1] for line in result.stderr.splitlines()} == set(STAGES)
    release = json.loads((project.releases / "latest.json").read_text())["release"]
    assert f"tiny released {release}" in result.stdout
    for target, file in {"web": "model.json", "phone": "model.tflite", "server": "saved_model.pb"}.items():
        assert f"{project.releases / release / target}" in result.stdout
        assert (project.releases / release / target / file).is_file()
    assert "\x1b" not in result.stdout + result.stderr


def test_a_batch_outlives_a_broken_model_and_a_bad_config(project):
    text = project.config.read_text()
    (project.folder / "a.yaml").write_text(text.replace("tiny", "broken").replace("weights.msgpack", "gone.msgpack"))
    (project.folder / "b.yaml").write_text(text.replace("tiny", "typo").replace("targets:", "targts:"))
    models = support.run_json(project.folder, "--no-publish", status=2)
    assert {model["name"]: model["status"] for model in models} == {
        "broken": "failed",
        "typo": "failed",
        "tiny": "validated",
    }
    assert "gone.msgpack" in models[0]["error"]
    assert "b.yaml:8" in models[1]["error"]
    assert not project.releases.exists()


def test_bad_input_gets_one_message_and_no_retry(project):
    np.savez(project.folder / "examples.npz", x=np.ones((4, 7), np.float32), y=np.zeros(4, int))
    result = support.cli("run", project.config)
    assert result.returncode == 1
    assert "160" in result.stderr
    assert "Traceback" not in result.stderr
    assert "tried again" not in result.stderr


def test_a_prefect_server_that_is_down_is_named(project):
    url = f"http://127.0.0.1:{free_port()}/api"
    result = support.cli("run", project.config, PREFECT_API_URL=url)
    assert result.returncode == 1
    assert f"The Prefect server at {url} does not answer" in result.stderr
    assert "Traceback" not in result.stderr


def test_check_finds_faults_and_writes_nothing(project, tmp_path_factory):
    home, before = tmp_path_factory.mktemp("home"), set(project.folder.rglob("*"))
    result = support.cli("check", project.config, "--set", "publish.to=model.py/releases", COLDCHAIN_HOME=home)
    assert result.returncode == 1
    assert "ok   ops for phone" in result.stdout
    assert "model.py is a file" in result.stdout
    assert (set(project.folder.rglob("*")), list(home.iterdir())) == (before, [])


def test_ctrl_c_leaves_no_process(project):
    started = project.folder / "started"
    (project.folder / "helper.py").write_text(f"import time\nopen({str(started)!r}, 'w')\ntime.sleep(600)")
    with subprocess.Popen([sys.executable, "-m", "coldchain", "run", project.config], stderr=subprocess.PIPE) as run:
        while not started.exists() and run.poll() is None:
            time.sleep(0.1)
        workers = psutil.Process(run.pid).children(recursive=True)
        os.kill(run.pid, signal.SIGINT)
        assert run.wait(60) == 130
        assert b"Traceback" not in run.stderr.read()
    assert workers
    assert not psutil.wait_procs(workers, 30)[1]


def test_the_python_api_releases_what_is_in_memory(tmp_path):
    weights, x = [np.float32([[1, 2], [3, 4]]), 0.5], np.random.default_rng(0).random((8, 2))
    outcome = coldchain.release(
        lambda w, x: x @ w[0] + w[1], weights, examples=x, targets={"phone": "tflite"}, to=tmp_path
    )
    runtime = support.started("litert")
    runtime.load(tmp_path / "model" / outcome.release / "phone")
    assert runtime.call("serving_default", {"x": np.float32([[1, 1]])}).outputs["output"].tolist() == [[4.5, 6.5]]

    with pytest.raises(coldchain.ReleaseError, match="max_size") as stopped:
        coldchain.release(abs, examples=x, targets={"phone": {"format": "tflite", "max_size": 10}})
    assert not stopped.value.outcome.targets[0].passed
