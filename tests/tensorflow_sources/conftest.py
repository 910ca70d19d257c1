from dataclasses import dataclass

import numpy as np
import pytest
import support

from coldchain.config.loading import from_mapping
from coldchain.core.differences import relative_error
from coldchain.sources import fetching
from coldchain.sources.frontends import frontend_for
from coldchain.store.arrays import read_arrays
from coldchain.tensorflow.startup import import_tensorflow


@pytest.fixture(scope="session")
def tf():
    import_tensorflow()
    import tensorflow

    return tensorflow


@pytest.fixture
def keras(tf):
    import keras

    keras.utils.set_random_seed(0)
    return keras


@dataclass
class Source:
    """A source taken through its frontend, as the stages do."""

    config: object

    def __post_init__(self):
        url = self.config.source.url
        self.snapshot = fetching.fetch(url, fetching.fingerprint(url))
        self.frontend = frontend_for(self.config.source)
        self.traced = self.frontend.trace(self.config, self.snapshot)
        self.model = self.frontend.convert(self.config, self.snapshot, self.traced)

    def reference(self):
        return self.frontend.reference(self.config, self.snapshot, self.traced)

    def check(self, *runtimes, budget=1e-5):
        """Every example gives the source's own answers in each runtime."""
        calls = list(zip(self.traced.examples, self.reference().outputs, strict=True))
        for runtime in runtimes or ["tensorflow"]:
            for entry in self.model.entries:
                own = [
                    (read_arrays(example.inputs), read_arrays(want))
                    for example, want in calls
                    if example.entry == entry
                ]
                answers = support.run_model(self.model, [inputs for inputs, _ in own], runtime, entry=entry)
                for got, (_, want) in zip(answers, own, strict=True):
                    assert got.keys() == want.keys()
                    assert max(relative_error(got[name], want[name]) for name in want) < budget, runtime
        return self

    def run(self, **inputs):
        return support.run_model(self.model, inputs, "tensorflow")


@pytest.fixture
def source(tmp_path, tf):
    def load(arrays=None, **config):
        if arrays:
            np.savez(tmp_path / "examples.npz", **arrays)
            config["examples"] = "examples.npz"
        return Source(
            from_mapping({"name": "model", "targets": {"served": {"format": "saved_model"}}} | config, tmp_path)
        )

    return load
