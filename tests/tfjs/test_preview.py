import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing

import fsspec
import numpy as np
import pytest
import support
from operations import candidates

from coldchain.core.errors import ColdchainError
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.releases import previewing
from coldchain.releases.publishing import publish
from coldchain.store import blobs
from coldchain.store.home import scratch
from coldchain.targets.web.chromium import Chromium


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder of a model that multiplies its three inputs by 1, 20 and 300."""
    x, to = ops.placeholder("float32", (None, 3)), tmp_path_factory.mktemp("releases")
    model = Model({DEFAULT_ENTRY: Graph({"x": x}, {"output": ops.mul(x, np.float32([1, 20, 300]))})})
    with scratch() as folder:
        support.write_model(model, "wasm", folder)
        web = candidates.validated("web", "tfjs", blobs.take_folder(folder))
    wasm = web.measurements[0].model_copy(update={"runtime": "wasm"})
    publish(candidates.config_for(to), candidates.candidate_of(web.model_copy(update={"measurements": [wasm]})))
    return to / "model"


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.usefixtures("browser_installed")
def test_the_page_runs_the_model_on_each_backend(published):
    def submit(backend, values):
        return browser.evaluate(
            f"""$("#backend").value = "{backend}"; $("[name=values]").value = "{values}"; $("button").click();
            finished.then(() => document.body.innerText)"""
        )

    with previewing.serving(str(published), 0) as url, closing(Chromium()) as browser:
        browser.visit(url)
        assert "Backend\nwasm\nError" in browser.evaluate("finished.then(() => document.body.innerText)")
        for backend in ("wasm", "webgl", "cpu"):
            text = submit(backend, "[[1, 2, 3]]")
            assert f"Backend\n{backend}\nError" in text
            assert "1, 40, 900" in text
        assert "x has 2 values, and its shape takes 3" in submit("cpu", "[1, 2]")
        requested = browser.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert {name[: len(url)] for name in requested} == {url}


def test_serves_a_remote_release_and_nothing_else(published):
    fsspec.filesystem("memory").put(str(published), "/preview/model", recursive=True)
    with previewing.serving("memory://preview/model", 0) as url:
        assert url.startswith("http://127.0.0.1:")
        assert "modelTopology" in fetch(f"{url}release/web/model.json")
        assert "<html" in fetch(f"{url}release/report.html")
        assert fetch(f"{url}scripts/%2e%2e/packages.py") == 404
        assert fetch(f"{url}release/report.html", Host="elsewhere.example") == 403
        with (
            pytest.raises(ColdchainError, match="another `--port`"),
            previewing.serving(str(published), int(url[17:-1])),
        ):
            pass


@pytest.mark.parametrize("within", ["", "/", "/report.html", "/web", "/web/model.json", "/../latest.json"])
def test_any_address_within_a_release_opens_it(published, within):
    [release] = [path for path in published.iterdir() if (path / "manifest.json").exists()]
    with previewing.serving(f"{release}{within}", 0) as url:
        assert release.name in fetch(f"{url}release/manifest.json")


def test_says_when_there_is_no_release(tmp_path):
    with pytest.raises(ColdchainError, match="No release is at"), previewing.serving(str(tmp_path), 0):
        pass


def test_the_command_serves_the_live_release_of_a_config_until_interrupted(published, tmp_path):
    config = tmp_path / "model.yaml"
    config.write_text(candidates.config_for(published.parent).model_dump_json(exclude_unset=True))
    with subprocess.Popen([sys.executable, "-m", "coldchain", "preview", config], stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().split()[-1].decode()
            assert '"name": "model"' in fetch(f"{url}release/manifest.json")
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
