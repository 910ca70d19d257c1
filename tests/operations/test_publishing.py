import errno
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from operations.candidates import candidate, config_for, contents_of, release_all
from operations.loopback import HANG_UP, google_error

from coldchain.core.errors import ColdchainError, GateError, TransientError
from coldchain.releases import manifest, operating
from coldchain.releases.destinations import uploads
from coldchain.releases.destinations.base import Destination
from coldchain.releases.publishing import publish
from coldchain.store import blobs

LARGE = 1_100_000


def failure(config, release):
    with pytest.raises(ColdchainError) as raised:
        publish(config, release)
    return raised.value


def assert_whole_and_live(place, release):
    assert place.live == release
    assert operating.verify(place.config) == (release, [])


def test_the_layout_is_the_contracts(place):
    published = publish(place.config, candidate(1))
    release = published.release
    assert (published.status, published.url, place.live) == ("released", f"{place.to}/model/{release}", release)
    files = {f"{release}/web/{name}": data for name, data in contents_of(1).items()}
    documents = {"latest.json", "history.json", f"{release}/manifest.json", f"{release}/report.html"}
    assert place.listing().keys() == files.keys() | documents
    assert {path: place.read(path) for path in files} == files
    assert manifest.parse(place.read(f"{release}/manifest.json")).release == release


def test_an_unchanged_rerun_writes_nothing_though_its_timings_differ(place):
    first = publish(place.config, candidate(1))
    before = place.listing()
    again = publish(place.config, candidate(1, seconds=5))
    assert (again.status, again.release, place.listing()) == ("unchanged", first.release, before)


@pytest.mark.parametrize("where", ["local", "bucket"])
def test_an_unchanged_rerun_reads_no_large_file_yet_notices_damage(where, request, monkeypatch):
    place, large = request.getfixturevalue(where), candidate(1, LARGE)
    release = publish(place.config, large).release
    read, sha256 = [], Destination.sha256
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "sha256", lambda self, path: read.append(path) or sha256(self, path))
        patch.setattr(blobs, "path", lambda digest: pytest.fail("a stored file was read"))
        assert publish(place.config, large).status == "unchanged"
    assert not [path for path in read if "shard" in path]
    place.write(f"{release}/web/shard1.bin", bytes(LARGE))
    assert publish(place.config, large).status == "released"
    assert_whole_and_live(place, release)


@pytest.mark.parametrize("harm", ["delete", "flip", "cut"])
@pytest.mark.parametrize("path", ["{}/web/shard0.bin", "{}/manifest.json", "{}/report.html", "latest.json"])
def test_a_rerun_repairs_just_what_was_harmed(place, path, harm):
    [release] = release_all(place.config, 1)
    path = path.format(release)
    data = place.read(path)
    if harm == "delete":
        place.delete(path)
    else:
        place.write(path, b"?" + data[1:] if harm == "flip" else data[:-9])
    before = place.listing()
    assert publish(place.config, candidate(1)).status == "released"
    assert [name for name, stamp in place.listing().items() if before.get(name) != stamp] == [path]
    assert_whole_and_live(place, release)


def test_a_deleted_destination_is_published_again(place):
    [release] = release_all(place.config, 1)
    place.delete(*place.listing())
    assert publish(place.config, candidate(1)).status == "released"
    assert_whole_and_live(place, release)


def test_a_target_that_did_not_pass_is_refused(place):
    with pytest.raises(GateError, match="web did not pass"):
        publish(place.config, candidate(1, passed=False))
    assert not place.listing()


def test_a_damaged_stored_file_is_never_published(place):
    [live] = release_all(place.config, 1)
    second = candidate(2)
    blobs.path(second.targets["web"].artifact.files["shard1.bin"].digest).write_bytes(bytes(1000))
    with pytest.raises(ColdchainError, match="damaged or deleted after it was validated"):
        publish(place.config, second)
    assert [path for path in place.listing() if path.endswith("shard1.bin")] == [f"{live}/web/shard1.bin"]
    assert_whole_and_live(place, live)


def test_local_files_are_copies_that_others_may_read(local):
    mask = os.umask(0o022)
    try:
        release_all(local.config, 1)
    finally:
        os.umask(mask)
    for path in Path(local.to).rglob("*"):
        assert not path.is_symlink()
        assert path.stat().st_mode & 0o777 == (0o755 if path.is_dir() else 0o644)
        assert path.is_dir() or path.stat().st_nlink == 1


