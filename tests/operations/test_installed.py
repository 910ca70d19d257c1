"""The installed package, used from a clone's folder. `make check-install` does this with real installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_clone_does_not_shadow_the_installed_package(tmp_path):
    installed = tmp_path / "coldchain"
    shutil.copytree(ROOT / "flows", installed / "flows")
    shutil.copy(ROOT / "coldchain" / "__init__.py", installed)
    asking = [sys.executable, "-S", "-c", "import coldchain.flows; print(coldchain.flows.__file__)"]
    found = subprocess.check_output(asking, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    assert Path(found.strip()) == installed / "flows" / "__init__.py"
