"""Google Cloud Storage: objects are checked by their CRC32C, and every write names the generation it replaces."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import digest_of
from coldchain.releases.destinations import uploads
from coldchain.releases.destinations.base import Conflict, Destination, Document, Info, stored_chunks
from coldchain.releases.manifest import File
from coldchain.store import blobs

CONTENT_TYPES = {".json": "application/json", ".html": "text/html"}
# Without "public", so that a shared cache never keeps what a private bucket served.
IMMUTABLE = "max-age=31536000, immutable"
UNCACHED = "no-cache, no-store, max-age=0"


class Bucket(Destination):
    def listing(self, folder: str) -> dict[str, Info]:
        try:
            return super().listing(folder)
        except FileNotFoundError:
            bucket = self.root.partition("/")[0]
            raise ColdchainError(f"There is no bucket {bucket!r}. Create it, or correct `publish.to`.") from None

    def read(self, path: str) -> Document:
        self.filesystem.invalidate_cache()
        try:
            # The generation is read first: if the content is newer, a write is refused rather than lost.
            generation = int(self.filesystem.info(f"{self.root}/{path}")["generation"])
        except FileNotFoundError:
            return Document(path, None)
        return super().read(path)._replace(version=generation)

    def replace(self, document: Document, data: bytes) -> None:
        with self._uploading(document.path, document.version) as upload:
            if uploads.send_bytes(self.filesystem, upload, data)["crc32c"] != _checksum([data]):
                raise TransientError(f"{document.path} reached {self.url} damaged.")

    def put(self, path: str, file: File, seen: Info | None) -> None:
        # The listing that follows the upload is compared with this checksum.
        self.receipts.add(self.receipt({"crc32c": _checksum(stored_chunks(file))}, file))
        # After a conflict, another publisher of this release has sent the same bytes.
        with suppress(Conflict), self._uploading(path, int(seen["generation"]) if seen else 0) as upload:
            uploads.send_file(self.filesystem, upload, blobs.path(file.sha256))

    def receipt(self, info: Info, file: File) -> str:
        return digest_of(info["crc32c"], file)

    def _matches(self, path: str, info: Info, file: File) -> bool:
        with suppress(ColdchainError):
            return bool(info["crc32c"] == _checksum(stored_chunks(file)))
        return super()._matches(path, info, file)  # the store does not have it, so download it

    @contextmanager
    def _uploading(self, path: str, generation: int) -> Iterator[uploads.Upload]:
        bucket, name = f"{self.root}/{path}".split("/", 1)
        content_type = CONTENT_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream")
        within_release = "/" in path
        try:
            yield uploads.Upload(bucket, name, content_type, IMMUTABLE if within_release else UNCACHED, generation)
        except FileExistsError:
            raise Conflict(path) from None
        except FileNotFoundError:
            raise TransientError(f"The upload of {self.url}/{path} was dropped by the server.") from None


def _checksum(chunks: Iterable[bytes]) -> str:
    import google_crc32c

    checksum = google_crc32c.Checksum()
    for chunk in chunks:
        checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()
