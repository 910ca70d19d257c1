import importlib
import os
import tempfile
from pathlib import Path

import pytest

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", DO_NOT_TRACK="1")
os.environ.update(COLDCHAIN_VERIFY_GRAPHS="1")
os.environ.update(PREFECT_SERVER_ANALYTICS_ENABLED="false", PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false")
# No client may look for credentials, least of all at a cloud's metadata address.
os.environ.update(FSSPEC_GS='{"token": "anon"}', GCSFS_NO_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")
for name in ("PREFECT_API_URL", "COLDCHAIN_STORE", "STORAGE_EMULATOR_HOST", "BIGQUERY_EMULATOR_HOST"):
    os.environ.pop(name, None)

# Prefect closes every log handler as it loads, and absl's would take pytest's captured stderr with it.
importlib.import_module("prefect.main")


@pytest.fixture(scope="session", autouse=True)
def home():
    """One COLDCHAIN_HOME for all tests of a process. A test that needs a cold cache makes its own."""
    with tempfile.TemporaryDirectory(prefix="coldchain-tests-") as folder:
        os.environ.update(COLDCHAIN_HOME=f"{folder}/home", PREFECT_HOME=f"{folder}/prefect")
        yield Path(folder, "home")
