"""Work that begins before its stage does must not change what is released, or when."""

import json
import os
from contextlib import closing

import numpy as np
import pytest
import support

from coldchain.config import loading
from coldchain.pipeline.copies import CopiesAhead
from coldchain.pipeline.run import shared_workers, started_early
from coldchain.releases.destinations.local import Folder
from coldchain.store import blobs
from coldchain.workers.pool import WorkerPool

ONE_TARGET = "targets={phone: {format: tflite}}"


@pytest.fixture
def project(project):
    """With a file that is large enough to be copied ahead."""
    project.weights["head"] = np.random.default_rng(1).standard_normal((160, 2000), np.float32)
    project.save_weights()
    project.config.write_text(project.config.read_text().replace("labels: y\n", ""))
    np.savez(project.folder / "examples.npz", x=np.load(project.folder / "examples.npz")["x"])
    return project


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_copy_made_during_validation_is_published_only_if_that_passes(project, warm_workers, monkeypatch):
    copies, finish, close = [], CopiesAhead.finish, CopiesAhead.close

    def noting_close(self):
        copies[:] = [path.stat() for path in finish(self).values()]
        close(self)

    monkeypatch.setattr(CopiesAhead, "close", noting_close)
    assert project.run(ONE_TARGET).status == "released"
    assert [copy.st_nlink for copy in copies] == [1]
    before = everything_in(project.releases)

    project.weights["head"] *= np.float32(2)
    project.save_weights()
    assert "max_size" in project.run(ONE_TARGET, "targets.phone.max_size=1MB").error
    assert [copy.st_nlink for copy in copies] == [0]
    assert everything_in(project.releases) == before

    project.weights["head"] *= np.float32(2)
    project.save_weights()
    release = project.releases / project.run(ONE_TARGET).release
    published = release / "phone/model.tflite"
    assert [copy.st_ino for copy in copies] == [published.stat().st_ino]
    assert published.stat().st_mode == (release / "manifest.json").stat().st_mode
    listed = json.loads((release / "manifest.json").read_text())["targets"]["phone"]["files"]["model.tflite"]
    assert blobs.sha256(published) == listed["sha256"]


def test_a_damaged_blob_is_not_copied_and_a_copy_is_used_once(project):
    whole, damaged = (blobs.put_bytes(os.urandom(2_000_000)) for _ in range(2))
    blobs.path(damaged.digest).write_bytes(bytes(damaged.size))
    project.releases.mkdir(parents=True)
    with closing(CopiesAhead(loading.load(str(project.config), []), publishes=True)) as copies:
        copies.start({"whole": whole, "damaged": damaged})
        ((digest, copy),) = copies.finish().items()
        folder = Folder(None, str(project.releases), "")
        assert digest == whole.digest
        assert [folder._link(copy, project.releases / name) for name in ("a", "b")] == [True, False]
    assert everything_in(project.releases) == {project.releases / "a": blobs.read(whole)}


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_head_start_runs_the_source_once_and_never_stands_for_other_weights(project, monkeypatch, is_replaced):
    project.weights["head"] += np.float32(10 + is_replaced)  # new to the cache
    project.save_weights()
    calls, call = [], WorkerPool.call
    monkeypatch.setattr(WorkerPool, "call", lambda *job: calls.append(job[2].__name__) or call(*job))
    with WorkerPool() as pool:
        workers = started_early(pool, loading.load(str(project.config), [ONE_TARGET]))
        workers.head_start._starting.result()
        if is_replaced:
            project.weights["head"] *= np.float32(-1)
            project.save_weights()
        previous = shared_workers.set(workers)
        outcome = project.run(ONE_TARGET)
        shared_workers.reset(previous)
    assert outcome.status == "released", outcome.error
    assert (calls.count("trace"), calls.count("reference")) == (1 + is_replaced,) * 2
    x, runtime = np.ones((2, 160), np.float32), support.started("litert")
    runtime.load(project.releases / outcome.release / "phone")
    got = runtime.call("serving_default", {"x": x}).outputs["output"]
    np.testing.assert_allclose(got, project.answer(x), atol=1e-3)
