import itertools
import math
import random
import re
from html.parser import HTMLParser

import pytest

from coldchain.releases import report
from coldchain.releases.manifest import build
from coldchain.releases.report import plot

URL = "gs://bucket/models/birds/abc"


class Page(HTMLParser):
    def __init__(self, manifest, previous=None, url=URL):
        super().__init__()
        self.tags, self.words = [], []
        self.html = report.render(manifest, previous, url)
        self.feed(re.sub(r"<style>.*?</style>", "", self.html, flags=re.DOTALL))
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data.split()


@pytest.fixture
def manifest(config, candidate):
    return build(config, candidate)


def test_it_shows_each_target(manifest):
    text = Page(manifest).text
    assert "birds ✓ Passed every gate" in text
    assert "uint8 (auto), mixed 10.0 MB 4.0\N{MULTIPLICATION SIGN} smaller 0.021 budget 0.05 42 ms wasm 90.0 MB" in text
    assert "3.2e-07 budget 0.0001" in text
    assert "Oldest runtime tflite 2.3" in text
    assert "stem/kernel kept 0.006 block12/conv/kernel ≈ 0.012" in text
    assert "≈ marks an estimate" in text
    assert f'tf.saved_model.load("{URL}/warehouse")' in text
    assert '"https://storage.googleapis.com/bucket/models/birds/abc/web/model.json"' in text
    assert "random" not in text


def test_it_needs_no_network_and_no_script(manifest):
    page = Page(manifest, url="https://me:hunter22@example.com/birds?sig=abc")
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("href", "src")]
    assert {link[:5] for link in links} == {"data:", "#targ"}
    assert not re.search(r"<script|@import|url\(|hunter22|sig=", page.html)


def test_users_text_stays_text(manifest, changed):
    markup = '"><img src=x>`<b>`'
    places = ["name", "source.url", "targets.web.gates.0.detail", "targets.web.worst_layers.0.name"]
    marked = changed(manifest, dict.fromkeys(places, markup))
    marked = changed(marked, {"targets": {markup: marked.targets["web"]}})
    page = Page(marked, marked, markup)
    assert "img" not in [tag for tag, _ in page.tags]
    assert markup in page.text


def test_changes_from_the_previous_release(manifest, changed):
    before = {"web": manifest.targets["web"].model_copy(update={"size": 20_000_000, "error": 0.02, "files": {}})}
    before |= {"phone": manifest.targets["phone"], "watch": manifest.targets["phone"]}
    text = Page(manifest, changed(manifest, {"release": "0123", "targets": before})).text
    for words in ("from 0123", "10.0 MB \N{MINUS SIGN}50%", "0.021 +5.0%", "phone same bytes", "warehouse new"):
        assert words in text
    assert "not in this one: watch." in text


@pytest.mark.parametrize(("before", "change"), [(2.1, "\N{DIVISION SIGN}100"), (1e-3, "\N{MULTIPLICATION SIGN}21")])
def test_large_changes_are_factors(manifest, changed, before, change):
    assert f"0.021 {change} budget" in Page(manifest, changed(manifest, {"targets.web.error": before})).text


def test_a_stopped_release_leads_with_why(manifest, changed):
    failure = {"gate": "runs", "passed": False, "detail": "It cannot allocate `conv`."}
    never_ran = {"targets.phone.measurements": [], "targets.phone.error": None, "targets.phone.gates": [failure]}
    stopped = changed(manifest, never_ran | {"targets.web.error": math.inf})
    text = Page(stopped, manifest).text
    assert "birds ✕ Stopped" in text
    assert text.index("phone failed the runs gate. It cannot allocate conv") < text.index("did not run")
    assert "infinite" in text
    assert "Size against error" not in Page(changed(stopped, {"targets": {"a": stopped.targets["phone"]}})).text


def test_it_lists_assets_and_which_changed(manifest, changed):
    old, new = ({"sha256": digit * 64, "size": 2000} for digit in "12")
    before = changed(manifest, {"assets": {"labels.txt": old, "words.json": old}})
    text = Page(changed(manifest, {"assets": {"labels.txt": old, "words.json": new}}), before).text
    assert "assets/labels.txt 2.0 KB assets/words.json changed 2.0 KB" in text


def test_it_says_when_examples_were_random(manifest, changed):
    assert "The examples were random" in Page(changed(manifest, {"examples.by_origin": {"random": 3}})).text


def test_any_figures_stay_on_the_plot_in_order_with_labels_apart(manifest, changed):
    generator = random.Random(0)
    for _ in range(100):
        targets = {
            f"t{index}": manifest.targets["web"].model_copy(
                update={
                    "size": generator.choice([0, 10 ** generator.randint(1, 10)]),
                    "error": generator.choice([0, math.inf, 10 ** generator.uniform(-12, 5)]),
                }
            )
            for index in range(generator.randint(1, 20))
        }
        varied = changed(manifest, {"targets": targets, "source.weight_bytes": generator.choice([0, 10**6])})
        layout = plot.size_against_error(varied, None)
        for series in layout.series:
            assert 0 <= series.point.x <= 100
            assert 0 <= series.point.y <= layout.height
            assert 0 <= series.label_y <= layout.height
        for a, b in itertools.permutations(layout.series, 2):
            assert abs(a.label_y - b.label_y) > plot.LINE_HEIGHT - 0.01
            assert a.point.x <= b.point.x or targets[a.name].size > targets[b.name].size
            assert a.point.y >= b.point.y or targets[a.name].error > targets[b.name].error
