"""Schedules, triggers, work pools and Dask, on the one Prefect server that `coldchain serve` starts."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import support
from operations.loopback import free_port
from operations.project import Project, computed, eventually

from coldchain.config.schema import STAGES
from coldchain.releases import operating
from coldchain.workers.admission import models_at_once

PREFECT_YAML = Path(__file__).parents[2] / "deployments" / "prefect.yaml"
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


@contextmanager
def running(*arguments, log, cwd=None, **environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with log.open("w") as output:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, env=variables, cwd=cwd, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


class Served:
    def __init__(self, process, log):
        self.process, self.log = process, log
        eventually(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.ui = re.search(r"Prefect UI: (http://127\.0\.0\.1:\d+)", log.read_text())[1]
        self.api = f"{self.ui}/api"
        self.client = httpx.Client(base_url=self.api, timeout=60, trust_env=False)

    def ask(self, path, body=None):
        def answer():
            response = self.client.get(path) if body is None else self.client.post(path, json=body)
            return response.status_code != 503 and response  # the server's way to say that SQLite is locked

        return json.loads(eventually(answer).raise_for_status().text or "null")

    def deployment(self, name):
        return self.ask(f"deployments/name/{name}")

    def trigger(self, name, **parameters):
        return self.ended(self.request(name, **parameters))

    def request(self, name, called=None, **parameters):
        form = {"parameters": parameters} | ({"name": called} if called else {})
        return self.ask(f"deployments/{self.deployment(name)['id']}/create_flow_run", form)

    def ended(self, started):
        return eventually(lambda: (run := self.ask(f"flow_runs/{started['id']}"))["state_type"] in ENDED and run)

    def of_run(self, kind, run):
        return self.ask(f"{kind}/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})

    def status(self, run):
        assert run["state_type"] == "COMPLETED", run["state"]["message"]
        [table] = [artifact["data"] for artifact in self.of_run("artifacts", run) if artifact["type"] == "table"]
        return json.loads(table)[0]["status"]

    def report(self, run):
        """What a click on the link shows."""
        [text] = [artifact["data"] for artifact in self.of_run("artifacts", run) if artifact["type"] == "markdown"]
        link = re.fullmatch(r"\[.*report\.html\]\((/.*)\)", text)[1]
        return self.client.get(f"{self.ui}{link}", headers={"Accept": "text/html"}).text

    @contextmanager
    def schedule_on(self, name):
        """Yields a function that waits for the end of the next run that the schedule starts."""
        deployment = self.deployment(name)["id"]

        def ended():
            states = {"state": {"type": {"any_": ENDED}}}
            runs = self.ask("flow_runs/filter", {"deployments": {"id": {"any_": [deployment]}}, "flow_runs": states})
            return {run["id"]: run for run in runs if run["auto_scheduled"]}

        before = ended()
        self.ask(f"deployments/{deployment}/resume_deployment", {})
        yield lambda: eventually(lambda: [run for key, run in ended().items() if key not in before])[0]
        self.ask(f"deployments/{deployment}/pause_deployment", {})


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    nightly = Project(folder, "nightly", schedule={"cron": "* * * * *", "timezone": "Europe/Paris"})
    return {"nightly": nightly, "manual": Project(folder, "manual"), "bad": Project(folder, "bad", tragets={})}


@pytest.fixture(scope="module")
def served(projects):
    folder = projects["nightly"].folder
    log = folder / "serve.log"
    with running("coldchain", "serve", ".", "--with-rollback", "--port=0", log=log, cwd=folder) as process:
        served = Served(process, log)
        with served.schedule_on("release/nightly"):
            pass  # off, until a test wants it
        children = psutil.Process(process.pid).children(recursive=True)
        yield served
        served.client.close()
    assert (process.returncode, log.read_text().splitlines()[-1]) == (0, "Stopped.")
    assert not any(child.is_running() for child in children)


def test_each_good_config_is_a_deployment_and_a_bad_one_is_reported(served, projects, home):
    assert re.search(r"Not serving bad\.yaml:\n.*tragets", served.log.read_text())
    assert {each["name"] for each in served.ask("deployments/filter", {})} == {"nightly", "manual"}
    nightly, manual = served.deployment("release/nightly"), served.deployment("release/manual")
    [schedule] = [each["schedule"] for each in nightly["schedules"]]
    assert (schedule["cron"], schedule["timezone"], manual["schedules"]) == ("* * * * *", "Europe/Paris", [])
    assert manual["parameters"] == {"config": str(projects["manual"].file)}
    form = manual["parameter_openapi_schema"]["properties"]
    assert [name for name in form if form[name]["description"]] == list(form) != []
    assert (home / "prefect" / "prefect.db").exists()
    assert "<html" in served.client.get(served.ui, follow_redirects=True).text
    foreign = served.client.get("health", headers={"Origin": "https://elsewhere.example"})
    assert "access-control-allow-origin" not in foreign.headers


def test_a_trigger_with_overrides_releases_a_variant(served, projects):
    project = projects["manual"]
    project.configure(publish={"to": "moved"})  # after it was deployed
    run = served.trigger("release/manual", overrides=["targets.phone.quantize=float16"])
    assert served.status(run) == "released"
    project.assert_serves_its_weights(tolerance=1e-2)
    assert operating.overview(project.config).releases[0].manifest.targets["phone"].quantize == "float16"
    assert "Passed every gate" in served.report(run)

    def stages_shown():
        return {word for task in served.of_run("task_runs", run) for word in task["name"].split()}

    eventually(lambda: stages_shown() >= set(STAGES), 60)


def test_a_failed_gate_shows_in_its_task_and_in_the_table(served):
    run = served.trigger("release/manual", called="try-small", overrides=["targets.phone.max_size=10"])
    assert (run["state_type"], run["name"]) == ("FAILED", "try-small")
    [table] = [artifact["data"] for artifact in served.of_run("artifacts", run) if artifact["type"] == "table"]
    assert json.loads(table)[0]["result"] == "stopped by the size gate"
    [task] = eventually(lambda: [each for each in served.of_run("task_runs", run) if each["state_type"] == "FAILED"])
    assert task["name"] == "manual: validate phone"
    assert "over max_size" in task["state"]["message"]
    assert "Nothing was published" in served.report(run)


def test_a_bad_override_is_explained_without_the_command_line(served):
    message = served.trigger("release/manual", overrides=["quantize"])["state"]["message"]
    assert "as in the override targets.web.quantize=uint8" in message
    assert "--set" not in message


def test_a_schedule_releases_and_a_rollback_survives_it_until_promote(served, projects):
    project = projects["nightly"]
    first = project.run()["release"]
    project.train()
    with served.schedule_on("release/nightly") as next_run:
        assert served.status(next_run()) == "released"
    project.assert_serves_its_weights()

    assert served.trigger("rollback/nightly")["state_type"] == "COMPLETED"
    assert project.whole_live_release() == first
    with served.schedule_on("release/nightly") as next_run:
        assert served.status(next_run()) == "held"
    assert project.whole_live_release() == first

    assert served.trigger("promote/nightly")["state_type"] == "COMPLETED"
    project.assert_serves_its_weights()


@pytest.mark.slow
def test_a_rollback_does_not_wait_behind_releases(served, projects):
    project, go_on = projects["manual"], projects["manual"].folder / "go-on"
    first = project.run()["release"]
    project.train()
    project.run()
    waiting = f"import os, time\nwhile not os.path.exists({str(go_on)!r}): time.sleep(0.2)\nfrom model import apply\n"
    (project.folder / "slow.py").write_text(waiting)
    slow = {"overrides": ["source.model=slow.py:apply"], "publish": False}
    runs = [served.request("release/manual", **slow) for _ in range(models_at_once() + 1)]
    try:
        assert served.trigger("rollback/manual")["state_type"] == "COMPLETED"
        assert project.whole_live_release() == first
    finally:
        go_on.touch()
    assert {served.ended(run)["state_type"] for run in runs} == {"COMPLETED"}


def test_a_batch_runs_on_two_dask_workers_that_share_only_the_store(served, gcs, tmp_path):
    from distributed import LocalCluster

    to, store = (f"gs://bucket/{uuid.uuid4().hex}" for _ in range(2))
    projects = [Project(tmp_path / "configs", name, publish={"to": to}) for name in ("left", "right")]
    shared = {"COLDCHAIN_STORE": store, "PREFECT_API_URL": served.api}
    cluster = LocalCluster(n_workers=0, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0")
    with cluster, ExitStack() as workers:
        options = ("--nthreads=1", "--no-nanny", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0")
        for name in ("one", "two"):
            command = ("distributed.cli.dask_worker", cluster.scheduler_address, *options, "--no-dashboard")
            own = {"COLDCHAIN_HOME": tmp_path / name, "DASK_TEMPORARY_DIRECTORY": tmp_path / name}
            workers.enter_context(running(*command, log=tmp_path / f"{name}.log", **own, **shared))
        eventually(lambda: len(cluster.scheduler.workers) == 2)
        outcomes = support.run_json(tmp_path / "configs", "--dask", cluster.scheduler_address, **shared)
    assert [outcome["status"] for outcome in outcomes] == ["released", "released"]
    assert all(list((tmp_path / name / "store" / "results").iterdir()) for name in ("one", "two"))
    for project in projects:
        project.assert_serves_its_weights()
    elsewhere = projects[0].run(COLDCHAIN_HOME=tmp_path / "three", COLDCHAIN_STORE=store)
    assert (elsewhere["status"], computed(elsewhere) - {"fetch"}) == ("unchanged", set())


def test_prefect_yaml_runs_on_a_process_worker(served, tmp_path):
    project = Project(tmp_path / "configs")
    settings = {"PREFECT_API_URL": served.api, "COLDCHAIN_PROJECT": tmp_path, "log": tmp_path / "prefect.log"}
    for command in (
        ("work-pool", "create", "coldchain", "--type", "process"),
        ("deploy", "--all", "--prefect-file", PREFECT_YAML),
    ):
        with running("prefect", *command, cwd=tmp_path, **settings) as process:
            assert process.wait(400) == 0, settings["log"].read_text()
    unserved = served.request("rollback/on-request", config=str(project.file))
    with running("prefect", "worker", "start", "--pool", "coldchain", cwd=tmp_path.parent, **settings):
        run = served.trigger("batch/nightly")
        assert served.status(run) == "released"
        assert "Nothing was serving" in served.ended(unserved)["state"]["message"]
        assert eventually(lambda: any("publish" in task["name"] for task in served.of_run("task_runs", run)))
    project.assert_serves_its_weights()
    assert all(served.deployment(f"{flow}/on-request") for flow in ("release", "rollback", "promote"))


def test_ctrl_c_pauses_the_schedules_and_serving_again_resumes_them(served, tmp_path):
    project, log = Project(tmp_path, "yearly", schedule={"cron": "0 0 29 2 *"}), tmp_path / "serve.log"

    def active():
        deployment = served.deployment("release/yearly")
        return not deployment["paused"] and deployment["schedules"][0]["active"]

    unserved = []
    for _ in range(2):
        command = ("coldchain", "serve", project.file, "--with-rollback")
        with running(*command, log=log, PREFECT_API_URL=served.api) as process:
            assert Served(process, log).ui == served.ui
            eventually(lambda: served.deployment("release/yearly")["status"] == "READY" and active())
            assert all(served.ended(run)["state_type"] == "CANCELLED" for run in unserved)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        assert not active()
        unserved = [served.request("rollback/yearly")]
        assert "Traceback" not in log.read_text()


def test_serve_explains_a_server_that_is_down_and_having_nothing_to_serve(projects):
    down = support.cli("serve", projects["manual"].file, PREFECT_API_URL=f"http://127.0.0.1:{free_port()}/api")
    assert (down.returncode, "did not take the deployments" in down.stderr) == (1, True), down.stderr
    nothing = support.cli("serve", projects["bad"].file)
    assert (nothing.returncode, "no config to serve" in nothing.stderr) == (2, True)
