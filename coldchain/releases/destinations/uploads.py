"""Cloud Storage's upload requests, sent through gcsfs for its credentials and settings.

Neither its own uploads nor google-cloud-storage's can go on from what an earlier process sent, and the releases of
gcsfs that install beside `tensorflowjs` take no generation precondition.
A precondition that fails raises FileExistsError.
"""

import fcntl
import json
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from coldchain.core.errors import TransientError, explain
from coldchain.core.records import digest_of
from coldchain.store.cloud_storage import ChecksumError
from coldchain.store.home import home

PIECE = 16 << 20


class Upload(NamedTuple):
    bucket: str
    name: str
    content_type: str
    cache_control: str
    crc32c: str  # the server stores nothing else
    replaces: str  # a generation; 0 if there must be no such object yet

    @property
    def metadata(self) -> dict[str, str]:
        return {
            "name": self.name,
            "contentType": self.content_type,
            "cacheControl": self.cache_control,
            "crc32c": self.crc32c,
        }


def send_bytes(filesystem: Any, upload: Upload, data: bytes) -> None:
    """In one request."""
    boundary = uuid.uuid4().hex
    parts = [("application/json; charset=UTF-8", json.dumps(upload.metadata).encode()), (upload.content_type, data)]
    body = [each for kind, part in parts for each in (f"--{boundary}\nContent-Type: {kind}\n\n".encode(), part, b"\n")]
    headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
    _begin(filesystem, upload, "multipart", headers, data=b"".join([*body, f"--{boundary}--".encode()]))


def send_file(filesystem: Any, upload: Upload, source: Path) -> None:
    """A large file goes in pieces, on from where an earlier attempt was cut off."""
    size = source.stat().st_size
    if size <= PIECE:
        send_bytes(filesystem, upload, source.read_bytes())
        return
    note = home("uploads") / digest_of(filesystem.base, upload, source.name)
    note.touch(mode=0o600)  # it holds the session's URL, with which anyone can write the object
    with note.open("rb") as noted, source.open("rb") as stream:
        fcntl.flock(noted, fcntl.LOCK_EX)  # two runs must not feed one session
        session = noted.read().decode(errors="replace")
        offset = _resume(filesystem, session, size) if session else 0
        if not offset:
            headers = {"X-Upload-Content-Type": upload.content_type}
            session = _begin(filesystem, upload, "resumable", headers, json=upload.metadata)[0]["Location"]
        while offset < size:
            stream.seek(offset)
            piece, first = stream.read(PIECE), offset == 0
            try:
                offset = _put(filesystem, session, f"{offset}-{offset + len(piece) - 1}", size, piece)
            except (FileNotFoundError, ChecksumError):  # the session is gone, or holds wrong bytes
                note.unlink(missing_ok=True)
                raise
            if first:
                note.write_text(session)
        note.unlink(missing_ok=True)


def _begin(filesystem: Any, upload: Upload, kind: str, headers: dict[str, str], **body: object) -> Any:
    url = filesystem.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
    query = {"uploadType": kind, "ifGenerationMatch": upload.replaces}
    return filesystem.call("POST", url, upload.bucket, headers=headers, **query, **body)


def _put(filesystem: Any, session: str, span: str, size: int, piece: bytes = b"") -> int:
    """Returns how many bytes the server now has, which may be fewer than were sent."""
    sent = {"Content-Range": f"bytes {span}/{size}", "Content-Type": "application/octet-stream"}
    headers, answer = filesystem.call("PUT", session, headers=sent, data=piece)
    if "Range" in headers:
        return int(headers["Range"].rpartition("-")[2]) + 1
    return size if answer else 0  # a finished upload answers with its object


def _resume(filesystem: Any, session: str, size: int) -> int:
    try:
        return _put(filesystem, session, "*", size) % size  # a finished one is not what is there now
    except Exception as error:
        if isinstance(explain(error), TransientError):
            raise
        return 0  # it has expired, or another publisher has written the object
