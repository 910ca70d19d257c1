import pytest

from benchmarks.workloads.catalog import workload
from tests.models.releasing import EVERY_FORMAT, Release, write_config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("workloads")


@pytest.mark.parametrize("name", ["small_cnn", "resnet50", "encoder_base"])
def test_unquantized_in_every_format(name, root, tmp_path):
    model = workload(name, root)
    release = Release(write_config(tmp_path, **model.config(), targets=EVERY_FORMAT), tmp_path)
    calls, answers = model.unseen(2)
    for target in EVERY_FORMAT:
        assert release.error(target, calls, answers) < 1e-4


@pytest.mark.parametrize("name", ["resnet50", "encoder_base"])
def test_at_8_bits(name, root, tmp_path):
    model = workload(name, root)
    targets = {"web": {"format": "tfjs", "quantize": "uint8"}, "phone": {"format": "tflite", "quantize": "int8"}}
    release = Release(write_config(tmp_path, **model.config(examples=8), targets=targets), tmp_path)
    calls, answers = model.unseen(4)
    for target in targets:
        assert release.error(target, calls, answers) < 5e-2
        assert release.size(target) <= model.checkpoint.stat().st_size / 3.5
