"""Results by key. An entry that is damaged, or whose blobs are, counts as missing."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from coldchain.core.records import Blob, Record, digest_of
from coldchain.store import blobs, shared
from coldchain.store.home import home, scratch

R = TypeVar("R", bound=Record)


def remember(key: object, kind: type[R], compute: Callable[[], R]) -> R:
    """The key is any mix of records and JSON values."""
    result = lookup(key, kind)
    if result is None:
        result = compute()
        save(key, result)
    return result


def has(key: object, kind: type[Record]) -> bool:
    """Only a hint, since nothing is checked."""
    return _entry(key, kind).exists()


def lookup(key: object, kind: type[R]) -> R | None:
    entry = _entry(key, kind)
    result = _parse(entry, kind)
    if result is None and shared.download(entry):
        result = _parse(entry, kind)
    if result is None:
        return None
    with ThreadPoolExecutor(4) as threads:
        return result if all(threads.map(_claim, set(blobs_in(result)))) else None


def save(key: object, result: Record) -> None:
    body = result.model_dump_json().encode()
    entry = _entry(key, type(result))
    with scratch() as folder:
        (folder / "entry").write_bytes(_checksum(body) + b"\n" + body)
        (folder / "entry").replace(entry)
    shared.upload([blobs.path(blob.digest) for blob in set(blobs_in(result))], entry)


def blobs_in(item: object) -> Iterator[Blob]:
    if isinstance(item, Blob):
        yield item
    elif isinstance(item, BaseModel):
        yield from blobs_in(vars(item))
    elif isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            yield from blobs_in(part)


def _entry(key: object, kind: type[Record]) -> Path:
    return home("store", "results") / digest_of(kind.__name__, key)


def _parse(entry: Path, kind: type[R]) -> R | None:
    try:
        checksum, _, body = entry.read_bytes().partition(b"\n")
        os.utime(entry)
        return kind.model_validate_json(body) if checksum == _checksum(body) else None
    except (FileNotFoundError, ValueError):
        return None


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _claim(blob: Blob) -> bool:
    if blobs.claim(blob):
        return True
    file = blobs.path(blob.digest)
    if not shared.download(file):
        return False
    if not (whole := blobs.claim(blob)):
        shared.remove(file)
    return whole
