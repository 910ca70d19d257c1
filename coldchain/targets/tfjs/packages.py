"""The pinned TF.js packages."""

from collections.abc import Sequence
from pathlib import Path

from coldchain.store.home import home
from coldchain.targets.web import npm

VERSION = "4.22.0"
TITLE = f"TF.js {VERSION}"
FOR_NODE = ("core", "converter", "backend-cpu", "backend-wasm")
FOR_BROWSER = (*FOR_NODE, "backend-webgl", "backend-webgpu")
SCRIPTS = Path(__file__).parent / "js"


def setup(parts: Sequence[str] = FOR_NODE) -> Path:
    """The folder that holds `tfjs-<part>/index.js` for each part."""
    npm.install(TITLE, _packages(parts), _modules())
    return _modules() / "@tensorflow"


def missing() -> bool:
    return bool(npm.missing(_packages(FOR_NODE), _modules()))


def served() -> dict[str, Path]:
    """The folders that our pages load TF.js and our scripts from."""
    return {"tfjs": setup(FOR_BROWSER), "scripts": SCRIPTS}


def _packages(parts: Sequence[str]) -> list[npm.Package]:
    own = [npm.Package(f"@tensorflow/tfjs-{x}", VERSION, f"dist/tf-{x}.es2017.min.js", "dist/*.wasm") for x in parts]
    return [*own, npm.Package("seedrandom", "3.0.5", "seedrandom.js")]  # the cpu backend's bundle requires it


def _modules() -> Path:
    return home("tfjs", VERSION, "node_modules")
