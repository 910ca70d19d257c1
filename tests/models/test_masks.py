import numpy as np
import pytest

from tests.models.releasing import Release, Seeded

LENGTH = 16
MODES = {
    "tfjs": ["none", "float16", "uint16", "uint8"],
    "tflite": ["none", "float16", "dynamic", "int8"],
    "saved_model": ["none", "float16", "int8"],
}
TARGETS = {f"{format}-{mode}": {"format": format, "quantize": mode} for format in MODES for mode in MODES[format]}
LARGEST_SHARE_OF_CHECKPOINT = {"float16": 0.6, "uint16": 0.6, "uint8": 0.35, "dynamic": 0.35, "int8": 0.4}


def padded(lengths, seed):
    tokens = np.random.default_rng(seed).integers(1, 256, (len(lengths), LENGTH), dtype=np.int32)
    return tokens * (np.arange(LENGTH) < np.array(lengths)[:, None])


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    examples = {"tokens": padded([3, 15, 7, 12, 1, 10, 5, 14], seed=0)}
    return Seeded("MaskedDecoder", tmp_path_factory.mktemp("masks"), examples)


@pytest.fixture(scope="module")
def release(decoder):
    config = decoder.config(inputs={"tokens": {"shape": [1, LENGTH], "dtype": "int32"}}, targets=TARGETS)
    return Release(config, decoder.folder)


@pytest.fixture(scope="module")
def unseen(decoder):
    """Other amounts of padding than the examples have, from none to nearly all."""
    calls = [{"tokens": row[None]} for row in padded([LENGTH, 9, 2], seed=1)]
    return calls, decoder.answers(calls)


@pytest.mark.parametrize("target", TARGETS)
def test_masks_survive(release, unseen, target):
    calls, answers = unseen
    assert np.isneginf(answers[0][..., 0]).all()
    assert release.error(target, calls, answers) < release.budget(target)


@pytest.mark.parametrize("target", [name for name in TARGETS if not name.endswith("none")])
def test_weights_are_still_quantized(release, decoder, target):
    share = release.size(target) / decoder.checkpoint.stat().st_size
    assert share < LARGEST_SHARE_OF_CHECKPOINT[TARGETS[target]["quantize"]]
