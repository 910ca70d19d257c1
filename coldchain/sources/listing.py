"""List files on any filesystem, each with what tells one version of it from the next."""

import os
import posixpath
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from coldchain.store.filesystems import is_local

VERSION_FIELDS = (
    *("generation", "etag", "ETag", "VersionId", "md5Hash", "crc32c", "Content-MD5", "Digest", "blob_id", "CRC"),
    *("mtime", "updated", "LastModified", "Last-Modified", "last_modified", "created"),
)


@dataclass(frozen=True)
class Entry:
    """A file or a folder. `version` is None where the filesystem offers nothing to tell a change by."""

    filesystem: Any
    path: str
    is_folder: bool
    size: int | None = None
    version: str | None = None

    @property
    def name(self) -> str:
        path = unquote(urlsplit(self.path).path) if _is_web(self.filesystem) else self.path
        return posixpath.basename(path.rstrip("/"))

    def sibling(self, name: str) -> "Entry":
        if not _is_web(self.filesystem):
            return look_up(self.filesystem, posixpath.join(posixpath.dirname(self.path), name))
        url = urlsplit(self.path)
        path = posixpath.join(posixpath.dirname(url.path), quote(name))
        return look_up(self.filesystem, urlunsplit(url._replace(path=path)))

    def read(self, limit: int | None = None) -> bytes:
        if limit is None or (self.size is not None and self.size <= limit):
            return bytes(self.filesystem.cat_file(self.path))
        return bytes(self.filesystem.cat_file(self.path, start=0, end=limit)[:limit])

    def children(self) -> dict[str, "Entry"]:
        if is_local(self.filesystem):
            found = [_local(self.filesystem, child) for child in Path(self.path).iterdir() if child.exists()]
        elif _is_web(self.filesystem):
            links = self.filesystem.ls(self.path, detail=False)
            found = [look_up(self.filesystem, link) for link in links if "?" not in link and "/.." not in link]
        else:
            found = [_remote(self.filesystem, info) for info in self.filesystem.ls(self.path, detail=True)]
        # Buckets mark a folder with an empty object of the same name. Sorted last, the folder replaces it.
        inside = (entry for entry in found if len(entry.path.rstrip("/")) > len(self.path.rstrip("/")))
        return {entry.name: entry for entry in sorted(inside, key=lambda entry: (entry.name, entry.is_folder))}

    def files(self) -> dict[str, "Entry"]:
        """This file, or all within this folder, by paths that start with its name."""
        if not self.is_folder:
            return {self.name or "source": self}
        within = (child.files() for child in self.children().values())
        return {f"{self.name or 'source'}/{name}": file for files in within for name, file in files.items()}


def look_up(filesystem: Any, path: str) -> Entry:
    if is_local(filesystem):
        return _local(filesystem, Path(path))
    try:
        entry = _remote(filesystem, filesystem.info(path))
    except FileNotFoundError as error:
        # fsspec calls every HTTP failure "not found".
        if _is_web(filesystem) and error.__cause__ and getattr(error.__cause__, "status", None) not in (404, 410):
            raise error.__cause__ from None
        raise
    if entry.size == 0 and not entry.is_folder and not _is_web(filesystem):
        with suppress(FileNotFoundError, NotADirectoryError):
            if (marked := Entry(filesystem, entry.path, is_folder=True)).children():
                return marked
    return entry


def _local(filesystem: Any, path: Path) -> Entry:
    status: os.stat_result = path.stat()
    version = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Entry(filesystem, str(path), stat.S_ISDIR(status.st_mode), status.st_size, version)


def _remote(filesystem: Any, info: dict[str, Any]) -> Entry:
    is_folder = info["type"] == "directory" or info["name"].endswith("/")
    if _is_web(filesystem):
        is_folder = info.get("mimetype") == "text/html" and info.get("url", "").endswith("/")
    version = " ".join(str(info[field]) for field in VERSION_FIELDS if info.get(field))
    path = info["name"].rstrip("/") if is_folder else info["name"]
    return Entry(filesystem, path, is_folder, info.get("size"), version or None)


def _is_web(filesystem: Any) -> bool:
    return "https" in filesystem.protocol
