"""The conformance command counts what it should."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from coldchain.store import arrays
from conformance import results

ROOT = Path(__file__).parents[2]


def conformance(folder):
    options = ["--runtime", "litert", "--only", "^(neg/.*int32|eigh/.*50_50_lower_True)", "--cache", folder]
    command = [sys.executable, "-m", "conformance", *options, "--results", folder / "results.jsonl"]
    status = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=600).returncode
    return status, {result.harness.split("/")[0]: result.outcome for result in results.read(folder / "results.jsonl")}


@pytest.mark.slow
def test_right_refused_and_wrong_are_told_apart(tmp_path):
    assert conformance(tmp_path) == (0, {"neg": "right", "eigh": "refused"})

    (answer,) = tmp_path.glob("jax-*/*")
    saved = arrays.unpack(answer.read_bytes())
    answer.write_bytes(arrays.pack(saved | {"output_0": saved["output_0"] + np.int32(1)}))
    assert conformance(tmp_path) == (1, {"neg": "wrong", "eigh": "refused"})
