"""What a run leaves for people: its report, the report's snippets, and the preview."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import copied
import numpy as np
import pytest

from coldchain.flows.release import release_file
from coldchain.releases import previewing
from coldchain.targets.tflite.snippets import SHARING
from coldchain.targets.web import chromium

pytestmark = pytest.mark.usefixtures("warm_workers")
needs_browser = pytest.mark.skipif(not any(map(shutil.which, chromium.NAMES)), reason="Chromium is not on the PATH")

MODELS = """
import jax
import jax.numpy as jnp

def classify(weights, image):
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(image, weights["kernel"], (2, 2), "VALID", dimension_numbers=layout)
    return jnp.tanh(x + 1).mean((1, 2))

def step(weights, tokens, start, cache):
    cache = jax.lax.dynamic_update_slice_in_dim(cache, weights["table"][tokens[0]], start, 0)
    return {"logits": jnp.sin(3 * weights["places"] @ cache) @ weights["table"].T, "new_cache": cache}

def prompt(weights, tokens):
    cache = jnp.pad(weights["table"][tokens[0]], [(0, 12 - tokens.shape[1]), (0, 0)])
    return {"logits": jnp.sin(3 * weights["places"] @ cache) @ weights["table"].T, "new_cache": cache}
"""
CNN = """
name: cnn
source: {checkpoint: weights.npz, model: "models.py:classify"}
inputs: {image: {shape: [batch, height, width, 3]}}
constraints: [height >= 5, width >= 5]
examples: images.npz
targets:
  web: {format: tfjs, backends: [wasm]}
  my phone: {format: tflite}
  server: {format: saved_model}
publish: {to: releases}
"""
DECODER = """
name: decoder
source: {checkpoint: weights.npz, model: "models.py:step"}
inputs:
  tokens: {shape: [1, length], dtype: int32}
  start: {shape: [], dtype: int32}
  cache: {shape: [12, 8]}
constraints: [length <= 12]
state: {cache: new_cache}
examples: prompt.npz
targets:
  web: {format: tfjs, backends: [wasm]}
  phone: {format: tflite}
  fixed: {format: tflite, backends: [browser], sizes: {length: 1}}
  server: {format: saved_model}
