import zipfile

import flax.serialization
import jax
import numpy as np
import pytest

from coldchain.cli.init import init
from coldchain.config.loading import load
from coldchain.core.errors import ConfigError
from coldchain.sources import fetching
from coldchain.sources.jax import JaxFrontend

MODELS = """
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(x)

    class Net(nn.Module):
        width: int

        @nn.compact
        def __call__(self, image, ids, train):
            return nn.Dropout(0.5)(nn.Dense(self.width)(Block()(image)) + nn.Embed(9, self.width)(ids), not train)

    def loss(params, x):
        raise NotImplementedError
"""


@pytest.fixture
def folder(project, monkeypatch):
    net = project.define(MODELS)["Net"](2)
    arrays = {"ids": np.arange(8), "y": np.arange(8) % 2, "image": np.ones((8, 5))}
    variables = net.init(jax.random.key(0), arrays["image"], arrays["ids"], False)
    (project.folder / "my café.msgpack").write_bytes(flax.serialization.to_bytes(variables))
    project.examples(**arrays)
    monkeypatch.chdir(project.folder)
    return project.folder


def test_the_config_works_with_what_lies_in_the_folder(folder):
    init("my café.msgpack", arg=["width=2"], output=folder / "configs/first.yaml")
    config = load(folder / "configs/first.yaml")
    url = config.source.url
    signature = (
        JaxFrontend().trace(config, fetching.fetch(url, fetching.fingerprint(url))).signatures["serving_default"]
    )
    inputs = [(name, spec.shape, spec.dtype) for name, spec in signature.inputs.items()]
    assert inputs == [("image", ("batch", 5), "float32"), ("ids", ("batch",), "int32")]
    assert signature.outputs["output"].shape == ("batch", 2)
    assert {target.format for target in config.targets.values()} == {"tfjs", "tflite", "saved_model"}
    assert config.publish.to == str(folder / "releases")


def test_what_cannot_be_told_is_reported_and_nothing_is_overwritten(folder, capsys):
    (folder / "other.py").write_text("import flax.linen as nn\nclass Other(nn.Module): pass")
    (folder / "examples.npz").unlink()
    init("my café.msgpack")
    said, written = capsys.readouterr().out, (folder / "coldchain.yaml").read_text()
    assert "one of models.py:Net, other.py:Other" in said and "Still to fill in: inputs" in said
    with pytest.raises(ConfigError, match="already exists"):
        init("my café.msgpack", model="models.py:Net")
    assert (folder / "coldchain.yaml").read_text() == written
    init("my café.msgpack", "models.py:Net", ["width=2"], ["a:1,n", "b:[]:int32"], output=folder / "b.yaml")
    config = load(folder / "b.yaml")
    assert [(leaf.shape, leaf.dtype) for leaf in config.inputs.values()] == [([1, "n"], "float32"), ([], "int32")]
    assert "Still to fill in: examples" in capsys.readouterr().out


def test_tensorflow_sources_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ranker/7").mkdir(parents=True)
    (tmp_path / "ranker/7/saved_model.pb").write_bytes(b"graph")
    with zipfile.ZipFile(tmp_path / "net.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    for source, key, name in (("ranker/7", "saved_model", "ranker"), ("net.keras", "keras", "net")):
        init(source, output=tmp_path / f"{key}.yaml")
        config = load(tmp_path / f"{key}.yaml")
        assert (getattr(config.source, key), config.name) == (str(tmp_path / source), name)
