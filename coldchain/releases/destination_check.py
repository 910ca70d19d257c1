"""Whether a destination could take a release, found without writing to it."""

import os
from pathlib import Path

from coldchain.core.redaction import redact
from coldchain.store.filesystems import is_local, open_url


def problem(url: str) -> str | None:
    filesystem, path = open_url(url)
    if is_local(filesystem):
        nearest = next(folder for folder in (Path(path), *Path(path).parents) if folder.exists())
        if not nearest.is_dir():
            return f"{nearest} is a file. Set `publish.to` to a folder."
        return (
            None if os.access(nearest, os.W_OK) else f"{nearest} is not writable. Set `publish.to` to a folder that is."
        )
    bucket = path.lstrip("/").partition("/")[0]
    try:
        filesystem.ls(bucket)
    except FileNotFoundError:
        return f"`{bucket}` of {redact(url)} does not exist. Create it, or change `publish.to`."
    return None
