"""What the documentation of Cloud Storage and S3 says may happen, and stores that promise less."""

import fsspec
import pytest
from operations.candidates import candidate, contents_of, release_all
from operations.loopback import HANG_UP, google_error

from coldchain.core.errors import ColdchainError, TransientError
from coldchain.releases import manifest
from coldchain.releases.destinations import uploads
from coldchain.releases.operating import overview, promote, rollback, verify
from coldchain.releases.publishing import publish
from coldchain.sources import fetching


def test_a_bucket_with_customer_managed_keys(bucket, gcs):
    gcs.bucket_kind = "customer-managed keys"
    first, second = release_all(bucket.config, 1, 2)
    gcs.requests.clear()
    assert publish(bucket.config, candidate(2)).status == "unchanged"
    assert not [each for each in gcs.requests if "shard" in each.path and each.query.get("alt") == "media"]
    bucket.write(f"{second}/web/shard0.bin", bytes(1000))
    assert publish(bucket.config, candidate(2)).status == "released"
    assert (verify(bucket.config), rollback(bucket.config).release) == ((second, []), first)


@pytest.mark.parametrize("harm", ["410", "changed bytes"])
def test_a_large_upload_that_cannot_go_on_starts_again(bucket, gcs, monkeypatch, harm):
    monkeypatch.setattr(uploads, "PIECE", 256 << 10)
    large = candidate(1, 600_000)

    def second_piece(request):
        if request.headers.get("Content-Range", "").startswith(f"bytes {uploads.PIECE}-"):
            request.body = request.body[::-1]
            return harm == "410" and google_error(410, "gone")
        return None

    gcs.fault = second_piece
    with pytest.raises(TransientError):
        publish(bucket.config, large)
    assert not [path for path in bucket.listing() if "shard" in path]
    gcs.fault = lambda request: (
        harm == "410" and "*" in request.headers.get("Content-Range", "") and google_error(410, "gone")
    )
    assert verify(bucket.config, publish(bucket.config, large).release)[1] == []


@pytest.mark.parametrize("name", ["shard1.bin", "history.json", "latest.json"])
def test_bytes_changed_on_their_way_up_are_never_stored(bucket, gcs, name):
    [live] = release_all(bucket.config, 1)

    def corrupt(request):
        if str(request.uploads).endswith(name):
            request.body = request.body.replace(b'"release"', b'"rel3ase"').replace(
                contents_of(2)["shard1.bin"], bytes(1000)
            )

    gcs.fault = corrupt
    with pytest.raises(TransientError, match="damaged"):
        publish(bucket.config, candidate(2))
    assert (bucket.live, overview(bucket.config).live) == (live, live)
    assert not [path for path in bucket.listing() if path.endswith(name) and "/" in path and live not in path]


@pytest.mark.parametrize("name", ["history.json", "manifest.json", "shard1.bin"])
def test_bytes_changed_on_their_way_down_are_not_believed(bucket, gcs, name):
    [live] = release_all(bucket.config, 1)
    spoilt = []

    def corrupt(request):
        if request.path.endswith(name) and request.query.get("alt") == "media" and len(spoilt) != 1:
            spoilt.append(request)
            status, headers, body = gcs.answer(request)
            return status, headers, body[::-1]
        return None

    gcs.fault = corrupt
    assert (verify(bucket.patient), len(spoilt)) == ((live, []), 1)
    spoilt.append("and every one from now on")
    url = next(f"gs://{bucket.root}/{path}" for path in bucket.listing() if path.endswith(name))
    with pytest.raises(TransientError, match="damaged"):
        fetching.fetch(url, fetching.fingerprint(url))


@pytest.mark.parametrize("message", ["Invalid Credentials", "Request had invalid authentication credentials."])
def test_an_expired_token_is_replaced_and_the_request_retried(bucket, gcs, message):
    first, _ = release_all(bucket.config, 1, 2)
    answers = [google_error(401, "authError", message)]
    gcs.fault = lambda request: request.uploads and answers and answers.pop()
    assert (rollback(bucket.patient).release, answers) == (first, [])
    assert fetching.open_url(bucket.to)[0] is not bucket.filesystem


