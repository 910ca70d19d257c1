"""A cached result is used only where computing it again would give the same."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from operations.candidates import config_for

from coldchain.core import versions
from coldchain.core.records import Reference, Snapshot, Traced
from coldchain.sources.tensorflow.frontends import KerasFrontend, SavedModelFrontend
from coldchain.store import blobs
from coldchain.tasks.validate import run_source
from coldchain.workers import system
from coldchain.workers.pool import WorkerPool


@pytest.mark.parametrize("name", ["tasks/quantize.py", "flows/release.py", "tfjs/js/webgl.html", "store/cache.py"])
def test_an_edit_to_any_of_our_files_changes_the_fingerprint(name, monkeypatch):
    before, read = versions.fingerprint.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: read(file) + b"#" * file.match(name))
    assert versions.fingerprint.__wrapped__() != before


def test_what_a_worker_holds_is_not_counted_against_it(monkeypatch):
    with WorkerPool() as pool:
        pool.call("plain", exec, "import sys; sys.hoard = b'x' * 300_000_000")
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=200_000_000))
        assert pool.available_memory() > 500_000_000
        pool.call("plain", exec, "import time; time.sleep(0.3)")


def test_a_containers_limit_covers_what_is_held(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr(system, "CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert system.available_memory(held=400) == 1000


@pytest.mark.parametrize("frontend", [SavedModelFrontend(), KerasFrontend()])
def test_sources_that_convert_alike_are_each_asked_for_their_own_answers(frontend):
    traced = Traced(digest=f"one {frontend.worker} conversion", signatures={}, examples=[], weight_bytes=0)

    def reference(fingerprint, answer):
        pool = SimpleNamespace(rest=lambda _: None)
        run = SimpleNamespace(
            config=config_for("unused"), pool=pool, frontend=frontend, computed=set(), redoes=lambda *_: False
        )
        run.in_source_worker = lambda *_: Reference(outputs=[answer])
        return run_source(run, Snapshot(fingerprint=fingerprint), traced).outputs

    first, second = blobs.put_bytes(b"first"), blobs.put_bytes(b"second")
    assert [reference("a", first), reference("b", second), reference("a", second)] == [[first], [second], [first]]
