import json
import os
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, ConfigError, TransientError
from coldchain.sources.checkpoints import read_tree
from coldchain.sources.fetching import fetch, fingerprint, opened
from coldchain.store.filesystems import open_url


def weights(value, name="w"):
    return save({name: np.full(4, value, np.float32)})


def values(url, step=None):
    with opened(fetch(url, fingerprint(url, step), step)) as path:
        return {name: tensor.read()[0] for name, tensor in read_tree(path).items()}


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests.append((self.command, self.path))
        return self.send_error(self.server.status) if self.server.status else super().send_head()

    def send_header(self, keyword, value):
        if keyword not in self.server.hidden_headers:
            super().send_header(keyword, value)

    def copyfile(self, source, destination):
        destination.write(source.read()[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.requests, server.status, server.hidden_headers, server.cut = [], None, (), None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        (tmp_path / "c").write_bytes(weights(1))
        yield server
        server.shutdown()


@pytest.fixture
def bucket(monkeypatch):
    from gcp_storage_emulator.server import create_server

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    yield open_url("gs://bucket")[0]
    server.stop()


def test_a_local_edit_is_noticed_though_size_and_time_are_kept(tmp_path):
    file = tmp_path / "my [weights] *.bin"
    file.write_bytes(weights(1))
    before, status = fingerprint(str(file)), file.stat()
    snapshot = fetch(str(file), before)
    assert (snapshot.path, snapshot.files, fingerprint(f"file://{file}")) == (str(file), {}, before)
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(weights(2))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(str(file)) != before
    with pytest.raises(TransientError, match="changed"), opened(snapshot):
        pass


def test_a_change_during_reading_is_transient(tmp_path):
    (tmp_path / "c").write_bytes(weights(1))
    with (
        pytest.raises(TransientError, match="changed"),
        opened(fetch(str(tmp_path), fingerprint(str(tmp_path)))) as file,
    ):
        file.write_bytes(b"")


def test_http_downloads_with_progress_and_notices_a_change(web, tmp_path):
    said = []
    token = progress.listener.set(said.append)
    before = fingerprint(f"{web.url}/c")
    assert fingerprint(f"{web.url}/c") == before
    assert {command for command, _ in web.requests} == {"HEAD"}
    assert values(f"{web.url}/c") == {"w": 1}
    progress.listener.reset(token)
    assert said[-1].startswith("downloaded")
    (tmp_path / "c").write_bytes(weights(2))
    os.utime(tmp_path / "c", (1e9, 1e9))
    with pytest.raises(TransientError, match="changed"):
        fetch(f"{web.url}/c", before)
    assert values(f"{web.url}/c") == {"w": 2}


def test_without_a_version_the_content_decides(web):
    web.hidden_headers = ("Last-Modified", "Content-Length")
    first, second = fingerprint(f"{web.url}/c"), fingerprint(f"{web.url}/c")
    assert first != second
    assert fetch(f"{web.url}/c", first) == fetch(f"{web.url}/c", second)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (503, TransientError, "503"),
        (429, TransientError, "429"),
        (404, ColdchainError, "does not exist"),
        (403, ColdchainError, "refused"),
    ],
)
def test_http_statuses_keep_their_meaning_and_no_secret(web, status, kind, words):
    url = f"{web.url}/c?signature=hunter2hunter2"
    before, web.status = fingerprint(url), status
    for action in (lambda: fingerprint(url), lambda: fetch(url, before)):
        with pytest.raises(ColdchainError, match=words) as caught:
            action()
        assert type(caught.value) is kind
        assert "hunter2" not in str(caught.value)


def test_a_busy_bucket_is_transient_at_once(web, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", web.url)
    web.status = 503
    with pytest.raises(TransientError, match="503"):
        fingerprint("gs://bucket/c")
    assert len(web.requests) == len(set(web.requests))


def test_a_cut_download_is_transient(web):
    web.cut = 20
    with pytest.raises(TransientError):
        values(f"{web.url}/c")


def test_an_index_url_brings_its_shards(web, tmp_path):
    (tmp_path / "a b.st").write_bytes(weights(3, "a"))
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": "c", "a": "a b.st"}}))
    assert values(f"{web.url}/index.json") == {"a": 3, "w": 1}


def test_only_the_wanted_step_is_downloaded(web, tmp_path):
    for step in (9, 10):
        (tmp_path / f"run/{step}").mkdir(parents=True)
        (tmp_path / f"run/{step}/weights").write_bytes(weights(step))
    assert values(f"{web.url}/run", step=9) == {"w": 9}
    assert ("GET", "/run/10/weights") not in web.requests
    assert values(f"{web.url}/run") == {"w": 10}


def test_a_bucket_with_folder_markers(bucket, tmp_path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2, 3):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    (tmp_path / "3/commit_success.txt").unlink()
    for path in [tmp_path, *tmp_path.rglob("*")]:
        name = f"bucket/run{str(path).removeprefix(str(tmp_path))}"
        with bucket.open(f"{name}/" if path.is_dir() else name, "wb") as file:
            file.write(b"" if path.is_dir() else path.read_bytes())
    bucket.pipe_file("bucket/run/4/", b"")
    assert values("gs://bucket/run") == values("gs://bucket/run/") == {"w": 2}
    bucket.pipe_file("bucket/c", weights(1))
    before = fingerprint("gs://bucket/c")
    assert (fingerprint("gs://bucket/c"), values("gs://bucket/c")) == (before, {"w": 1})
    bucket.pipe_file("bucket/c", weights(2))
    assert (fingerprint("gs://bucket/c") == before, values("gs://bucket/c")) == (False, {"w": 2})
    with pytest.raises(ColdchainError, match="does not exist"):
        fingerprint("gs://bucket/other")


def test_any_fsspec_url_works_and_an_unknown_one_is_a_config_error():
    filesystem, path = open_url("memory://weights/c")
    filesystem.pipe_file(path, weights(5))
    assert values("memory://weights/c") == values("memory://weights") == {"w": 5}
    with pytest.raises(ConfigError, match="nowhere://c cannot be opened"):
        fingerprint("nowhere://c")


@pytest.mark.slow
def test_hugging_face():
    url = "hf://timm/resnet18.a1_in1k/model.safetensors"
    assert fingerprint(url) == fingerprint(url)
    with opened(fetch(url, fingerprint(url))) as path:
        assert read_tree(path)["fc.weight"].shape == (1000, 512)
