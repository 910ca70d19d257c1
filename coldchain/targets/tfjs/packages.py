"""The pinned TF.js packages, fetched with npm on first use and kept under COLDCHAIN_HOME."""

import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.store.home import home, scratch

VERSION = "4.22.0"
FOR_NODE = ("core", "converter", "backend-cpu", "backend-wasm")
FOR_BROWSER = (*FOR_NODE, "backend-webgl")
SCRIPTS = Path(__file__).parent / "js"

_DEPENDENCIES = {"seedrandom": "3.0.5"}  # the cpu backend's bundle requires it
_INSTALL_NODE = (
    "Install Node.js 18 or later with npm (`apt install nodejs npm`, `brew install node` or "
    "`conda install -c conda-forge nodejs`), and put it on the PATH."
)


def program(name: str) -> str:
    """The path of `node` or `npm`."""
    if found := shutil.which(name):
        return found
    raise ColdchainError(f"TF.js targets are validated in Node.js, and `{name}` is not on the PATH. {_INSTALL_NODE}")


def setup(parts: Sequence[str] = FOR_NODE) -> Path:
    """The folder that holds `tfjs-<part>/index.js` for each part. Any number of processes may call this at once."""
    with FileLock(_modules().with_name("install.lock")):
        if versions := missing(parts):
            progress.say(f"installing TF.js {VERSION}")
            _install(versions, _modules())
    return _modules() / "@tensorflow"


def missing(parts: Sequence[str] = FOR_NODE) -> dict[str, str]:
    wanted = {f"@tensorflow/tfjs-{part}": VERSION for part in parts} | _DEPENDENCIES
    return {name: version for name, version in wanted.items() if not (_modules() / name / "index.js").exists()}


def _modules() -> Path:
    return home("tfjs", VERSION, "node_modules")


def _install(versions: dict[str, str], modules: Path) -> None:
    """Keeps each package's ready-made bundle only: 2 MB, where `npm install` would unpack over 100 MB."""
    command = [program("npm"), "pack", "--prefer-offline", "--ignore-scripts", "--no-update-notifier"]
    with scratch() as folder:
        specs = [f"{name}@{version}" for name, version in versions.items()]
        result = subprocess.run([*command, "--loglevel=error", *specs], cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise TransientError(
                f"npm could not fetch TF.js {VERSION}. Check the network and `npm config get registry`.\n"
                + result.stderr.strip()[-800:]
            )
        for name, version in versions.items():
            stem = name.removeprefix("@").replace("/", "-")
            bundle = Path(name).name.replace("tfjs", "dist/tf") + (".es2017.min.js" if "/" in name else ".js")
            _unpack(folder / f"{stem}-{version}.tgz", f"package/{bundle}", folder / stem)
            shutil.rmtree(modules / name, ignore_errors=True)
            (modules / name).parent.mkdir(exist_ok=True)
            (folder / stem).rename(modules / name)


def _unpack(archive: Path, bundle: str, folder: Path) -> None:
    folder.mkdir()
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            wanted = member.name == bundle or (
                member.name.startswith("package/dist/") and member.name.endswith(".wasm")
            )
            if wanted and (content := members.extractfile(member)):
                (folder / ("index.js" if member.name == bundle else Path(member.name).name)).write_bytes(content.read())
