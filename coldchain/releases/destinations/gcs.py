"""Google Cloud Storage: objects are checked by their CRC32C, and every write names the generation it replaces."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

from coldchain.errors import ColdchainError, TransientError
from coldchain.records import digest_of
from coldchain.releases.destinations import resumable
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
        with self._uploading(document.path, document.version) as options:
            self.filesystem.pipe_file(f"{self.root}/{document.path}", data, consistency="md5", **options)

    def put(self, path: str, file: File, seen: Info | None) -> None:
        # The listing that follows the upload is compared with this checksum.
        self.receipts.add(self.receipt({"crc32c": _checksum(file)}, file))
        generation = int(seen["generation"]) if seen else 0
        # After a conflict, another publisher of this release has sent the same bytes.
        with suppress(Conflict), self._uploading(path, generation) as options:
            source = blobs.path(file.sha256)
            if file.size > resumable.PIECE:
                resumable.upload(self.filesystem, source, f"{self.root}/{path}", options)
            else:
                self.filesystem.pipe_file(f"{self.root}/{path}", source.read_bytes(), **options)

    def receipt(self, info: Info, file: File) -> str:
        return digest_of(info["crc32c"], file)

    def _matches(self, path: str, info: Info, file: File) -> bool:
        with suppress(ColdchainError):
            return bool(info["crc32c"] == _checksum(file))
        return super()._matches(path, info, file)  # the store does not have it, so download it

    @contextmanager
    def _uploading(self, path: str, generation: int) -> Iterator[dict[str, Any]]:
        from gcsfs.retry import GenerationMismatchError

        within_release = "/" in path
        try:
            yield {
                "content_type": CONTENT_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream"),
                "fixed_key_metadata": {"cache_control": IMMUTABLE if within_release else UNCACHED},
                "if_generation_match": generation,
            }
        except (FileExistsError, GenerationMismatchError):
            raise Conflict(path) from None
        except FileNotFoundError:
            raise TransientError(f"The upload of {self.url}/{path} was dropped by the server.") from None


def _checksum(file: File) -> str:
    import google_crc32c

    checksum = google_crc32c.Checksum()
    for chunk in stored_chunks(file):
        checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()
