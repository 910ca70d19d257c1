import json
import random
from pathlib import Path

import pytest
from operations.candidates import candidate, release_all
from operations.loopback import google_error
from typer.testing import CliRunner

from coldchain.cli import app
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.releases.operating import overview, promote, rollback, verify
from coldchain.releases.publishing import publish


def test_a_rollback_holds_until_promote(place):
    first, second = release_all(place.config, 1, 2)
    moved = rollback(place.config)
    assert (moved.release, moved.before, moved.held, place.live) == (first, second, True, first)
    assert publish(place.config, candidate(2)).status == "held"
    third = publish(place.config, candidate(3))
    assert (third.status, place.live) == ("held", first)
    assert verify(place.config, third.release) == (third.release, [])
    assert (promote(place.config).held, place.live) == (False, third.release)
    assert publish(place.config, candidate(3)).status == "unchanged"
    assert rollback(place.config).release == first  # what was live before, not what was published before
    promote(place.config, second[:8].upper())
    assert place.live == second
    assert publish(place.config, candidate(4)).status == "released"


def test_repeated_rollbacks_go_further_back(local):
    first, second, third = release_all(local.config, 1, 2, 3)
    assert [rollback(local.config).release for _ in range(2)] == [second, first]
    with pytest.raises(ColdchainError, match=f"No release was live before {first}"):
        rollback(local.config)
    assert promote(local.config).release == third


def test_any_sequence_of_commands_agrees_with_a_stack(memory):
    choose = random.Random(0).choice
    ids = release_all(memory.config, 0, 1, 2)
    stack, held, newest = list(ids), False, ids[2]
    for _ in range(60):
        command, version = choose(["run", "run", "rollback", "promote"]), choose(range(3))
        if command == "run":
            newest = ids[version]
            status = "unchanged" if newest == stack[-1] else "held" if held else "released"
            assert publish(memory.config, candidate(version)).status == status
        elif command == "promote":
            held = promote(memory.config).held
        elif len(stack) > 1:
            held = rollback(memory.config).held
            stack.pop()
        if not held and command != "rollback" and stack[-1] != newest:
            stack.append(newest)
        assert memory.live == stack[-1]


@pytest.mark.parametrize("path", ["web/shard0.bin", "manifest.json"])
def test_a_damaged_release_never_goes_live(place, path):
    first, second = release_all(place.config, 1, 2)
    place.write(f"{first}/{path}", bytes(1000))
    before = place.listing()
    for move in (lambda: rollback(place.config), lambda: promote(place.config, first)):
        with pytest.raises(ColdchainError, match=f"(?s){first} .* is damaged.*{path}"):
            move()
    assert (place.live, place.listing()) == (second, before)


def test_unknown_releases_and_empty_destinations_are_refused(local):
    with pytest.raises(ColdchainError, match="Nothing is published"):
        rollback(local.config)
    assert not Path(local.to).exists()
    [release] = release_all(local.config, 1)
    with pytest.raises(ConfigError, match=f"names no release. Choose from: {release}"):
        promote(local.config, "../other")


def test_a_damaged_history_does_not_end_a_hold_unnoticed(local):
    first, _ = release_all(local.config, 1, 2)
    rollback(local.config)
    local.write("history.json", b"{")
    with pytest.raises(ColdchainError, match=r"history\.json is damaged"):
        publish(local.config, candidate(3))
    assert local.live == first
    local.delete("history.json")
    assert publish(local.config, candidate(3)).status == "released"
    assert rollback(local.config).release == first


def stopped_before_the_pointer(gcs, command):
    gcs.fault = lambda request: str(request.uploads).endswith("latest.json") and google_error(403, "forbidden")
    with pytest.raises(ColdchainError, match="Forbidden"):
        command()
    gcs.fault = lambda request: None


def test_a_release_that_never_reached_the_pointer_was_never_live(bucket, gcs):
    first, second = release_all(bucket.config, 1, 2)
    stopped_before_the_pointer(gcs, lambda: publish(bucket.config, candidate(3)))
    assert bucket.live == second
    release_all(bucket.config, 4)
    assert [rollback(bucket.config).release for _ in range(2)] == [second, first]


@pytest.mark.parametrize("then", [rollback, lambda config: publish(config, candidate(3))])
def test_a_rollback_cut_short_is_finished_by_the_next_command(bucket, gcs, then):
    _, second, _ = release_all(bucket.config, 1, 2, 3)
    stopped_before_the_pointer(gcs, lambda: rollback(bucket.config))
    then(bucket.config)
    assert (bucket.live, overview(bucket.config).held) == (second, True)


@pytest.mark.parametrize("moment", ["history.json", "latest.json"])
def test_a_rollback_during_a_run_is_not_lost(bucket, gcs, moment):
    first, _ = release_all(bucket.config, 1, 2)

    def overtake(request):
        if str(request.uploads).endswith(moment):
            gcs.fault = lambda request: None
            rollback(bucket.config)

    gcs.fault = overtake
    assert publish(bucket.config, candidate(3)).status == "held"
    assert (bucket.live, overview(bucket.config).held) == (first, True)


def test_verify_names_every_fault(place):
    [release] = release_all(place.config, 1)
    place.delete(f"{release}/web/shard0.bin")
    for path in ("web/shard1.bin", "report.html", "web/stray"):
        place.write(f"{release}/{path}", bytes(1000))
    assert verify(place.config)[1] == [
        "web/shard0.bin is missing.",
        "web/shard1.bin has changed.",
        "report.html has changed.",
        "web/stray is not part of the release.",
    ]


def test_the_commands(local, tmp_path):
    file = tmp_path / "model.yaml"
    file.write_text("name: model\nsource: {model: a.b:c}\ninputs: {x: {shape: [1]}}\ntargets: {web: {format: tfjs}}\n")

    def run(command, *more):
        arguments = [command, str(file), *more, "--set", f"publish.to={local.to}"]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    assert "Nothing is published" in run("releases")
    first, second = release_all(local.config, 1, 2)
    assert run("rollback").startswith(f"model: {first} is live, in place of {second}. Later runs upload but")
    rows = [line for line in run("releases").splitlines() if " web " in line]
    assert [(row.split()[0], "live, held" in row) for row in rows] == [(second, False), (first, True)]
    events = json.loads(run("releases", "--json"))["events"]
    assert [event["action"] for event in events] == ["released", "released", "rollback"]
    assert run("promote") == f"model: {second} is live, in place of {first}. Later runs go live.\n"
    assert run("verify") == f"Release {second} is whole.\n"
    local.delete(f"{first}/web/model.json")
    with pytest.raises(ColdchainError, match=r"web/model\.json is missing"):
        run("verify", first)
