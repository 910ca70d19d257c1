import json
import uuid

import fsspec
import pytest
from gcp_storage_emulator.server import create_server
from operations.candidates import config_for
from operations.gcs_gateway import Gateway
from operations.loopback import free_port

from coldchain.config.schema import RetryPolicy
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
    gateway.fault, gateway.bucket_kind = lambda request: None, None


class Place:
    """A destination, as a reader or a careless neighbour sees it."""

    def __init__(self, to):
        self.to = to
        self.config = config_for(to)
        self.patient = self.config.model_copy(update={"stages": {"publish": RetryPolicy(retry_delay=0)}})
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


@pytest.fixture(scope="session")
def s3_service():
    from operations.s3_service import S3

    with S3() as service:
        yield service


@pytest.fixture
def s3(s3_service, monkeypatch):
    settings = {"endpoint_url": s3_service.url, "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"config_kwargs": {"retries": {"max_attempts": 0}}})
    s3_service.requests.clear()
    place = Place(f"s3://{uuid.uuid4().hex}/models")
    place.filesystem.mkdir(place.root)
    yield place
    s3_service.fault = lambda request: None


@pytest.fixture
def memory():
    return Place(f"memory://{uuid.uuid4().hex}")


@pytest.fixture(params=["local", "bucket", "memory"])
def place(request):
    return request.getfixturevalue(request.param)
