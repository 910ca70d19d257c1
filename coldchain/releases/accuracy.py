"""Compare a candidate's accuracy with the live release's.

The live files are run on today's examples. What their manifest records may be of other examples, or of none.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from coldchain.config.schema import Config
from coldchain.core import versions
from coldchain.core.records import Baseline, Candidate, Files, Record, Validated, Verdict
from coldchain.releases import contents, destinations
from coldchain.releases.history import as_served, read_history, read_pointer
from coldchain.releases.manifest import Manifest, Target
from coldchain.sources.examples import fixing
from coldchain.sources.sizes import Sizes
from coldchain.store import cache
from coldchain.targets.registry import FORMATS
from coldchain.validation.trials import TargetTester
from coldchain.workers.pool import WorkerPool

LEAST_TOLERANCE = 0.02


class Live(NamedTuple):
    release: str | None
    manifest: Manifest | None
    files: dict[str, Files]  # by target, of those that differ from the candidate's and are whole


class Tally(Record):
    correct: int = 0
    rows: int = 0
    failure: str | None = None

    def __str__(self) -> str:
        return f"{self.correct} of {self.rows} rows ({self.correct / self.rows:.1%})"


def compared_with_live(pool: WorkerPool, config: Config, candidate: Candidate) -> Candidate:
    """The candidate with a `live` verdict for each target that would take the place of another."""
    live = pool.call("plain", fetch_live, config, candidate)
    targets, failures = dict(candidate.targets), []
    for name, old_name, entry in _comparisons(live, candidate):
        assert live.manifest and config.publish
        both = targets[name].sizes | live.manifest.targets[old_name].sizes
        now = _tally(pool, config, candidate, entry, targets[name], targets[name].artifact.files, both)
        was = _tally(pool, config, candidate, entry, live.manifest.targets[old_name], live.files[old_name], both)
        if failure := now.failure or was.failure or (was.rows != now.rows and "Its answers do not fit the labels."):
            failures.append(f"The accuracy of `{name}` could not be compared with the live release's. {failure}")
        elif now.rows:
            verdict = judge(entry, now, was, live.manifest.release, config.publish.max_accuracy_drop)
            targets[name] = targets[name].model_copy(update={"verdicts": [*targets[name].verdicts, verdict]})
    baseline = Baseline(release=live.release, failures=failures)
    return candidate.model_copy(update={"targets": targets, "baseline": baseline})


def judge(entry: str, now: Tally, was: Tally, live: str, allowed: float | None) -> Verdict:
    tolerance = default_tolerance(was) if allowed is None else allowed
    measured = f"In {entry} it is right on {now}, and the live release, {live}, on {was}"
    if (was.correct - now.correct) / now.rows <= tolerance:
        return Verdict(gate="live", passed=True, detail=f"{measured}.")
    fix = "Check the checkpoint and `quantize`, or raise publish.max_accuracy_drop if the drop is meant."
    return Verdict(gate="live", passed=False, detail=f"{measured}: a drop of over {tolerance:.1%}. {fix}")


def default_tolerance(was: Tally) -> float:
    """Two standard errors of the live accuracy (Agresti and Coull's, which is not zero at 100%), if that is more."""
    share = (was.correct + 2) / (was.rows + 4)
    return max(LEAST_TOLERANCE, 2 * math.sqrt(share * (1 - share) / (was.rows + 4)))


def fetch_live(config: Config, candidate: Candidate) -> Live:
    with destinations.opened(config) as destination:
        release = as_served(read_history(destination)[0], read_pointer(destination)[0]).live
        manifest = contents.manifest_if_sound(destination, release)
        if manifest is None:
            return Live(release, None, {})
        files = {}
        for name, old_name in _counterparts(manifest, candidate).items():
            digests = {path: blob.digest for path, blob in candidate.targets[name].artifact.files.items()}
            same = digests == {path: file.sha256 for path, file in manifest.targets[old_name].files.items()}
            if not same and (retrieved := contents.retrieve(destination, manifest, old_name)):
                files[old_name] = retrieved
    return Live(release, manifest, files)


def _counterparts(live: Manifest, candidate: Candidate) -> dict[str, str]:
    """Targets of one name, or else the first of each release."""
    shared = {name: name for name in candidate.targets if name in live.targets}
    return shared or {next(iter(candidate.targets)): next(iter(live.targets))}


def _comparisons(live: Live, candidate: Candidate) -> Iterator[tuple[str, str, str]]:
    """Each entry point is judged alone, so that one with many examples does not hide another."""
    if live.manifest is None:
        return
    labelled = dict.fromkeys(example.entry for example in candidate.traced.examples if example.labels)
    for name, old_name in _counterparts(live.manifest, candidate).items():
        for entry in labelled:
            old, new = live.manifest.signatures.get(entry), candidate.traced.signatures[entry]
            if old_name in live.files and old and old.inputs.keys() == new.inputs.keys():
                yield name, old_name, entry


def _tally(
    pool: WorkerPool,
    config: Config,
    candidate: Candidate,
    entry: str,
    judged: Validated | Target,
    files: Files,
    sizes: Sizes,
) -> Tally:
    """Where either release fixes a dimension, both are asked at that size, and so on the same rows."""
    format, (traced, reference) = judged.format, (candidate.traced, candidate.reference)
    if sizes:
        traced, reference = pool.call("plain", fixing.labelled, traced, reference, sizes | judged.sizes)
    target = FORMATS[format].options(format=format)
    tester = TargetTester(pool, target, traced, reference, "plain", config.meanings)
    tester.cases = [case for case in tester.cases if case.example.entry == entry and case.example.labels]
    if not tester.cases:
        return Tally(failure=f"No labelled example has the sizes {sizes}.")
    runtime = judged.measurements[0].runtime  # where these files are known to run
    key = (versions.fingerprint(), format, runtime, files, tester.standard)
    if tally := cache.lookup(key, Tally):
        return tally
    seen = tester.observe(files, runtime)
    if not seen.ran:
        return Tally(failure=seen.failure or "It ran out of memory.")
    tally = Tally(
        correct=sum(score.correct for score in seen.scores), rows=sum(score.labelled for score in seen.scores)
    )
    cache.save(key, tally)
    return tally
