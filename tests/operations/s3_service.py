"""Moto's S3 on loopback, taking one request at a time, so that its conditional writes are atomic as S3's are."""

import threading

from moto.server import create_backend_app
from operations.loopback import Service


class S3(Service):
    def __init__(self):
        super().__init__()
        self.app = create_backend_app("s3")
        self.lock = threading.Lock()

    def answer(self, request):
        headers = request.headers | {"Host": "localhost"}
        with self.lock:
            response = self.app.test_client().open(
                request.target, method=request.method, headers=headers, data=request.body
            )
        return response.status_code, dict(response.headers), response.data