publish: {to: releases}
"""
SECRET = 0.123456


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, normal = tmp_path_factory.mktemp("using"), np.random.default_rng(0).standard_normal
    shapes = {"kernel": (5, 5, 3, 4), "table": (30, 8), "places": (1, 12)}
    np.savez(folder / "weights.npz", **{name: normal(shape, np.float32) / 2 for name, shape in shapes.items()})
    np.savez(folder / "images.npz", image=np.where(normal((3, 9, 11, 3)) > 0, SECRET, normal((3, 9, 11, 3))))
    np.savez(folder / "prompt.npz", tokens=[[3, 17, 8]], start=0)
    for name, text in {"models.py": MODELS, "cnn.yaml": CNN, "decoder.yaml": DECODER}.items():
        (folder / name).write_text(text)
    return folder


def run(folder, name, *overrides, publish=True):
    return release_file(str(folder / f"{name}.yaml"), overrides, (), "nothing", publish)


def released(folder, name):
    outcome = run(folder, name)
    assert outcome.status == "released", outcome.error
    return Path(outcome.url)


@pytest.fixture(scope="module")
def cnn(folder, warm_workers):
    return released(folder, "cnn")


@pytest.fixture(scope="module")
def decoder(folder, warm_workers):
    return released(folder, "decoder")


def greedy(folder, prompt, count):
    weights, tokens = np.load(folder / "weights.npz"), list(prompt)
    for _ in range(count):
        mixed = weights["places"][:, : len(tokens)] @ weights["table"][tokens]
        tokens.append(int((np.sin(3 * mixed) @ weights["table"].T).argmax()))
    return tokens


@needs_browser
def test_snippets_run_with_dynamic_axes(cnn):
    found = copied.snippets(cnn)
    answers = [copied.in_python(found[target, "Python"]) for target in ("my phone", "server")]
    answers.append(copied.in_browser(f"{found['web', 'JavaScript']}\nconsole.log([tf.getBackend()]);", cnn))
    assert answers[-1].pop() == ["wasm"]
    np.testing.assert_allclose(answers, np.full((3, 1, 1, 4), np.tanh(1)), atol=1e-6)
    assert (cnn / "report.html").read_text().count("not run by") == 2
    assert {language for target, language in found if target == "my phone"} == {"Python", "Kotlin", "Swift"}


@needs_browser
def test_the_snippet_of_a_language_model_decodes(decoder, folder):
    found = {key: code.replace("tokens = [1]", "tokens = [4, 9]") for key, code in copied.snippets(decoder).items()}
    answers = [copied.in_python(found[target, "Python"]) for target in ("phone", "fixed", "server")]
    answers += [copied.in_browser(found[key], decoder) for key in (("web", "JavaScript"), ("fixed", "LiteRT.js"))]
    assert answers == [[greedy(folder, [4, 9], 9)]] * 5
    assert (decoder / "report.html").read_text().count("tokens per second") == 4


def test_a_prompt_and_a_step_can_share_their_weights(folder, warm_workers):
    tokens = "tokens: {shape: [1, %s], dtype: int32}"
    prompt = f"{{model: 'models.py:prompt', inputs: {{{tokens % 'length'}}}, examples: tokens.npz}}"
    others = "start: {shape: [], dtype: int32}, cache: {shape: [12, 8]}"
    step = f"{{inputs: {{{tokens % 1}, {others}}}, examples: step.npz}}"
    np.savez(folder / "tokens.npz", tokens=[[3, 17]])
    np.savez(folder / "step.npz", tokens=[[8]], start=2)
    kept = [line for line in DECODER.splitlines() if line.startswith(("source", "constraints", "state", "publish"))]
    own = ["name: two", f"entry_points: {{prompt: {prompt}, step: {step}}}", "targets: {phone: {format: tflite}}"]
    (folder / "two.yaml").write_text("\n".join(own + kept))
    code = copied.snippets(released(folder, "two"))["phone", SHARING].replace("tokens = [1]", "tokens = [4, 9, 2]")
    (answer,) = copied.in_python(code)
    assert len(answer) > 6 and answer == greedy(folder, [4, 9, 2], len(answer) - 3)


def test_a_release_holds_no_example_and_says_what_was_timed(cnn):
    assert not any(f"{SECRET:.5f}" in (cnn / name).read_text() for name in ("manifest.json", "report.html"))
    assert "image [3, 9, 11, 3]" in (cnn / "report.html").read_text()


def test_each_run_keeps_a_report_that_says_what_it_did(cnn, folder):
    stopped = run(folder, "cnn", "targets.web.max_size=10", publish=False)
    unpublished = run(folder, "cnn", publish=False)
    assert "Stopped" in Path(stopped.report).read_text()
    text = Path(unpublished.report).read_text()
    assert "Nothing was published" in text
    assert "Release <code>" not in text
    assert "Load it" not in text

    assert run(folder, "cnn").report == f"{cnn}/report.html"
    stricter = run(folder, "cnn", "targets.web.max_size=1MB")
    assert (stricter.status, stricter.url) == ("unchanged", str(cnn))
    assert "within 1.0 MB" in Path(stricter.report).read_text()


def shown(browser, **fields):
    typed = "".join(f"$({json.dumps(f'[name={name}]')}).value = {json.dumps(text)};" for name, text in fields.items())
    browser.evaluate(f"finished.then(() => {{ {typed} $('button').click(); return finished; }})")
    return browser.evaluate("({status: $('#status').textContent, error: $('#error').textContent})")


@needs_browser
def test_the_preview_compares_with_the_source_and_survives_a_bad_shape(cnn, decoder, folder):
    stopped = run(folder, "cnn", "targets.web.max_size=10")
    with closing(chromium.Chromium()) as browser:
        with previewing.serving(stopped.report, 0) as url:
            browser.visit(url)
            assert shown(browser, shape="1, 2, 2, 3")["status"]
            assert shown(browser, shape="1, 20, 20, 3") == {"status": "", "error": "unknown"}
            browser.evaluate("showInputs()")
            assert 0 < float(shown(browser)["error"]) < 1e-5
            browser.evaluate("sample().outputs.output.values[0] += 1")
            assert float(shown(browser)["error"]) > 0.1
        with previewing.serving(f"{decoder}/fixed", 0) as url:
            browser.visit(url)
            assert float(shown(browser)["error"]) < 1e-5
            assert "LiteRT.js" in browser.evaluate("$('#about').textContent")
