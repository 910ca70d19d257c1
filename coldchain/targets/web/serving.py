"""Folders served to a browser on this machine."""

import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".cjs": "text/javascript",
    ".json": "application/json",
    ".wasm": "application/wasm",
}


class Site(ThreadingHTTPServer):
    """Serves `page` at `/` and each of `folders` under its name, until it is closed."""

    request_queue_size = 64

    def __init__(self, page: Path, folders: Mapping[str, Path], port: int = 0) -> None:
        self.page = page
        self.folders = dict(folders)
        self._thread = threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True)
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self._thread.start()

    def file(self, path: str) -> Path | None:
        parts = PurePosixPath(unquote(urlsplit(path).path)).parts[1:]
        if not parts:
            return self.page
        if parts[0] not in self.folders or ".." in parts:
            return None
        file = self.folders[parts[0]].joinpath(*parts[1:])
        return file if file.is_file() else None

    def server_close(self) -> None:
        if self._thread.is_alive():
            self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        # Another site can point its own name at this address, and would then read the model.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        if not (file := self.server.file(self.path)):
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", CONTENT_TYPES.get(file.suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(file.stat().st_size))
        # Not "no-store": Chromium would then leave each shard unread, and TF.js would wait for the seventh for ever.
        self.send_header("Cache-Control", "no-cache")
        self.end_headers()
        with file.open("rb") as content, suppress(ConnectionError):
            shutil.copyfileobj(content, self.wfile)
        return None

    def log_message(self, format: str, *args: object) -> None:
        pass
