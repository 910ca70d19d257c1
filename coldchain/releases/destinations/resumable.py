"""Send a large file to Cloud Storage in pieces, going on from where an earlier attempt was cut off.

gcsfs cancels its upload when one piece fails, so every retry would start from the first byte.
"""

import fcntl
from pathlib import Path
from typing import Any

from fsspec.asyn import sync

from coldchain.errors import TransientError
from coldchain.faults import explain
from coldchain.records import digest_of
from coldchain.store.home import home

PIECE = 16 << 20


def upload(filesystem: Any, source: Path, path: str, options: dict[str, Any]) -> None:
    from gcsfs.core import initiate_upload, upload_chunk

    size = source.stat().st_size
    note = home("uploads") / digest_of(filesystem.base, path, source.name, options)
    note.touch(mode=0o600)  # it holds the session's URL, with which anyone can write the object
    with note.open("rb") as noted, source.open("rb") as stream:
        fcntl.flock(noted, fcntl.LOCK_EX)  # two runs must not feed one session
        session = noted.read().decode(errors="replace")
        received = _received(filesystem, session, size) if session else 0
        if not received:
            session = sync(filesystem.loop, initiate_upload, filesystem, *path.split("/", 1), **options)
        stream.seek(received)
        for offset in range(received, size, PIECE):
            piece = stream.read(PIECE)
            sync(filesystem.loop, upload_chunk, filesystem, session, piece, offset, size, options["content_type"])
            if offset == 0:
                note.write_text(session)
        note.unlink(missing_ok=True)


def _received(filesystem: Any, session: str, size: int) -> int:
    """How many bytes an unfinished session holds. 0 if it cannot go on."""
    try:
        headers, _ = filesystem.call("PUT", session, headers={"Content-Range": f"bytes */{size}"})
    except Exception as error:
        if isinstance(explain(error), TransientError):
            raise
        return 0  # it has expired, or another publisher has written the object
    return int(headers["Range"].rpartition("-")[2]) + 1 if "Range" in headers else 0
