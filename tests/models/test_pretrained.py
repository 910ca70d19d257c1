"""The configs that take real weights from Hugging Face."""

import importlib
import sys
from functools import cache

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from coldchain.core.differences import relative_error
from examples.distilgpt2 import model as gpt2
from examples.minilm import model as minilm
from examples.minilm.sentences import tokenize
from examples.resnet18 import model as resnet18
from examples.resnet18.photos import as_input, crops, photograph
from tests.models.releasing import CONFIGS, ROOT, Release

pytestmark = pytest.mark.slow

RESNET18, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
TARGETS = ["web", "phone", "server"]

# The photograph is of a tower with tiered roofs. ImageNet has no pagoda, and its nearest class is "bell cote".
BELL_COTE = 442

SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
# As ONNX Runtime computes them with the export in Xenova/all-MiniLM-L6-v2.
SIMILARITIES = [[1, 0.66596, 0.10458], [0.66596, 1, 0.14114], [0.10458, 0.14114, 1]]


@cache
def weights(repository):
    return load_file(hf_hub_download(repository, "model.safetensors"))


def size_of(tensors):
    return sum(tensor.nbytes for tensor in jax.tree.leaves(tensors))


def answers(function, tensors, calls):
    return [np.asarray(*jax.tree.leaves(jax.jit(function)(tensors, **call))) for call in calls]


def rounded_per_tensor(tensor):
    """TF.js's own uint8 scheme: one scale and one offset. Vectors are spared, which only flatters it."""
    if tensor.ndim < 2 or tensor.dtype != np.float32:
        return tensor
    scale = np.ptp(tensor) / 255
    return np.round((tensor - tensor.min()) / scale) * scale + tensor.min()


def unseen_images():
    return [{"image": as_input(photograph("china.jpg"))}, *crops(4, seed=1)]


def unseen_sentences():
    return [tokenize(SENTENCES), tokenize(["Yes"]), tokenize([" ".join(SENTENCES * 3), "A short one."])]


def test_resnet18_names_the_photograph_as_jax_does(tmp_path):
    release = Release(CONFIGS / "resnet18.yaml", tmp_path)
    calls = unseen_images()
    wanted = answers(resnet18.classify, weights(RESNET18), calls)
    assert wanted[0].argmax() == BELL_COTE
    for target in ("web", "phone"):
        assert release.error(target, calls, wanted) < release.budget(target)
        with release.loaded(target) as model:
            assert model(**calls[0])["output"].argmax() == BELL_COTE


def test_resnet18_gradient(tmp_path):
    release = Release(CONFIGS / "resnet18-saliency.yaml", tmp_path)
    call = unseen_images()[0]
    (want,) = answers(resnet18.saliency, weights(RESNET18), [call])
    for target in TARGETS:
        with release.loaded(target) as model:
            got = model(**call)["output"]
        error, typical = relative_error(got, want), np.median(abs(got - want)) / np.median(abs(want))
        print(f"saliency {target}: {release.size(target):,} bytes, error {error:.2e}, median {typical:.2e}")
        assert error < 0.03
        assert typical < 1e-4  # a ReLU that rounding has tipped changes one patch, and a wrong rule every pixel


def test_minilm_in_jax_gives_the_published_models_similarities():
    (embeddings,) = answers(minilm.embed, weights(MINILM), [tokenize(SENTENCES)])
    np.testing.assert_allclose(embeddings @ embeddings.T, SIMILARITIES, atol=1e-4)


def test_minilm_at_any_batch_and_length(tmp_path):
    release = Release(CONFIGS / "minilm.yaml", tmp_path, "targets.web.quantize=none", "targets.phone.quantize=none")
    calls = unseen_sentences()
    wanted = answers(minilm.embed, weights(MINILM), calls)
    for target in TARGETS:
        assert release.error(target, calls, wanted) < 1e-4


EIGHT_BITS = {
    "resnet18": ("resnet18-8bit.yaml", [], RESNET18, resnet18, resnet18.classify, unseen_images),
    "minilm": ("minilm.yaml", [], MINILM, minilm, minilm.embed, unseen_sentences),
    "minilm-int8": ("minilm.yaml", ["targets.phone.quantize=int8"], MINILM, minilm, minilm.embed, unseen_sentences),
}


@pytest.mark.parametrize("case", EIGHT_BITS)
def test_8_bits(case, tmp_path):
    config, overrides, repository, module, function, unseen = EIGHT_BITS[case]
    release, tensors, calls = Release(CONFIGS / config, tmp_path, *overrides), weights(repository), unseen()
    wanted = answers(function, tensors, calls)
    errors = {target: release.error(target, calls, wanted) for target in ("web", "phone")}
    for target, error in errors.items():
        assert error < 5e-2
        assert release.size(target) <= size_of(tensors) / 3

    per_tensor = answers(function, jax.tree.map(rounded_per_tensor, tensors), calls)
    per_tensor_error = max(map(relative_error, per_tensor, wanted))
    per_tensor_bytes = size_of(module.from_pytorch(tensors)) / 4
    print(f"per tensor: {per_tensor_bytes:,.0f} bytes, error {per_tensor_error:.2e}")
    assert errors["web"] <= per_tensor_error / 2
    assert release.size("web", "*.bin") <= 1.03 * per_tensor_bytes


@pytest.mark.parametrize(
    ("config", "overrides"),
    [("resnet18.yaml", [f"examples={ROOT}/examples/resnet18/photos.py:two_crops"]), ("minilm.yaml", [])],
    ids=["resnet18", "minilm"],
)
def test_webgl(config, overrides, tmp_path):
    web = Release(CONFIGS / config, tmp_path, "targets={web: {format: tfjs, backends: [webgl]}}", *overrides)
    assert [each["runtime"] for each in web.targets["web"]["measurements"]] == ["webgl"]
    assert web.targets["web"]["error"] < 1e-4


@pytest.fixture
def decoding(monkeypatch):
    """It is a script, which imports the `model.py` beside it."""
    monkeypatch.setitem(sys.modules, "model", gpt2)
    return importlib.import_module("examples.distilgpt2.decoding")


def with_nested_cache(model):
    def step(tokens, start, cache):
        outputs = model(tokens=tokens, start=start, cache_keys=cache["keys"], cache_values=cache["values"])
        return {"logits": outputs["logits"], "cache": {name: outputs[f"cache_{name}"] for name in cache}}

    return step


def test_distilgpt2_decodes_as_jax_does(decoding, tmp_path):
    release = Release(CONFIGS / "distilgpt2.yaml", tmp_path)
    prompt = "The capital of France is"
    wanted = decoding.complete(decoding.jax_model(), prompt, length=12)
    assert decoding.tokenizer().decode(wanted).startswith(" the capital of the French Republic.")
    for target in TARGETS:
        print(f"distilgpt2 {target}: {release.size(target):,} bytes, error {release.targets[target]['error']:.2e}")
        with release.loaded(target) as model:
            assert decoding.complete(with_nested_cache(model), prompt, length=12) == wanted
