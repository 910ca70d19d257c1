import json
import uuid

import pytest
from gcp_storage_emulator.server import create_server
from operations.candidates import config_for
from operations.gcs_gateway import Gateway
from operations.loopback import free_port

from coldchain.store.filesystems import open_url


@pytest.fixture(scope="session")
def gateway():
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"), Gateway(port) as gateway:
        yield gateway


@pytest.fixture
def gcs(gateway, monkeypatch):
    """The emulator, which this process and its children reach anonymously."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gateway.url)
    gateway.requests.clear()
    gateway.refusals = 0
    yield gateway
    gateway.fault = lambda request: None


class Place:
    """A destination, as a reader or a careless neighbour sees it."""

    def __init__(self, to):
        self.to = to
        self.config = config_for(to)
        self.filesystem, path = open_url(to)
        self.root = f"{path}/model"

    def read(self, path):
        self.filesystem.invalidate_cache()
        return self.filesystem.cat_file(f"{self.root}/{path}")

    def write(self, path, data):
        self.filesystem.pipe_file(f"{self.root}/{path}", data)

    def delete(self, *paths):
        for path in paths:
            self.filesystem.rm_file(f"{self.root}/{path}")

    def listing(self):
        self.filesystem.invalidate_cache()
        found = self.filesystem.find(self.root, detail=True)
        stamps = ("size", "mtime", "created", "generation")
        return {path.removeprefix(f"{self.root}/"): [info.get(key) for key in stamps] for path, info in found.items()}

    @property
    def live(self):
        pointer = json.loads(self.read("latest.json"))
        assert list(pointer) == ["release"]
        return pointer["release"]


@pytest.fixture
def local(tmp_path):
    return Place(str(tmp_path / "my models"))


@pytest.fixture
def bucket(gcs):
    return Place(f"gs://bucket/{uuid.uuid4().hex}")


@pytest.fixture
def memory():
    return Place(f"memory://{uuid.uuid4().hex}")


@pytest.fixture(params=["local", "bucket", "memory"])
def place(request):
    return request.getfixturevalue(request.param)
