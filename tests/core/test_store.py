import os
import subprocess
import sys

import numpy as np
import pytest

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Reference
from coldchain.store import arrays, blobs, cache, pruning
from coldchain.store.home import home, scratch


@pytest.fixture(autouse=True)
def cold_home(tmp_path, monkeypatch):
    monkeypatch.setenv("COLDCHAIN_HOME", str(tmp_path / "home"))


def saved(key="key", data=b"weights"):
    result = Reference(outputs=[blobs.put_bytes(data)], own_error=0.25)
    cache.save(key, result)
    return result


def flip_last_byte_unnoticed(file):
    status, data = file.stat(), file.read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("part", ["blobs", "results"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: file.write_bytes(b""), flip_last_byte_unnoticed])
def test_a_damaged_entry_is_rebuilt(part, damage):
    result = saved()
    assert cache.lookup("key", Reference) == result
    damage(*home("store", part).iterdir())
    assert cache.lookup("key", Reference) is None
    assert saved() == cache.lookup("key", Reference)
    assert blobs.read(result.outputs[0]) == b"weights"


def test_machines_share_work_through_the_stores_url(tmp_path, monkeypatch):
    monkeypatch.setenv("COLDCHAIN_STORE", str(tmp_path / "shared"))
    result = saved()
    monkeypatch.setenv("COLDCHAIN_HOME", str(tmp_path / "second"))
    assert cache.lookup("key", Reference) == result
    assert blobs.read(result.outputs[0]) == b"weights"

    flip_last_byte_unnoticed(*(tmp_path / "shared/blobs").iterdir())
    monkeypatch.setenv("COLDCHAIN_HOME", str(tmp_path / "third"))
    assert cache.lookup("key", Reference) is None
    saved()
    monkeypatch.setenv("COLDCHAIN_HOME", str(tmp_path / "fourth"))
    assert cache.lookup("key", Reference) == result


def test_pruning_spares_what_a_running_job_has_used():
    used = saved("used", b"used")
    saved("idle", b"idle")
    for part in ("blobs", "results"):
        for file in home("store", part).iterdir():
            os.utime(file, (1000, 1000))
    with scratch():
        assert cache.lookup("used", Reference)
        assert pruning.prune(0, keep_bytes=0).files == 2
        assert cache.lookup("used", Reference) == used
        assert cache.lookup("idle", Reference) is None
    assert pruning.prune(3600).files == 0
    assert pruning.prune(3600, keep_bytes=0).files == 2


def test_the_scratch_folder_of_a_killed_process_is_removed():
    script = "import os; from coldchain.store.home import scratch\nwith scratch(): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script])
    with scratch() as ours:
        assert len(list(home("scratch").iterdir())) == 2
        pruning.sweep_scratch()
        assert list(home("scratch").iterdir()) == [ours.parent]


def test_a_file_name_cannot_leave_its_folder():
    with pytest.raises(ColdchainError, match="leave its folder"), blobs.checkout({"../up": blobs.put_bytes(b"")}):
        pass


def test_arrays_come_back_as_they_were():
    given = {"scalar": np.float32(2), "text": np.array([b"ends in NUL\0", b""], object), "none": np.zeros((0, 3), bool)}
    got = arrays.read_arrays(arrays.put_arrays(given))
    assert list(got) == list(given)
    for name in given:
        np.testing.assert_array_equal(got[name], given[name], strict=True)
