"""SmolLM2 and Whisper in float, decoded by the snippets in their reports, give JAX's tokens."""

import re
from functools import partial

import copied
import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

from coldchain.targets.tflite.snippets import SHARING
from examples.smollm2 import model as smollm2
from examples.smollm2 import texts
from examples.whisper import model as whisper
from examples.whisper import speech
from tests.models.releasing import CONFIGS, Release

pytestmark = pytest.mark.slow

NEW_TOKENS = 16


def in_jax(function, repository):
    return partial(jax.jit(function), load_file(hf_hub_download(repository, "model.safetensors")))


def with_prompt(code, prompt):
    return re.sub(r"tokens = \[[1, ]+\]", f"tokens = {prompt}", code)


def test_smollm2(tmp_path):
    release = Release(CONFIGS / "smollm2.yaml", tmp_path)
    prompt = texts.tokenizer().encode("The best way to keep food fresh is").ids
    # The whole text in one call, so that the cache has no part in the answer.
    score, tokens = in_jax(smollm2.score, texts.REPOSITORY), np.pad([prompt], [(0, 0), (0, NEW_TOKENS)])
    for at in range(len(prompt), tokens.shape[1]):
        tokens[0, at] = score(tokens)["logits"][0, at - 1].argmax()
    del score
    print(texts.tokenizer().decode(tokens[0].tolist()))
    found = copied.snippets(release.folder)
    for language in ("Python", SHARING):
        assert copied.in_python(with_prompt(found["phone", language], prompt)) == tokens.tolist()
    assert copied.in_browser(with_prompt(found["web", "JavaScript"], prompt), release.folder) == tokens.tolist()


def test_whisper(tmp_path):
    release = Release(CONFIGS / "whisper.yaml", tmp_path)
    features = speech.log_mel(
        speech.spoken("It is very cold today, so please close the window and put on a warm coat.")
    )
    heard = in_jax(whisper.listen, speech.REPOSITORY)(features)
    audio = {name: heard[f"heard_{name}"] for name in ("keys", "values")}
    cache, tokens = dict.fromkeys(audio, np.zeros((4, 1, 224, 6, 64), np.float32)), list(speech.PROMPT)
    step = in_jax(whisper.step, speech.REPOSITORY)
    for at in range(len(tokens) + NEW_TOKENS - 1):
        outputs = step(np.array([[tokens[at]]]), np.int32(at), cache, audio)
        cache = outputs["new"]
        tokens += [int(outputs["logits"].argmax())] if at == len(tokens) - 1 else []
    assert "close the window" in speech.tokenizer().decode(tokens)

    found = {
        language: with_prompt(code, speech.PROMPT) for (_, language), code in copied.snippets(release.folder).items()
    }
    for language in ("Python", SHARING):
        python = found[language].replace('np.zeros([1, 3000, 80], "float32")', "features")
        assert copied.in_python(python, features=features) == [tokens]
    fetched = '[1, 3000, 80], "float32", await (await fetch("node_modules/features")).arrayBuffer()'
    script = found["LiteRT.js"].replace('[1, 3000, 80], "float32"', fetched)
    assert copied.in_browser(script, release.folder, features=features.tobytes()) == [tokens]
