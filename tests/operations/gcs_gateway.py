"""Stands before the GCS emulator, to add what it lacks of the documented service and to let tests cause faults."""

import http.client
import json
import re
import threading
from urllib.parse import quote, urlsplit

from operations.loopback import Request, Service, google_error


class Gateway(Service):
    def __init__(self, emulator_port):
        super().__init__()
        self.emulator_port = emulator_port
        self.lock = threading.Lock()
        self.resumable = {}
        self.refusals = 0
        self.bucket_kind = None  # or "customer-managed keys", "requester pays", "zonal"

    @property
    def uploads(self):
        """The name of each object that a client began to send."""
        return [each.uploads for each in self.requests if each.uploads and "upload_id" not in each.query]

    def understand(self, request):
        request.uploads = None
        if request.method in ("POST", "PUT") and request.path.startswith("/upload/"):
            named = re.search(rb'"name": ("[^"]*")', request.body[:2000])
            request.uploads = self.resumable.get(request.query.get("upload_id")) or json.loads(named[1])
        return request

    def answer(self, request):
        if self.bucket_kind == "requester pays" and not {"userProject", "upload_id"} & request.query.keys():
            return google_error(400, "required", "Bucket is a requester pays bucket but no user project provided.")
        if self.bucket_kind == "zonal" and request.uploads:
            return google_error(400, "invalid", "This bucket requires appendable objects.")
        with self.lock:
            if request.uploads and "ifGenerationMatch" in request.query:
                current = self.describe(request.path.split("/")[5], request.uploads)
                if request.query["ifGenerationMatch"] != current.get("generation", "0"):
                    self.refusals += 1
                    return google_error(412, "conditionNotMet")
            status, headers, body = self._forward(request)
            if "Location" in headers:
                location = urlsplit(headers["Location"])
                headers["Location"] = f"{self.url}{location.path}?{location.query}"
                self.resumable[Request("POST", headers["Location"], {}, b"").query["upload_id"]] = request.uploads
            if self.bucket_kind == "customer-managed keys" and request.method == "GET" and request.path.endswith("/o"):
                listing = json.loads(body)
                for item in listing.get("items", []):
                    del item["crc32c"], item["md5Hash"]
                body = json.dumps(listing).encode()
            return status, headers, body

    def describe(self, bucket, name):
        status, _, body = self._send("GET", f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}")
        return json.loads(body) if status == 200 else {}

    def read(self, bucket, name):
        status, _, body = self._send("GET", f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media")
        return body if status == 200 else None

    def names(self, bucket, prefix):
        _, _, body = self._send("GET", f"/storage/v1/b/{bucket}/o?prefix={quote(prefix, safe='')}")
        return [item["name"] for item in json.loads(body).get("items", [])]

    def write(self, bucket, name, data):
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name, safe='')}"
        assert self._send("POST", target, data, "application/octet-stream")[0] == 200

    def delete(self, bucket, name):
        assert self._send("DELETE", f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}")[0] < 300

    def _send(self, method, target, body=b"", content_type="application/json"):
        return self._forward(Request(method, target, {"Content-Type": content_type}, body))

    def _forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.emulator_port, timeout=60)
        try:
            connection.request(request.method, request.target, request.body or None, request.headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name not in ("Server", "Date")}
            return response.status, headers, response.read()
        finally:
            connection.close()
