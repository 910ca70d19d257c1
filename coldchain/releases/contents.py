"""One release's files: sending those that the destination lacks, and checking what it holds."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import Blob, Files, digest_of
from coldchain.releases import report
from coldchain.releases.destinations.base import Conflict, Destination, Info
from coldchain.releases.manifest import File, Manifest, parse, release_id
from coldchain.store import blobs
from coldchain.store.home import home

PARALLEL_FILES = 8


def upload(destination: Destination, manifest: Manifest, previous: str | None) -> bool:
    """Make the release whole at the destination. Returns whether anything had to be written."""
    with _receipts(destination), destination.assembling(manifest.release) as folder:
        lacking = _lacking(destination, folder, manifest.files)
        if lacking:
            _send(destination, folder, manifest.files, lacking)
        published, wrote_manifest = _put_manifest(destination, folder, manifest)
        wrote_report = _put_report(destination, folder, published, previous)
    return bool(lacking) or wrote_manifest or wrote_report


def read_manifest(destination: Destination, release: str) -> Manifest:
    data = destination.read(f"{release}/manifest.json").data
    if data is None:
        raise ColdchainError("manifest.json is missing.")
    return _parse(data, release)


def manifest_if_sound(destination: Destination, release: str | None) -> Manifest | None:
    """For comparing with: a damaged release must not stop the one that replaces it."""
    data = destination.read(f"{release}/manifest.json").data if release else None
    with suppress(ColdchainError):
        return _parse(data, release) if data and release else None
    return None


def retrieve(destination: Destination, manifest: Manifest, target: str) -> Files | None:
    """Have a published target's files in the store. None if they are not there yet, and are damaged."""
    files = {path: Blob(digest=file.sha256, size=file.size) for path, file in manifest.targets[target].files.items()}

    def arrives(path: str) -> bool:
        with suppress(FileNotFoundError):
            published = destination.chunks(f"{manifest.release}/{target}/{path}")
            return blobs.claim(files[path]) or blobs.put_chunks(published) == files[path]
        return False

    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        return files if all(pool.map(arrives, files)) else None


def whole_manifest(destination: Destination, release: str) -> Manifest:
    """The manifest of a release that is fit to go live."""
    try:
        manifest = read_manifest(destination, release)
        if lacking := _lacking(destination, release, manifest.files):
            raise ColdchainError(f"Missing or changed: {', '.join(lacking)}.")
    except TransientError:  # a failed download does not show that the release is damaged
        raise
    except ColdchainError as error:
        raise ColdchainError(
            f"Release {release} at {destination.url} is damaged, so it was not made live. {error} "
            "Name another release: `coldchain releases` lists them."
        ) from None
    return manifest


def faults(destination: Destination, release: str) -> list[str]:
    """How the release differs from its manifest, by reading every byte of it."""
    try:
        files = read_manifest(destination, release).files
    except TransientError:
        raise
    except ColdchainError as error:
        return [str(error)]
    present = destination.listing(release).keys()
    expected = [path for path in files if path in present]
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        digests = pool.map(lambda path: destination.sha256(f"{release}/{path}"), expected)
        changed = [path for path, digest in zip(expected, digests, strict=True) if digest != files[path].sha256]
    if "report.html" in present and not _is_sealed(destination.read(f"{release}/report.html").data):
        changed.append("report.html")
    return [
        *(f"{path} is missing." for path in [*files, "report.html"] if path not in present),
        *(f"{path} has changed." for path in changed),
        *(f"{path} is not part of the release." for path in sorted(present - {*files, "manifest.json", "report.html"})),
    ]


def _lacking(destination: Destination, folder: str, files: dict[str, File]) -> dict[str, Info | None]:
    """The files that are missing or damaged, each with what lies in its place."""
    listing = destination.listing(folder)

    def is_whole(path: str) -> bool:
        return path in listing and destination.holds(f"{folder}/{path}", listing[path], files[path])

    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        return {
            path: listing.get(path) for path, whole in zip(files, pool.map(is_whole, files), strict=True) if not whole
        }


def _send(destination: Destination, folder: str, files: dict[str, File], lacking: dict[str, Info | None]) -> None:
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        sending = pool.map(lambda path: destination.put(f"{folder}/{path}", files[path], lacking[path]), lacking)
        for count, _ in enumerate(sending, 1):
            progress.say(f"sent {count} of {len(lacking)} files")
    if damaged := _lacking(destination, folder, files):
        raise TransientError(f"{', '.join(damaged)} reached {destination.url} damaged. The live release is as it was.")


def _put_manifest(destination: Destination, folder: str, manifest: Manifest) -> tuple[Manifest, bool]:
    """A release is immutable, so it keeps its first manifest, though a later run measures other timings."""
    document = destination.read(f"{folder}/manifest.json")
    with suppress(ColdchainError):
        return _parse(document.data or b"", manifest.release), False
    try:
        destination.replace(document, manifest.to_json())
    except Conflict:
        return read_manifest(destination, manifest.release), False
    return manifest, True


def _put_report(destination: Destination, folder: str, manifest: Manifest, previous: str | None) -> bool:
    document = destination.read(f"{folder}/report.html")
    if _is_sealed(document.data):
        return False
    earlier = manifest_if_sound(destination, previous) if previous != manifest.release else None
    page = report.render(manifest, earlier, f"{destination.url}/{manifest.release}").encode()
    with suppress(Conflict):
        destination.replace(document, page + _seal(page))
    return True


def _parse(data: bytes, release: str) -> Manifest:
    manifest = parse(data)
    if {manifest.release, release_id(manifest.files)} != {release}:
        raise ColdchainError("manifest.json describes other files than this release's.")
    return manifest


def _seal(page: bytes) -> bytes:
    """The report is made from the manifest, so it carries its own digest."""
    return f"<!-- sha256 {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _is_sealed(data: bytes | None) -> bool:
    return data is not None and data.endswith(_seal(data[: -len(_seal(b""))]))


@contextmanager
def _receipts(destination: Destination) -> Iterator[None]:
    """Remember between runs which files were found whole. A receipt that is lost only costs reading its file."""
    file = home("receipts") / digest_of(destination.url)
    remembered: set[str] = set()
    with suppress(FileNotFoundError):
        remembered = set(file.read_text(errors="replace").split())
    destination.remembered = remembered
    yield
    if destination.receipts != remembered:
        with suppress(OSError):
            file.write_text("\n".join(destination.receipts))
