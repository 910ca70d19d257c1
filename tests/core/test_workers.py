import errno
import math
import os
import signal
import subprocess
import sys
import time
import urllib.error

import psutil
import pytest

from coldchain.core.errors import ColdchainError, TransientError, explain
from coldchain.workers import system
from coldchain.workers.admission import Admission
from coldchain.workers.pool import WorkerPool
from coldchain.workers.worker import MemoryCapError

START_CHILD = "__import__('subprocess').Popen(['sleep', '600']).pid"


@pytest.fixture
def pool():
    with WorkerPool() as pool:
        yield pool


def assert_ends(*pids):
    for _ in range(200):
        if not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids):
            return
        time.sleep(0.05)
    pytest.fail(f"still running: {pids}")


def test_a_worker_is_reused_until_it_dies(pool):
    first = pool.call("plain", os.getpid)
    assert pool.call("plain", os.getpid) == first != os.getpid()
    with pytest.raises(TransientError, match="SIGABRT"):
        pool.call("plain", os.abort)
    assert pool.call("plain", os.getpid) != first


def test_a_timeout_ends_the_worker_and_its_children(pool):
    pids = pool.call("plain", os.getpid), pool.call("plain", eval, START_CHILD)
    with pool.borrow("plain") as worker, pytest.raises(TransientError, match="timeout"):
        worker.call(time.sleep, (600,), time.monotonic() + 0.3, 10**12)
    assert_ends(*pids)


def test_a_worker_is_stopped_at_its_memory_cap(pool):
    hoard = "import time; hoard = b'x' * 400_000_000; time.sleep(60)"
    with pool.borrow("plain") as worker, pytest.raises(MemoryCapError, match=r"300\.0 MB"):
        worker.call(exec, (hoard,), math.inf, 300_000_000)


def test_workers_die_with_a_killed_parent_even_while_they_hold_the_interpreter():
    script = f"""
import os
from coldchain.workers.pool import WorkerPool
pool = WorkerPool()
print(pool.call("plain", os.getpid), pool.call("plain", eval, {START_CHILD!r}), flush=True)
pool.call("plain", eval, "sum(range(10**15))")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.send_signal(signal.SIGKILL)
    assert len(pids) == 2
    assert_ends(*pids)


def test_a_killed_parent_costs_its_workers_one_call_and_leaves_none_behind(pool):
    pids = pool.call("plain", os.getpid), pool.call("plain", eval, START_CHILD), pool.call("trials", os.getpid)
    with pytest.raises(TransientError, match="SIGKILL"):
        pool.call("plain", exec, "import os, time; os.kill(os.getppid(), 9); time.sleep(600)")
    assert_ends(*pids)
    assert pool.call("plain", os.getpid) not in pids


def test_a_worker_that_exits_takes_its_children_along_and_gives_its_last_words(pool):
    child, other = pool.call("plain", eval, START_CHILD), pool.call("trials", os.getpid)
    with pytest.raises(TransientError, match=r"(?s)exited with status 3.*farewell"):
        pool.call("plain", exec, "import os; os.write(2, b'farewell'); os._exit(3)")
    assert_ends(child)
    assert pool.call("trials", os.getpid) == other


def test_a_pool_that_closes_while_its_workers_start_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with WorkerPool() as pool:
        pool.warm("plain", "jax")
        assert set(psutil.Process().children(recursive=True)) > before
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_worker_holds_nothing_of_the_others(pool):
    count = "len(__import__('os').listdir('/dev/fd'))"
    assert len({pool.call(f"trials {number}", eval, count) for number in range(3)}) == 1


def test_freezing_needs_only_a_part_of_tensorflow_and_the_rest_comes_on_demand(pool):
    has_all = "'tensorflow._api.v2.data' in __import__('sys').modules"
    assert pool.call("tensorflow", eval, "'coldchain.tensorflow.grappler' in __import__('sys').modules")
    assert not pool.call("tensorflow", eval, has_all)
    assert pool.call("tensorflow", eval, "int(__import__('tensorflow').reduce_sum([2, 3]).numpy())") == 5
    assert pool.call("tensorflow", eval, has_all)


def caused_by(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


def http(status):
    return urllib.error.HTTPError("http://127.0.0.1/x", status, "reason", None, None)


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (caused_by(ConnectionResetError("reset")), TransientError, "reset"),
        (http(503), TransientError, "503"),
        (http(429), TransientError, "429"),
        (http(403), ColdchainError, "403"),
        (caused_by(OSError(errno.ENOSPC, "No space left")), ColdchainError, "disk is full"),
        (ValueError("https://me:hunter2@127.0.0.1/x"), ColdchainError, "127.0.0.1/x"),
    ],
)
def test_only_what_may_pass_is_retried(error, kind, words):
    explained = explain(error)
    assert type(explained) is kind
    assert words in str(explained)
    assert "hunter2" not in str(explained)


def test_a_model_waits_for_memory_but_one_that_is_too_large_runs_alone():
    from concurrent.futures import ThreadPoolExecutor, wait

    admission = Admission(10)

    def enter(needed):
        with admission.admitted(needed):
            return True

    with ThreadPoolExecutor() as threads:
        with admission.admitted(6):
            assert threads.submit(enter, 4).result(10)
            large = threads.submit(enter, 50)
            assert not wait([large], 0.1).done
        assert large.result(10)


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_passing_peak_of_memory_is_seen_with_or_without_proc(pool, monkeypatch, tmp_path, has_proc):
    if not has_proc:
        monkeypatch.setattr(system, "PROC", tmp_path)
    with system.measuring_growth(pool.call("trials", os.getpid)) as growth:
        pool.call("trials", exec, "hoard = b'x' * 100_000_000; __import__('time').sleep(0.3); del hoard", {})
    assert 90e6 < growth.bytes < 120e6
    assert system.processor()
