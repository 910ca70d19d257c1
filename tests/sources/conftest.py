import textwrap

import numpy as np
import pytest

from coldchain.config.loading import from_mapping
from coldchain.sources import fetching
from coldchain.sources.frontends import frontend_for
from coldchain.store.arrays import read_arrays


class Project:
    """A user's folder: code, a checkpoint and examples."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def write(self, code, name="models.py"):
        """Returns the file's own names, as the user's training script would see them."""
        source = "import jax, jax.numpy as jnp, numpy as np\n" + textwrap.dedent(code)
        (self.folder / name).write_text(source)
        return source

    def define(self, code):
        scope = {"__name__": __name__}
        exec(self.write(code), scope)
        return scope

    def examples(self, name="examples.npz", **arrays):
        np.savez(self.folder / name, **arrays)
        return name

    def config(self, source=None, **options):
        source = {"model": "models.py:f"} | (source or {})
        mapping = {"name": "model", "source": source, "targets": {"t": {"format": "tflite"}}, **options}
        return from_mapping(mapping, self.folder)

    def trace(self, source=None, **options):
        self.last = self.config(source, **options)
        url, step = self.last.source.url, self.last.source.step
        self.snapshot = fetching.fetch(url, fetching.fingerprint(url, step), step)
        self.traced = frontend_for(self.last.source).trace(self.last, self.snapshot)
        return self.traced

    def answers(self):
        """(inputs, outputs) for each example of the last trace."""
        self.reference = frontend_for(self.last.source).reference(self.last, self.snapshot, self.traced)
        pairs = zip(self.traced.examples, self.reference.outputs, strict=True)
        return [(read_arrays(example.inputs), read_arrays(outputs)) for example, outputs in pairs]

    def convert(self):
        return frontend_for(self.last.source).convert(self.last, self.snapshot, self.traced)

    def assert_computes(self, function):
        for inputs, outputs in self.answers():
            np.testing.assert_allclose(outputs["output"], function(*inputs.values()), rtol=1e-5, atol=1e-6)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def other_project(tmp_path):
    return Project(tmp_path / "other")
