"""S3, and stores that speak its protocol: a write names the ETag that it replaces."""

from coldchain.releases.destinations.base import Conflict, Destination, Document

# The last is for a file that was deleted since it was read.
CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class S3Bucket(Destination):
    def read(self, path: str) -> Document:
        self.filesystem.invalidate_cache()
        try:
            # The ETag is read first: if the content is newer, a write is refused rather than lost.
            etag = self.filesystem.info(f"{self.root}/{path}")["ETag"]
        except FileNotFoundError:
            return Document(path, None)
        return super().read(path)._replace(version=etag)

    def _write(self, document: Document, data: bytes) -> None:
        """`replace` still reads it back, as some of these stores ignore the condition."""
        condition = {"IfMatch": document.version} if document.version else {"IfNoneMatch": "*"}
        try:
            self.filesystem.pipe_file(f"{self.root}/{document.path}", data, **condition)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code in CONFLICTS:
                raise Conflict(document.path) from None
            if code != "NotImplemented":
                raise
            super()._write(document, data)
