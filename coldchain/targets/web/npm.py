"""Pinned npm packages, fetched on first use and kept under COLDCHAIN_HOME."""

import shutil
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.store.home import scratch

_INSTALL_NODE = (
    "Install Node.js 18 or later with npm (`apt install nodejs npm`, `brew install node` or "
    "`conda install -c conda-forge nodejs`), and put it on the PATH."
)


@dataclass(frozen=True)
class Package:
    """Only a ready-made bundle is kept, as `index.js`: `npm install` would unpack fifty times as much."""

    name: str
    version: str
    bundle: str
    beside: str = ""  # a pattern of other files to keep, under their own names


def program(name: str, needed_by: str) -> str:
    """The path of `node` or `npm`."""
    if found := shutil.which(name):
        return found
    raise ColdchainError(f"Validating in {needed_by} needs Node.js, and `{name}` is not on the PATH. {_INSTALL_NODE}")


def missing(packages: Sequence[Package], modules: Path) -> list[Package]:
    return [package for package in packages if not (modules / package.name / "index.js").exists()]


def install(title: str, packages: Sequence[Package], modules: Path) -> None:
    """Any number of processes may call this at once."""
    with FileLock(modules.with_name("install.lock")):
        if not (wanted := missing(packages, modules)):
            return
        progress.say(f"installing {title}")
        with scratch() as folder:
            for package, archive in _fetch(title, wanted, folder).items():
                unpacked = _unpack(package, archive)
                shutil.rmtree(modules / package.name, ignore_errors=True)
                (modules / package.name).parent.mkdir(exist_ok=True)
                unpacked.rename(modules / package.name)


def _fetch(title: str, packages: Sequence[Package], folder: Path) -> Mapping[Package, Path]:
    command = [program("npm", title), "pack", "--prefer-offline", "--ignore-scripts", "--no-update-notifier"]
    specs = [f"{package.name}@{package.version}" for package in packages]
    result = subprocess.run([*command, "--loglevel=error", *specs], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise TransientError(
            f"npm could not fetch {title}. Check the network and `npm config get registry`.\n"
            + result.stderr.strip()[-800:]
        )
    return {each: folder / f"{each.name.removeprefix('@').replace('/', '-')}-{each.version}.tgz" for each in packages}


def _unpack(package: Package, archive: Path) -> Path:
    folder = archive.with_suffix("")
    folder.mkdir()
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            path, is_bundle = PurePosixPath(member.name), member.name == f"package/{package.bundle}"
            wanted = is_bundle or (package.beside and path.match(f"package/{package.beside}"))
            if wanted and (content := members.extractfile(member)):
                (folder / ("index.js" if is_bundle else path.name)).write_bytes(content.read())
    return folder
