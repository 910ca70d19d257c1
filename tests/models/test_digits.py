import subprocess
import sys

import numpy as np
import pytest
from flax.serialization import msgpack_restore
from sklearn.datasets import load_digits

from examples.digits.model import DigitsCNN
from tests.models.releasing import CONFIGS, ROOT, Release, run

TARGETS = ["web", "phone", "server"]


def train(folder):
    subprocess.run([sys.executable, ROOT / "examples" / "digits" / "train.py", folder], check=True)
    return f"source.checkpoint={folder / 'checkpoint.msgpack'}", f"examples={folder / 'examples.npz'}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("digits")


@pytest.fixture(scope="module")
def trained(folder):
    return train(folder)


@pytest.fixture(scope="module")
def release(folder, trained):
    return Release(CONFIGS / "digits.yaml", folder, *trained)


@pytest.mark.parametrize("target", TARGETS)
def test_reads_digits_that_were_not_among_the_examples(release, folder, target):
    digits = load_digits()
    noise = np.random.default_rng(0).uniform(0, 0.05, (100, 8, 8, 1))
    images = np.float32(digits.images[:100, ..., None] / 16 + noise)
    want = DigitsCNN().apply(msgpack_restore((folder / "checkpoint.msgpack").read_bytes()), images)
    with release.loaded(target) as model:
        got = model(image=images)["output"]
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < release.budget(target)
    assert np.mean(got.argmax(axis=-1) == digits.target[:100]) > 0.95


@pytest.mark.slow
def test_training_and_releasing_again_changes_nothing(release, folder):
    again = run(CONFIGS / "digits.yaml", folder, *train(folder))
    assert (again["status"], again["release"]) == ("unchanged", release.outcome["release"])
    redone = {stage["stage"] for stage in again["stages"] if not stage["cached"]}
    assert redone <= {"fetch", "publish"}


@pytest.mark.slow
def test_is_right_on_webgl(folder, trained, tmp_path):
    web = Release(CONFIGS / "digits.yaml", tmp_path, *trained, "targets.web.backends=[webgl]").targets["web"]
    assert [each["runtime"] for each in web["measurements"]] == ["webgl"]
    assert web["error"] < 5e-2
