"""A small HTTP server on loopback, for the fakes in this folder."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

HANG_UP = object()  # in place of an answer


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


def as_json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def google_error(status, reason, message="as the test asked"):
    return as_json(
        {"error": {"code": status, "message": message, "errors": [{"reason": reason, "message": message}]}}, status
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Service:
    """Subclasses `answer` a request with (status, headers, body). A test's `fault` may answer first."""

    def __init__(self):
        self.fault = lambda request: None
        self.requests = []

    def __enter__(self):
        service = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                if self.headers.get("Expect") == "100-continue":
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = service.understand(Request(self.command, self.path, dict(self.headers), body))
                service.requests.append(request)
                answer = service.fault(request) or service.answer(request)
                if answer is HANG_UP:
                    return
                status, headers, content = answer
                length = {"Content-Length": len(content)}
                self.send_response(status)
                for name, value in (length | headers if self.command == "HEAD" else headers | length).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

            def finish_request(self, *arguments):
                with suppress(ConnectionError):  # clients cancel requests, and are killed
                    super().finish_request(*arguments)

        self.server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.server_close()

    def understand(self, request):
        return request
