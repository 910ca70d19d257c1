"""Real runs that are killed, starved or crowded. The sweep is `pytest -m slow tests/operations/test_faults.py`."""

import itertools
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
from operations.loopback import HANG_UP, google_error
from operations.project import MODEL, Project, attempts, computed, eventually

from coldchain.config.schema import STAGES
from coldchain.store.home import home

PROMPT_RETRIES = {stage: {"retry_delay": 0} for stage in STAGES}
# The start of each stage, its first write and its end; and every write of publishing to a folder.
MOMENTS = [
    *itertools.product(("fetch", "convert", "freeze", "optimize"), (0, 1, -1)),
    *itertools.product(("quantize", "validate"), (0, -1)),
    *itertools.product(["publish"], (*range(7), -1)),
]


class Remote(Project):
    """Its checkpoint is in the bucket, so that fetching has work to do."""

    def __init__(self, folder, gcs, **settings):
        self.gcs, self.key = gcs, f"{uuid.uuid4().hex}/weights.npz"
        source = {"checkpoint": f"gs://bucket/{self.key}", "model": "model.py:apply"}
        super().__init__(folder, source=source, stages=PROMPT_RETRIES, **settings)

    def train(self):
        """And another program, so that freezing has work too."""
        super().train()
        bound = 100 + uuid.uuid4().int % 10**7
        (self.folder / "model.py").write_text(MODEL.replace("(x @", f"(jnp.minimum(x, {bound}.0) @"))
        self.gcs.write("bucket", self.key, (self.folder / "tiny.npz").read_bytes())


@pytest.fixture(scope="module")
def released(tmp_path_factory, gateway):
    project = Remote(tmp_path_factory.mktemp("faults"), gateway)
    project.run(STORAGE_EMULATOR_HOST=gateway.url)
    return project


@pytest.fixture
def project(released, gcs):
    """With a live release, and new weights to replace it."""
    for trap in released.traps.iterdir():
        trap.unlink()
    released.train()
    return released


def kill_run_in(project, stage, step):
    live = project.whole_live_release()
    project.trap(stage, "kill_run", step)
    assert support.cli("run", project.file, **project.trapped).returncode == -signal.SIGKILL
    eventually(lambda: not project.survivors(), 30)
    assert project.whole_live_release() == live or (stage, step) == ("publish", -1)


def assert_finished(project):
    project.assert_serves_its_weights()
    assert not project.unsprung
    eventually(lambda: not project.survivors(), 30)
    assert not list(project.folder.glob("released/tiny/.*"))


def test_a_worker_killed_in_every_stage_costs_one_attempt_of_each(project):
    for stage in STAGES:
        project.trap(stage, "kill_worker", 2 if stage == "publish" else -1)
    outcome = project.run()
    assert (outcome["status"], attempts(outcome)) == ("released", dict.fromkeys(STAGES, 2))
    assert_finished(project)


def test_killed_runs_leave_the_live_release_and_their_finished_stages(project):
    of_other_tests = set(home("scratch").iterdir())
    for stage, step in [("convert", 1), ("validate", 0), ("publish", 6)]:
        kill_run_in(project, stage, step)
    assert computed(project.run()) == {"publish"}
    assert_finished(project)
    assert set(home("scratch").iterdir()) <= of_other_tests


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "step"), MOMENTS)
def test_sweep_of_killed_workers(project, stage, step):
    project.trap(stage, "kill_worker", step)
    assert attempts(project.run()) == dict.fromkeys(STAGES, 1) | {stage: 2}
    assert_finished(project)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "step"), MOMENTS)
def test_sweep_of_killed_runs(project, stage, step):
    kill_run_in(project, stage, step)
    assert computed(project.run()) <= set(STAGES[STAGES.index(stage) :])
    assert_finished(project)


def test_a_timeout_ends_the_worker_and_no_retries_means_one_attempt(project):
    project.trap("fetch", "hang", 0)
    outcome = project.run("--set", "stages.fetch={timeout: 8, retries: 0}", status=1)
    assert "after 1 attempt" in outcome["error"]
    assert "stages.fetch.timeout" in outcome["error"]
    eventually(lambda: not project.survivors(), 30)


def test_a_busy_source_and_a_cut_upload_are_retried(tmp_path, gcs):
    project = Remote(tmp_path, gcs, publish={"to": f"gs://bucket/{uuid.uuid4().hex}"})
    busy, cuts = iter([google_error(503, "backendError")] * 3), iter([HANG_UP])

    def fault(request):
        if request.path.endswith(project.key) and request.query.get("alt") == "media":
            return next(busy, None)
        return next(cuts, None) if str(request.uploads).endswith("model.tflite") else None

    gcs.fault = fault
    assert attempts(project.run()) == dict.fromkeys(STAGES, 1) | {"fetch": 4, "publish": 2}
    project.assert_serves_its_weights()


def test_a_full_disk_is_a_clear_error_with_nothing_lost(project):
    live = project.whole_live_release()
    for stage in ("freeze", "publish"):
        project.trap(stage, "fill_disk", 1)
        assert "disk is full" in project.run(status=1)["error"]
        assert project.whole_live_release() == live
    assert computed(project.run()) == {"publish"}
    assert_finished(project)


def test_two_runs_of_one_config_at_once_both_end_well(project):
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda _: project.run(), range(2)))
    assert sorted(outcome["status"] for outcome in outcomes) == ["released", "unchanged"]
    assert {outcome["release"] for outcome in outcomes} == {project.whole_live_release()}
    assert_finished(project)


def test_a_broken_model_and_a_bad_config_do_not_stop_a_batch(tmp_path):
    Project(tmp_path, "bad", tragets={})
    Project(tmp_path, "broken", source={"model": "broken.py:apply"})
    (tmp_path / "broken.py").write_text("def apply(x):\n    raise RuntimeError('no such layer')\n")
    good = [Project(tmp_path, name) for name in ("another", "last")]
    outcomes = {outcome["name"]: outcome for outcome in support.run_json(tmp_path, status=2)}
    statuses = {name: outcome["status"] for name, outcome in outcomes.items()}
    assert statuses == {"another": "released", "bad": "failed", "broken": "failed", "last": "released"}
    assert "tragets" in outcomes["bad"]["error"]
    assert "no such layer" in outcomes["broken"]["error"]
    for project in good:
        project.assert_serves_its_weights()
    assert sorted(path.name for path in (tmp_path / "released").iterdir()) == ["another", "last"]
