import re

import pytest

from benchmarks.workloads.seeded import images
from tests.models.releasing import Release, Seeded, run

pytestmark = pytest.mark.slow

SHAPE = (704, 1024, 3)


@pytest.fixture(scope="module")
def restorer(tmp_path_factory):
    return Seeded("Restorer", tmp_path_factory.mktemp("restorer"), {"image": images(1, SHAPE, seed=0)})


@pytest.fixture(scope="module")
def config(restorer):
    targets = {"float": {"format": "tflite"}, "dynamic": {"format": "tflite", "quantize": "dynamic"}}
    return restorer.config(inputs={"image": {"shape": [1, *SHAPE]}}, targets=targets)


@pytest.fixture(scope="module")
def release(restorer, config):
    return Release(config, restorer.folder)


def test_matches_jax(restorer, release):
    calls = [{"image": images(1, SHAPE, seed=1)}]
    answers = restorer.answers(calls)
    for target in release.targets:
        assert release.error(target, calls, answers) < release.budget(target)


def test_quantizing_shrinks_the_file_and_adds_at_most_a_tenth_to_memory(release):
    memory = {name: target["measurements"][0]["memory"] for name, target in release.targets.items()}
    print(memory)
    assert memory["dynamic"] <= 1.1 * memory["float"]
    assert release.size("dynamic") < release.size("float") / 2


def test_a_low_memory_budget_is_refused_with_the_largest_tensors(config, tmp_path):
    outcome = run(config, tmp_path, "targets.dynamic.max_memory=100MB", status=1)
    assert "max_memory" in outcome["error"]
    assert re.search(r"704\D+1024\D+\d+|720896", outcome["error"])
    assert not list(tmp_path.rglob("latest.json"))
