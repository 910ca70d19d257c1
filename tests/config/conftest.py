import pytest

from coldchain.config import loading
from coldchain.core.errors import ConfigError

DIGITS = """\
name: digits
source:
  checkpoint: runs/7
  model: models.py:small_cnn
inputs:
  x: {shape: [batch, 28, 28, 1], dtype: float32}
examples: digits.npz
targets:
  web: {format: tfjs, quantize: uint8}
  phone: {format: tflite, quantize: int8, max_error: 0.05}
publish:
  to: gs://bucket/models
schedule: {cron: "0 3 * * *", timezone: UTC}
stages:
  fetch: {retries: 5, retry_delay: 2, timeout: 600}
"""


@pytest.fixture
def digits():
    return DIGITS


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as `digits.yaml` in the working folder, with overrides."""
    monkeypatch.chdir(tmp_path)

    def load(text=DIGITS, *overrides):
        (tmp_path / "digits.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return loading.load("digits.yaml", overrides)

    return load


@pytest.fixture
def problems(load):
    def problems(text=DIGITS, *overrides):
        with pytest.raises(ConfigError) as refusal:
            load(text, *overrides)
        return str(refusal.value).splitlines()

    return problems
