"""Rollback and promote do what was meant when they were asked for, or nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from operations.candidates import candidate, release_all
from operations.loopback import google_error

from coldchain.core.errors import ColdchainError
from coldchain.releases.destinations.local import Folder
from coldchain.releases.operating import overview, promote, rollback, verify
from coldchain.releases.publishing import publish


def manual(config):
    return config.model_copy(update={"publish": config.publish.model_copy(update={"approval": "manual"})})


def test_with_manual_approval_every_release_waits_the_first_too(place):
    config = manual(place.config)
    first = publish(config, candidate(1))
    assert (first.status, "approval" in first.reason, "latest.json" in place.listing()) == ("held", True, False)
    assert verify(config, first.release) == (first.release, [])
    for command in (verify, rollback):
        with pytest.raises(ColdchainError, match="No release is live"):
            command(config)
    assert promote(config).summary.endswith("Later runs wait for their approval.")
    assert publish(config, candidate(1)).status == "unchanged"
    second = publish(config, candidate(2))
    assert (second.status, place.live) == ("held", first.release)
    assert promote(config).release == place.live == second.release
    assert rollback(config).release == first.release


@pytest.mark.parametrize("command", [rollback, promote])
@pytest.mark.parametrize("named", [False, True])
def test_a_request_is_refused_if_the_live_release_has_changed_since(local, command, named):
    good, bad = release_all(local.config, 1, 2)
    requested = datetime.now(UTC)
    [fixed] = release_all(local.config, 3)
    before = local.listing()
    with pytest.raises(ColdchainError, match=f"live release changed from {bad} to {fixed} after"):
        command(local.config, good if named else None, requested)
    assert local.listing() == before


def test_a_second_click_does_not_go_further_back(local):
    _, second, _ = release_all(local.config, 1, 2, 3)
    requested = datetime.now(UTC)
    assert rollback(local.config, None, requested).release == second
    with pytest.raises(ColdchainError, match="live release changed"):
        rollback(local.config, None, requested)


def test_promote_does_not_take_a_release_that_came_after_the_request(local):
    config = manual(local.config)
    [seen], requested = release_all(config, 1), datetime.now(UTC)
    release_all(config, 2)
    with pytest.raises(ColdchainError, match=f"newest release changed from {seen}"):
        promote(config, None, requested)
    assert promote(config, seen, requested).release == seen


def test_a_command_that_waited_for_a_publishers_lock_does_not_undo_its_release(local, monkeypatch):
    release_all(local.config, 1, 2)
    waiting, published, exclusive = threading.Event(), threading.Event(), Folder.exclusive

    def behind_the_publisher(folder):
        if not waiting.is_set():
            waiting.set()
            published.wait(60)
        return exclusive(folder)

    monkeypatch.setattr(Folder, "exclusive", behind_the_publisher)
    with ThreadPoolExecutor(1) as thread:
        rolling_back = thread.submit(rollback, local.config)
        waiting.wait(60)
        [fixed] = release_all(local.config, 3)
        published.set()
    assert ("live release changed" in str(rolling_back.exception()), local.live) == (True, fixed)


@pytest.mark.parametrize("carried_out", [False, True])
def test_a_503_at_any_write_or_read_is_retried_and_goes_back_just_once(bucket, gcs, carried_out):
    config = bucket.patient
    _, second, third = release_all(config, 1, 2, 3)

    def once(words, method):
        def fail(request):
            if request.method == method and words in f"{request.uploads} {request.path}":
                gcs.fault = lambda request: None
                if carried_out:
                    gcs.answer(request)
                return google_error(503, "backendError")
            return None

        gcs.fault = fail

    for moment in [("history.json", "POST"), ("latest.json", "POST"), ("manifest.json", "GET")]:
        once(*moment)
        moved = rollback(config)
        assert (moved.before, moved.release, bucket.live) == (third, second, second)
        once(*moment)
        assert promote(config).release == bucket.live == third
    once("shard1.bin", "GET")
    assert verify(config) == (third, [])
    assert len(overview(config).events) == 3 + 6
