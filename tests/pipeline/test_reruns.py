import json
import platform
import shutil

import numpy as np
import pytest
import support

from coldchain.config.schema import STAGES
from coldchain.store.home import home
from coldchain.workers import machine
from coldchain.workers.worker import MemoryCapError, Worker

pytestmark = pytest.mark.usefixtures("warm_workers")


def redone(outcome):
    assert outcome.status != "failed", outcome.error
    return {f"{ended.stage} {ended.part or ''}".strip() for ended in outcome.stages if not ended.cached}


def live_answer(project, x):
    release = json.loads((project.releases / "latest.json").read_text())["release"]
    runtime = support.started("litert")
    runtime.load(project.releases / release / "phone")
    return runtime.call("serving_default", {"x": x}).outputs["output"]


def test_a_second_run_is_cached_and_unchanged(project):
    first, second = project.run(), project.run()
    assert (first.status, second.status, second.release) == ("released", "unchanged", first.release)
    assert {ended.stage for ended in second.stages} == set(STAGES)
    assert redone(second) == set()


def test_changing_one_target_redoes_only_that_target(project):
    project.run()
    assert redone(project.run("targets.web.quantize=uint16")) == {"quantize web", "validate web", "publish"}
    assert redone(project.run("targets.web.max_size=9MB")) == {"validate web", "publish"}


def test_rerun_from_redoes_that_stage_and_the_later_ones(project):
    first, again = project.run(), project.run(rerun_from="quantize")
    assert redone(again) == {"quantize web", "quantize phone", "validate web", "validate phone", "publish"}
    assert project.run(rerun_from="fetch").release == first.release


def test_edits_to_a_helper_and_to_the_weights_are_noticed(project):
    x = np.ones((3, 160), np.float32)
    project.config.write_text(project.config.read_text().replace("labels: y", ""))  # the edits would fail on accuracy
    np.savez(project.folder / "examples.npz", x=np.load(project.folder / "examples.npz")["x"])
    project.run()
    (project.folder / "helper.py").write_text("from jax.numpy import sin  as activation\n")
    assert project.run().status == "released"
    np.testing.assert_allclose(live_answer(project, x), project.answer(x, np.sin), atol=1e-5)

    project.weights["layers"]["2"]["kernel"] *= 2
    project.save_weights()
    assert project.run().status == "released"
    np.testing.assert_allclose(live_answer(project, x), project.answer(x, np.sin), atol=1e-5)


def test_a_damaged_cache_and_a_deleted_destination_are_rebuilt(project):
    first = project.run()
    for blob in home("store", "blobs").iterdir():
        blob.write_bytes(bytes(blob.stat().st_size))
    shutil.rmtree(project.releases)
    again = project.run()
    assert (again.status, again.release) == ("released", first.release)


def test_another_machine_validates_again_where_it_may_differ(project, monkeypatch):
    timed = "targets.phone.max_latency=10s"
    project.run(timed)
    monkeypatch.setattr(platform, "node", lambda: "its twin")
    assert redone(project.run(timed)) == {"validate phone"}
    monkeypatch.setattr(machine, "kind", lambda: "another processor")
    assert redone(project.run(timed)) == {"validate phone", "validate web"}


def test_a_search_whose_trial_met_the_memory_cap_is_not_kept(project, monkeypatch):
    search = ("targets={phone: {format: tflite, quantize: dynamic, max_error: 0.012}}",)
    call, runs = Worker.call, []

    def one_trial_is_stopped(worker, function, arguments, deadline, cap):
        runs.extend([function] if function.__name__ == "observe" else [])
        if function.__name__ == "observe" and len(runs) == 3:
            raise MemoryCapError(cap)
        return call(worker, function, arguments, deadline, cap)

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "call", one_trial_is_stopped)
        project.run(*search, publish=False)
    assert len(runs) > 3
    again = project.run(*search, publish=False)
    assert [ended.cached for ended in again.stages if ended.stage == "quantize"] == [False]
