"""`oldest_runtime`, and the version that a file states, against the real wheels of `tflite-runtime`."""

import numpy as np
import pytest
import support
from tflite.graphs import FORMAT, floats, kernel, named, op_counts, parsed, tf, write

from coldchain.core.differences import relative_error
from coldchain.core.errors import GateError, UnsupportedError
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.tflite import MAIN_FILE, versions, wheels

TABLE, FIRST, LAST = floats(50, 128), kernel(128, 40) * np.geomspace(0.1, 1, 40, dtype="f4"), kernel(40, 32)
IDS = np.random.default_rng(0).integers(0, 50, (2, 40), np.int32)


def text_model(ids):
    return tf.nn.gelu(tf.gather(TABLE, ids) @ FIRST + 0.1) @ LAST


def error_in(runtime, folder):
    running = support.started(runtime)
    running.load(folder)
    return relative_error(running.call(DEFAULT_ENTRY, named([IDS])).outputs["y0"], text_model(IDS).numpy())


def old(minor):
    if not wheels.old_runtime(minor):
        pytest.skip(f"No Python on this machine has a wheel of 2.{minor}")
    return f"tflite 2.{minor}"


@pytest.mark.parametrize("mode", ["none", "float16", "dynamic", "int8"])
@pytest.mark.parametrize("minor", [pytest.param(n, marks=[pytest.mark.slow] * (n < 14)) for n in wheels.OLD_RUNTIMES])
def test_the_oldest_runtime_runs_it(minor, mode, tmp_path):
    write(tmp_path, text_model, IDS, shapes=[(None, None)], mode=mode, oldest_runtime=f"2.{minor}")
    stated = versions.stated(tmp_path / MAIN_FILE)
    assert stated <= minor
    for runtime in ("litert", old(minor), *([old(stated)] if minor < 14 else [])):
        assert error_in(runtime, tmp_path) < (1e-5 if mode == "none" else 0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "minor"), [("none", 9), ("int8", 10)])
def test_the_stated_version_is_the_first_that_is_right(mode, minor, tmp_path):
    def dense(ids):
        return text_model(ids) if mode == "none" else tf.cast(ids, "float32") @ LAST

    write(tmp_path, dense, IDS, mode=mode)
    assert FORMAT.oldest_runtime(tmp_path) == f"TensorFlow Lite 2.{minor}"
    runtime = support.started(old(minor))
    runtime.load(tmp_path)
    assert relative_error(runtime.call(DEFAULT_ENTRY, named([IDS])).outputs["y0"], dense(IDS).numpy()) < 0.02


def test_a_runtime_that_would_be_wrong_refuses_the_file(tmp_path):
    write(tmp_path, text_model, IDS, mode="dynamic")
    assert FORMAT.oldest_runtime(tmp_path) == "TensorFlow Lite 2.18"
    with pytest.raises(GateError, match="Didn't find op"):
        error_in(old(14), tmp_path)


def test_an_op_that_came_later_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match=r'ATAN2, which came in 2\.10(.|\n)*oldest_runtime: "2\.10"'):
        write(tmp_path, tf.atan2, floats(4), floats(4, seed=1), oldest_runtime="2.9")


def test_the_conventions_of_other_tools(tmp_path):
    write(tmp_path, text_model, IDS)
    file = parsed(tmp_path)
    (entry,) = file.model.metadata
    assert entry.name == b"min_runtime_version"
    assert bytes(file.model.buffers[entry.buffer].data) == b"2.9.0".ljust(16, b"\0")
    dense = [each for each in file.model.subgraphs[0].operators if file.op(each) == "FULLY_CONNECTED"]
    assert [each.inputs[2] == -1 for each in dense] == [False, True]
    assert op_counts(tmp_path)["EMBEDDING_LOOKUP"] == 1


@pytest.mark.parametrize(("typed", "meant"), [(2.14, "2.14"), (2.1, "2.10"), ("2.9.1", "2.9"), ("v2.16", "2.16")])
def test_a_version_as_people_type_it(typed, meant):
    assert FORMAT.options(format="tflite", oldest_runtime=typed).oldest_runtime == meant


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"oldest_runtime": "2.3"}, "from 2.7 on"),
        ({"oldest_runtime": "2.14", "quantize": "int4"}, "needs runtime 2.21"),
        ({"backends": ["micro"], "quantize": "dynamic"}, "no kernels for `dynamic`"),
        ({"backends": ["browser"], "quantize": "int8", "integer_io": True}, "takes no int8 inputs"),
    ],
)
def test_what_cannot_run_is_refused_in_the_config(options, words):
    with pytest.raises(ValueError, match=words):
        FORMAT.options(format="tflite", **options)
