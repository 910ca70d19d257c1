"""Run the snippets in a release's report as someone who copies them would."""

import html
import json
import re
from contextlib import closing

from coldchain.store.home import scratch
from coldchain.targets.tfjs import packages as tfjs
from coldchain.targets.tflite import packages as litert
from coldchain.targets.web.chromium import Chromium
from coldchain.targets.web.serving import Site

# Stand-ins for what a bundler makes of the imports. Our pinned TF.js is its script bundles.
PAGE = """<!doctype html>{scripts}<script type="importmap">{imports}</script>
<script>const printed = []; console.log = (x) => printed.push(ArrayBuffer.isView(x) ? Array.from(x) : x);</script>"""
TFJS_NAMES = "setBackend, getBackend, loadGraphModel, zeros, fill, tensor, dispose, Tensor"
IMPORTS = {
    "@tensorflow/tfjs": f"data:text/javascript,export const {{{TFJS_NAMES}}} = globalThis.tf;",
    "@tensorflow/tfjs-backend-wasm": "data:text/javascript,export const {setWasmPaths} = globalThis.tf.wasm;",
    "@litertjs/core": "./node_modules/@litertjs/core/wasm/index.js",
    "@litertjs/wasm-utils": "./litert/wasm-utils/index.js",
}


def snippets(release):
    """By target and language."""
    cards = re.split(r'<h2><span class="name">', (release / "report.html").read_text())[1:]
    return {
        (card.partition("<")[0], title.strip()): html.unescape(code)
        for card in cards
        for title, code in re.findall(r"Load it in ([^<]+).*?<pre[^>]*><code>(.*?)</code>", card, re.DOTALL)
    }


def in_python(code, **names):
    """What it prints."""
    printed = []
    exec(code, {"print": printed.append, **names})
    return printed


def in_browser(code, release, **files):
    """The arrays that it logs, from a page that is served beside the release's targets."""
    parts = ("core", "converter", "backend-cpu", "backend-wasm")
    with scratch() as folder:
        modules = {"@tensorflow/tfjs-backend-wasm/dist": tfjs.setup() / "tfjs-backend-wasm"}
        if "litertjs" in code:
            modules["@litertjs/core/wasm"] = litert.setup() / "core"
        for name, source in modules.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source)
        scripts = "".join(f'<script src="tfjs/tfjs-{part}/index.js"></script>' for part in parts)
        (folder / "page.html").write_text(PAGE.format(scripts=scripts, imports=json.dumps({"imports": IMPORTS})))
        for name, content in (files | {"snippet.js": code.encode()}).items():
            (folder / name).write_bytes(content)
        folders = {path.name: path for path in release.iterdir()} | {"node_modules": folder, "tfjs": tfjs.setup()}
        folders |= {"litert": litert.setup()} if "litertjs" in code else {}
        with Site(folder / "page.html", folders) as site, closing(Chromium()) as browser:
            browser.visit(site.url)
            return browser.evaluate("import('./node_modules/snippet.js').then(() => printed.filter(Array.isArray))")
