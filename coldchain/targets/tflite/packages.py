"""The pinned LiteRT.js packages."""

from pathlib import Path

from coldchain.store.home import home
from coldchain.targets.web import npm

VERSION = "2.5.3"
TITLE = f"LiteRT.js {VERSION}"
PACKAGES = [
    npm.Package("@litertjs/core", VERSION, "dist/index.js", "wasm/*"),
    npm.Package("@litertjs/wasm-utils", VERSION, "dist/index.js"),
]


def setup() -> Path:
    """The folder that holds `core/index.js` with the wasm files beside it, and `wasm-utils/index.js`."""
    npm.install(TITLE, PACKAGES, _modules())
    return _modules() / "@litertjs"


def missing() -> bool:
    return bool(npm.missing(PACKAGES, _modules()))


def _modules() -> Path:
    return home("litertjs", VERSION, "node_modules")
