import numpy as np
import pytest

from benchmarks.workloads.seeded import images
from tests.models.releasing import EVERY_FORMAT, Release, Seeded

RUNTIMES = [("tfjs", "wasm"), ("tfjs", "cpu"), ("tflite", "litert"), ("saved_model", "tensorflow")]


def call(batch, height, width, seed):
    time = np.random.default_rng(seed).uniform(0, 10, batch).astype(np.float32)
    return {"image": images(batch, (height, width, 3), seed), "time": time}


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    return Seeded("UNet", tmp_path_factory.mktemp("unet"), call(2, 16, 16, seed=0))


@pytest.fixture(scope="module")
def fixed(unet):
    config = unet.config(inputs={"image": {"shape": [1, 16, 16, 3]}, "time": {"shape": [1]}}, targets=EVERY_FORMAT)
    release = Release(config, unet.folder / "fixed")
    calls = [call(1, 16, 16, seed=1)]
    return release, calls, unet.answers(calls)


@pytest.fixture(scope="module")
def dynamic(unet):
    config = unet.config(
        inputs={"image": {"shape": ["batch", "height", "width", 3]}, "time": {"shape": ["batch"]}},
        constraints=["mod(height, 4) == 0", "mod(width, 4) == 0"],
        targets=EVERY_FORMAT,
    )
    release = Release(config, unet.folder / "dynamic")
    calls = [call(3, 20, 12, seed=2), call(1, 4, 28, seed=3)]
    return release, calls, unet.answers(calls)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_matches_jax(fixed, target, runtime):
    release, calls, answers = fixed
    assert release.error(target, calls, answers, runtime) < 1e-4


@pytest.mark.parametrize(("target", "runtime"), RUNTIMES)
def test_matches_jax_at_sizes_that_no_example_had(dynamic, target, runtime):
    release, calls, answers = dynamic
    assert release.error(target, calls, answers, runtime) < 1e-4
