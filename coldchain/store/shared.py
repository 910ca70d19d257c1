"""The copy of the store at COLDCHAIN_STORE, through which machines share their work."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from coldchain.store.filesystems import is_local, open_url
from coldchain.store.home import scratch

VARIABLE = "COLDCHAIN_STORE"


def download(file: Path) -> bool:
    """Replace a file of the local store with the shared one, if there is one."""
    if not os.environ.get(VARIABLE):
        return False
    filesystem, remote = _locate(file)
    with scratch() as folder:
        try:
            filesystem.get_file(remote, str(folder / "download"))
        except FileNotFoundError:
            return False
        (folder / "download").replace(file)
    return True


def upload(blobs: list[Path], entry: Path) -> None:
    """The entry goes last, so that whoever finds it also finds its blobs."""
    if os.environ.get(VARIABLE):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(_upload_if_missing, blobs))
        _upload(entry)


def remove(file: Path) -> None:
    filesystem, remote = _locate(file)
    filesystem.rm_file(remote)


def _upload_if_missing(file: Path) -> None:
    filesystem, remote = _locate(file)
    if not filesystem.exists(remote) or filesystem.size(remote) != file.stat().st_size:
        _upload(file)


def _upload(file: Path) -> None:
    filesystem, remote = _locate(file)
    if is_local(filesystem):
        filesystem.makedirs(remote.rpartition("/")[0], exist_ok=True)
    filesystem.put_file(str(file), remote)


def _locate(file: Path) -> tuple[Any, str]:
    filesystem, root = open_url(os.environ[VARIABLE])
    return filesystem, f"{root.rstrip('/')}/{file.parent.name}/{file.name}"
