import random
from urllib.parse import quote

import pytest

from coldchain.core.redaction import redact


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://me:pw@host/a", "https://host/a"),
        ("https://ghp_token@host:8080/a", "https://host:8080/a"),
        ("s3://AKIA:ab/c+d@bucket/a", "s3://bucket/a"),
        ("ftp://me@corp.com:p@ss@host/a@b", "ftp://host/a@b"),
        ("zip://w.npz::https://me:pw@host/a.zip?sig=1", "zip://w.npz::https://host/a.zip"),
        ("Cannot read https://host/a?X-Goog-Signature=1&b=2. Retry.", "Cannot read https://host/a. Retry."),
        ("403, url='https://host/a?t0ken' (http://u:p@[::1]:80/b)", "403, url='https://host/a' (http://[::1]:80/b)"),
        ("Max retries exceeded with url: /a?sig=x (Caused by", "Max retries exceeded with url: /a (Caused by"),
    ],
)
def test_urls_lose_their_credentials(text, redacted):
    assert redact(text) == redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "hf://timm/resnet18@main/model.safetensors",
        "hf://gpt2@main/model.safetensors",
        "abfs://container@account.dfs.core.windows.net/a",
        "http://127.0.0.1:4200/npm/@tensorflow/tfjs@4.22",
        "Did you mean gs://bucket/a? Write to me@example.com.",
        "float32[?,28] and x @ w",
    ],
)
def test_harmless_text_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize("name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "api_key", "SAS", "SECRET_URL"])
def test_secret_variables_are_hidden_however_they_are_quoted(monkeypatch, name):
    monkeypatch.setenv(name, "s3cr/t+ value")
    assert redact(f"a s3cr/t+ value, https://host/{quote('s3cr/t+ value', safe='')}/w") == "a ***, https://host/***/w"


def test_harmless_variables_stay(monkeypatch, tmp_path):
    values = {
        "BUCKET": "my-bucket",
        "TOKENIZER": "bert-base",
        "MAX_TOKENS": "100000",
        "KEYPOINTS": "pose-model",
        "TOKEN_FILE": "token.txt",
        "USE_AUTH": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path),
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    assert redact(str(values)) == str(values)


def test_no_password_survives():
    generator = random.Random(0)
    for _ in range(2000):
        password = "".join(generator.choices("ZQ19+=:?#%!&" + generator.choice("/@"), k=generator.randint(1, 12)))
        assert redact(f"GET https://me:Z{password}Q@host/w.npz failed") == "GET https://host/w.npz failed"