def test_a_full_disk_at_any_write_is_a_clear_error_and_loses_nothing(local, monkeypatch):
    [live] = release_all(local.config, 0)
    fsync = os.fsync
    for room in range(9):  # five files, the manifest, the report, the history and the pointer
        writes = iter(range(room))

        def fill(file, writes=writes):
            if not isinstance(file, int) and next(writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(file)

        release = candidate(room + 1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fill)
            error = failure(local.config, release)
        assert type(error) is ColdchainError
        assert "disk is full" in str(error)
        assert_whole_and_live(local, live)
        assert all((folder / "report.html").exists() for folder in Path(local.root).iterdir() if folder.is_dir())
        live = publish(local.config, release).release
        assert_whole_and_live(local, live)


@pytest.mark.parametrize("versions", [(1, 2, 3), (1, 1, 1)])
@pytest.mark.parametrize("where", ["local", "bucket"])
def test_publishers_at_once_all_end_well(where, versions, request):
    place = request.getfixturevalue(where)
    if where == "bucket":  # hold everyone at the history, so that they do collide
        gcs, together = request.getfixturevalue("gcs"), threading.Barrier(3)
        arrivals = iter(range(3))

        def wait(request):
            if str(request.uploads).endswith("history.json") and next(arrivals, None) is not None:
                together.wait(60)

        gcs.fault = wait
    candidates = [candidate(version) for version in versions]
    with ThreadPoolExecutor(3) as pool:
        releases = {each.release for each in pool.map(lambda each: publish(place.config, each), candidates)}
    overview = operating.overview(place.config)
    assert {each.release for each in overview.releases} == releases
    assert_whole_and_live(place, overview.events[-1].release)
    assert where == "local" or gcs.refusals >= 2


def test_gcs_objects_have_types_cache_headers_and_preconditions(bucket, gcs):
    [release] = release_all(bucket.config, 1)

    def headers(path):
        described = gcs.describe("bucket", f"{bucket.root.removeprefix('bucket/')}/{path}")
        return described["contentType"], described["cacheControl"]

    immutable = "max-age=31536000, immutable"
    assert headers("latest.json") == headers("history.json") == ("application/json", "no-cache, no-store, max-age=0")
    assert (
        headers(f"{release}/web/model.json") == headers(f"{release}/manifest.json") == ("application/json", immutable)
    )
    assert headers(f"{release}/web/shard0.bin") == ("application/octet-stream", immutable)
    assert headers(f"{release}/report.html") == ("text/html", immutable)
    assert all("ifGenerationMatch" in request.query for request in gcs.requests if request.uploads)
    assert gcs.uploads[-1].endswith("/latest.json")


def test_gcs_uploads_run_in_parallel(bucket, gcs):
    together = threading.Barrier(3)

    def wait(request):
        if "shard" in str(request.uploads):
            together.wait(60)

    gcs.fault = wait
    assert_whole_and_live(bucket, *release_all(bucket.config, 1))
    assert not together.broken


@pytest.mark.parametrize("answer", [HANG_UP, *(google_error(status, "backendError") for status in (429, 502, 503))])
def test_an_upload_cut_midway_is_tried_once_and_resumes(bucket, gcs, answer):
    [live] = release_all(bucket.config, 1)
    second = candidate(2)
    gcs.requests.clear()
    gcs.fault = lambda request: str(request.uploads).endswith("shard2.bin") and answer
    assert type(failure(bucket.config, second)) is TransientError
    assert len([name for name in gcs.uploads if name.endswith("shard2.bin")]) == 1
    assert_whole_and_live(bucket, live)
    gcs.fault = lambda request: None
    gcs.requests.clear()
    assert_whole_and_live(bucket, publish(bucket.config, second).release)
    sent = [name.rpartition("/")[2] for name in gcs.uploads]
    assert sent == ["shard2.bin", "manifest.json", "report.html", "history.json", "latest.json"]


@pytest.mark.parametrize("session", ["open", 404, 410])
def test_a_large_file_goes_on_from_the_piece_that_was_cut(bucket, gcs, monkeypatch, session, home):
    monkeypatch.setattr(uploads, "PIECE", 256 << 10)
    large = candidate(1, LARGE)

    def offset(request):
        piece = re.match(r"bytes (\d+)-", request.headers.get("Content-Range", ""))
        return int(piece[1]) if piece and request.uploads.endswith("shard2.bin") else None

    gcs.fault = lambda request: offset(request) == 3 * uploads.PIECE and HANG_UP
    assert type(failure(bucket.config, large)) is TransientError
    gcs.requests.clear()
    gcs.fault = lambda request: (
        "*" in request.headers.get("Content-Range", "") and session != "open" and google_error(session, "gone")
    )
    release = publish(bucket.config, large).release
    sent = [offset(request) // uploads.PIECE for request in gcs.requests if offset(request) is not None]
    assert sent == ([3, 4] if session == "open" else [0, 1, 2, 3, 4])
    assert_whole_and_live(bucket, release)
    described = gcs.describe("bucket", f"{bucket.root.removeprefix('bucket/')}/{release}/web/shard2.bin")
    assert "immutable" in described["cacheControl"]
    assert not list((home / "uploads").iterdir())


def test_bytes_changed_on_the_way_are_noticed_and_sent_again(bucket, gcs):
    [live] = release_all(bucket.config, 1)

    def corrupt(request):
        request.body = request.body.replace(contents_of(2)["shard1.bin"], bytes(1000))

    gcs.fault = corrupt
    with pytest.raises(TransientError, match=r"web/shard1\.bin reached .* damaged"):
        publish(bucket.config, candidate(2))
    assert_whole_and_live(bucket, live)
    gcs.fault = lambda request: None
    assert_whole_and_live(bucket, *release_all(bucket.config, 2))


def test_a_missing_bucket_or_permission_is_explained_and_not_retried(bucket, gcs):
    error = failure(config_for("gs://absent/models"), candidate(1))
    assert (type(error), "no bucket 'absent'" in str(error)) == (ColdchainError, True), error
    for status in (401, 403):
        answer = google_error(status, "forbidden", "no storage.objects.create")
        gcs.fault = lambda request, answer=answer: request.uploads and answer
        error = failure(bucket.config, candidate(1))
        assert type(error) is ColdchainError
        assert "storage.objects.create" in str(error)
        assert "GOOGLE_APPLICATION_CREDENTIALS" in str(error)
