import contextlib
import importlib.util
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import support

from coldchain.core.errors import ColdchainError, GateError, TransientError, UnsupportedError
from coldchain.core.records import Traced
from coldchain.graph import liveness, ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.targets.base import Plan
from coldchain.targets.tfjs import TFJS, packages
from coldchain.targets.tfjs.options import TFJSTarget

FORMAT = TFJS()


def weighing(weight_bytes):
    return Traced(digest="", signatures={}, examples=[], weight_bytes=weight_bytes)


def target(**options):
    return TFJSTarget(format="tfjs", **options)


def outer_sum():
    x = ops.placeholder("float32", (None,))
    square = ops.mul(ops.reshape(x, [-1, 1]), x)
    square.node.name = "outer"
    return Model({DEFAULT_ENTRY: Graph({"x": x}, {"output": ops.reduce("Sum", square, [0, 1])})})


def test_large_models_default_to_wasm_alone():
    assert FORMAT.runtimes(target(), weighing(2_000_000)) == ["wasm", "cpu"]
    assert FORMAT.runtimes(target(), weighing(100_000_000)) == ["wasm"]
    assert FORMAT.runtimes(target(backends=["cpu", "webgl", "cpu"]), weighing(100_000_000)) == ["cpu", "webgl"]


def test_wasm_is_refused_for_what_it_cannot_hold():
    with pytest.raises(UnsupportedError, match=r"3\.3 GB.*backends: \[cpu\]"):
        FORMAT.check(target(quantize="uint8"), weighing(3_300_000_000))
    FORMAT.check(target(backends=["cpu"]), weighing(3_300_000_000))


@pytest.mark.parametrize(("backend", "advice"), [("wasm", "apt install nodejs"), ("webgl", "apt install chromium")])
def test_a_missing_program_says_what_to_install(backend, advice, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ColdchainError, match=advice):
        FORMAT.check(target(backends=[backend]), weighing(0))


@pytest.mark.skipif(importlib.util.find_spec("tensorflowjs") is not None, reason="the extra is installed")
def test_the_official_writer_says_how_to_install_it():
    with pytest.raises(ColdchainError, match=r"pip install 'coldchain\[tensorflowjs\]'"):
        FORMAT.check(target(writer="tensorflowjs"), weighing(0))


@pytest.mark.parametrize("length", [32_760, 40_000])  # just under 4 GiB, and over it
def test_wasm_running_out_of_memory_is_an_error(length, tmp_path):
    FORMAT.write(outer_sum(), target(), Plan(), tmp_path)
    runtime = FORMAT.start("wasm")
    try:
        runtime.load(tmp_path)
        assert runtime.call(DEFAULT_ENTRY, {"x": np.ones(3, np.float32)}).outputs["output"] == 9
        with pytest.raises(GateError, match="ran out of its 4 GB"):
            runtime.call(DEFAULT_ENTRY, {"x": np.ones(length + 7, np.float32)})
    finally:
        runtime.close()


def test_largest_tensors_are_found_without_running(tmp_path):
    (description, size), *_ = FORMAT.largest_tensors(tmp_path, outer_sum(), {"x": np.ones(40_000, np.float32)})
    assert (description, size) == ("Mul outer: about float32[40000, 40000]", 6_400_000_000)


def test_largest_tensors_leave_out_what_is_freed_before_the_peak():
    x = ops.placeholder("float32", (10,))
    early = ops.reduce("Sum", ops.broadcast_to(x, [500, 10]), [0])
    late = ops.elementwise("Exp", ops.reshape(ops.broadcast_to(early, [400, 10]), [4000]))
    found = liveness.largest_tensors(Graph({"x": x}, {"y": late}), {"x": np.zeros(10, np.float32)})
    assert found[:2] == [("BroadcastTo: float32[400, 10]", 16_000), ("Exp: float32[4000]", 16_000)]


def test_a_killed_runtime_may_be_retried(tmp_path):
    FORMAT.write(outer_sum(), target(), Plan(), tmp_path)
    runtime = FORMAT.start("cpu")
    os.kill(runtime.pid, signal.SIGKILL)
    with pytest.raises(TransientError, match="status -9"):
        runtime.load(tmp_path)
    runtime.close()


def test_a_runtime_ends_with_the_process_that_started_it(backend):
    script = (
        f"import sys, coldchain.targets.tfjs as t; r = t.TFJS().start({backend!r}); print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert children
    _, alive = psutil.wait_procs(children, timeout=15)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def test_processes_install_at_once_and_then_need_no_npm(tmp_path, monkeypatch):
    monkeypatch.setenv("COLDCHAIN_HOME", str(tmp_path))
    script = "from coldchain.targets.tfjs.packages import setup; setup()"
    assert [each.wait() for each in [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]] == [0] * 3
    monkeypatch.setenv("PATH", "")
    assert (packages.setup() / "tfjs-backend-wasm" / "tfjs-backend-wasm-simd.wasm").stat().st_size > 100_000
    with pytest.raises(ColdchainError, match="`npm` is not on the PATH"):
        packages.setup(packages.FOR_BROWSER)


def test_trials_that_keep_weights_answer_as_a_fresh_load_does(tmp_path):
    rng = np.random.default_rng(0)
    x, kernels = rng.standard_normal((2, 64), np.float32), rng.standard_normal((3, 64, 64), np.float32)
    with contextlib.closing(FORMAT.start("wasm")) as warm:
        for number, (first, second, bits) in enumerate([(0, 1, 8), (0, 1, 16), (1, 0, 8), (2, 2, 8), (0, 1, 8)]):
            given = ops.placeholder("float32", x.shape)
            hidden = ops.add(ops.matmul(given, ops.const(kernels[first], name="first")), kernels[second, 0])
            result = ops.matmul(hidden, ops.const(kernels[second], name="second"))
            model = Model({DEFAULT_ENTRY: Graph({"x": given}, {"y": result})})
            (folder := tmp_path / str(number)).mkdir()
            support.write_model(model, "wasm", folder, "uint8", bits={"second": bits})
            answers, warm.is_trial = [], number > 0  # the first is loaded as for a verdict
            for runtime in (warm, support.started("wasm")):
                runtime.load(folder)
                answers.append(runtime.call(DEFAULT_ENTRY, {"x": x}).outputs["y"])
            np.testing.assert_array_equal(*answers)
            assert warm.keep_for_trials()


def test_a_trial_takes_over_the_last_models_weights_without_a_copy(tmp_path):
    kernel = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    given = ops.placeholder("float32", (1, 4096))
    model = Model({DEFAULT_ENTRY: Graph({"x": given}, {"y": ops.matmul(given, ops.const(kernel, name="kernel"))})})
    support.write_model(model, "wasm", tmp_path, "uint8")
    with contextlib.closing(FORMAT.start("wasm")) as runtime:
        sizes = []
        for runtime.is_trial in (False, True):
            runtime.load(tmp_path)
            sizes.append(psutil.Process(runtime.pid).memory_info().rss)
            runtime.call(DEFAULT_ENTRY, {"x": kernel[:1]})
            runtime.keep_for_trials()
            sizes.append(psutil.Process(runtime.pid).memory_info().rss)
    assert sizes[2] - sizes[1] < kernel.nbytes / 2