@pytest.mark.parametrize("answer", [HANG_UP, google_error(503, "backendError")])
def test_the_client_does_not_wait_and_retry_a_read_by_itself(bucket, gcs, answer, caplog):
    gcs.fault = lambda request: answer
    with pytest.raises(TransientError):
        publish(bucket.config, candidate(1))
    assert len(gcs.requests) <= 4  # gcsfs asks in two ways, and HTTP allows one repeat on a connection that was closed
    assert not [record for record in caplog.records if record.name.startswith("gcsfs")]


def test_requester_pays_and_zonal_buckets_are_named(bucket, gcs, monkeypatch):
    for gcs.bucket_kind, words in [("zonal", "zonal"), ("requester pays", "FSSPEC_GS.*requester_pays")]:
        with pytest.raises(ColdchainError, match=words) as raised:
            publish(bucket.config, candidate(1))
        assert type(raised.value) is ColdchainError
    monkeypatch.setitem(fsspec.config.conf, "gs", {"requester_pays": "my-project"})
    first, _ = release_all(bucket.config, 1, 2)
    assert (rollback(bucket.config).release, verify(bucket.config)) == (first, (first, []))


def writes(request, name):
    return request.method == "PUT" and request.path.endswith(name)


@pytest.mark.parametrize("moment", ["history.json", pytest.param("latest.json", marks=pytest.mark.slow)])
def test_on_s3_a_rollback_during_a_run_is_not_lost(s3, s3_service, moment):
    first, _ = release_all(s3.config, 1, 2)

    def overtake(request):
        if writes(request, moment):
            s3_service.fault = lambda request: None
            rollback(s3.config, first)

    s3_service.fault = overtake
    third = publish(s3.config, candidate(3))
    assert (third.status, s3.live, overview(s3.config).held) == ("held", first, True)
    assert verify(s3.config, promote(s3.config).release) == (third.release, [])


def test_on_s3_two_first_releases_are_both_in_the_history(s3, s3_service):
    def overtake(request):
        if writes(request, "history.json"):
            s3_service.fault = lambda request: None
            release_all(s3.config, 1)

    s3_service.fault = overtake
    assert release_all(s3.config, 2) == [s3.live]
    assert len(overview(s3.config).releases) == 2


@pytest.mark.slow
def test_a_store_like_s3_that_refuses_conditions_is_written_without(s3, s3_service):
    refusal = 501, {}, b"<Error><Code>NotImplemented</Code><Message>A header is not implemented</Message></Error>"
    s3_service.fault = lambda request: (
        {"If-Match", "If-None-Match"} & request.headers.keys() and request.method == "PUT" and refusal
    )
    first, _ = release_all(s3.config, 1, 2)
    assert rollback(s3.config).release == s3.live == first


def test_without_conditional_writes_a_change_before_the_write_is_noticed(memory, monkeypatch):
    first, _ = release_all(memory.config, 1, 2)
    store = type(memory.filesystem)
    open_file = store.open

    def overtaken(self, path, mode="rb", **options):
        if mode == "wb" and ".partial" in path and f"{candidate_3}/report.html" in memory.listing():
            monkeypatch.setattr(store, "open", open_file)
            rollback(memory.config)
        return open_file(self, path, mode, **options)

    candidate_3 = manifest.build(memory.config, candidate(3)).release
    monkeypatch.setattr(store, "open", overtaken)
    assert (publish(memory.config, candidate(3)).status, memory.live) == ("held", first)


def test_without_conditional_writes_a_rollback_that_is_overwritten_is_made_again(memory, monkeypatch):
    first, _ = release_all(memory.config, 1, 2)
    store, stale = type(memory.filesystem), memory.read("history.json")
    move = store.mv

    def overwritten(self, source, final):
        move(self, source, final)
        if final.endswith("history.json"):
            monkeypatch.setattr(store, "mv", move)
            memory.write("history.json", stale + b" ")

    monkeypatch.setattr(store, "mv", overwritten)
    assert (rollback(memory.config).held, memory.live) == (True, first)
