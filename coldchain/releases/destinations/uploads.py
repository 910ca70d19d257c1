"""Cloud Storage's upload requests, sent through gcsfs for its credentials and settings.

Its own uploads start again from the first byte after any failure, and the releases of it that install beside
`tensorflowjs` take no generation precondition. A precondition that fails raises FileExistsError.
"""

import fcntl
import json
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from coldchain.core.errors import TransientError, explain
from coldchain.core.records import digest_of
from coldchain.store.home import home

PIECE = 16 << 20


class Upload(NamedTuple):
    bucket: str
    name: str
    content_type: str
    cache_control: str
    replaces: int  # a generation; 0 if there must be no such object yet

    @property
    def metadata(self) -> dict[str, str]:
        return {"name": self.name, "contentType": self.content_type, "cacheControl": self.cache_control}


def send_bytes(filesystem: Any, upload: Upload, data: bytes) -> dict[str, Any]:
    """In one request. Returns the object as the server describes it."""
    boundary = uuid.uuid4().hex
    parts = [("application/json; charset=UTF-8", json.dumps(upload.metadata).encode()), (upload.content_type, data)]
    body = [each for kind, part in parts for each in (f"--{boundary}\nContent-Type: {kind}\n\n".encode(), part, b"\n")]
    headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
    _, answer = _begin(filesystem, upload, "multipart", headers, data=b"".join([*body, f"--{boundary}--".encode()]))
    return dict(json.loads(answer))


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
            offset = _put(filesystem, session, f"{offset}-{offset + len(piece) - 1}", size, piece)
            if first:
                note.write_text(session)
        note.unlink(missing_ok=True)


def _begin(filesystem: Any, upload: Upload, kind: str, headers: dict[str, str], **body: object) -> Any:
    url = filesystem.base.removesuffix("storage/v1/") + "upload/storage/v1/b/{}/o"
    query = {"uploadType": kind, "ifGenerationMatch": str(upload.replaces)}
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
