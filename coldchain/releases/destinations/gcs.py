"""Google Cloud Storage: objects are checked by their CRC32C, and every write names the generation it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import digest_of
from coldchain.releases.destinations import uploads
from coldchain.releases.destinations.base import Conflict, Destination, Document, Info
from coldchain.releases.manifest import File
from coldchain.store import blobs
from coldchain.store.cloud_storage import ChecksumError, checked, checksum

CONTENT_TYPES = {".json": "application/json", ".html": "text/html", ".txt": "text/plain"}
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
        while True:
            try:
                info = self._info(path)
                data = self.filesystem.cat_file(f"{self.root}/{path}")
            except FileNotFoundError:
                return Document(path, None)
            try:
                return Document(path, b"".join(checked([data], info)), str(info["generation"]))
            except TransientError:
                if self._info(path)["generation"] == info["generation"]:  # or it was replaced between the two requests
                    raise

    def chunks(self, path: str) -> Iterator[bytes]:
        yield from checked(super().chunks(path), self._info(path))

    def replace(self, document: Document, data: bytes) -> None:
        with self._uploading(document.path, document.version, checksum([data])) as upload:
            uploads.send_bytes(self.filesystem, upload, data)

    def put(self, path: str, file: File, seen: Info | None) -> None:
        crc32c = checksum(blobs.checked_chunks(file.sha256))
        self.receipts.add(digest_of(crc32c, file))  # the listing that follows the upload is compared with it
        # After a conflict, another publisher of this release has sent the same bytes.
        with suppress(Conflict), self._uploading(path, str(seen["generation"]) if seen else None, crc32c) as upload:
            uploads.send_file(self.filesystem, upload, blobs.path(file.sha256))

    def holds(self, path: str, info: Info, file: File) -> bool:
        """Under customer-managed keys a listing has no checksums, though each object's own metadata has."""
        return super().holds(path, info if "crc32c" in info else self._info(path), file)

    def receipt(self, info: Info, file: File) -> str:
        return digest_of(info.get("crc32c") or (info["name"], info["generation"]), file)

    def _matches(self, path: str, info: Info, file: File) -> bool:
        with suppress(ColdchainError, KeyError):
            return bool(info["crc32c"] == checksum(blobs.checked_chunks(file.sha256)))
        return super()._matches(path, info, file)  # there is nothing to compare with, so download it

    def _info(self, path: str) -> Info:
        self.filesystem.invalidate_cache()
        return dict(self.filesystem.info(f"{self.root}/{path}"))

    @contextmanager
    def _uploading(self, path: str, generation: str | None, crc32c: str) -> Iterator[uploads.Upload]:
        bucket, name = f"{self.root}/{path}".split("/", 1)
        content_type = CONTENT_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream")
        caching = IMMUTABLE if "/" in path else UNCACHED
        try:
            yield uploads.Upload(bucket, name, content_type, caching, crc32c, generation or "0")
        except FileExistsError:
            raise Conflict(path) from None
        except FileNotFoundError:
            raise TransientError(f"The upload of {self.url}/{path} was dropped by the server.") from None
        except ChecksumError:
            raise TransientError(f"{path} reached {self.url} damaged, and was not stored.") from None
