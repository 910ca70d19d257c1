"""Run JAX's primitive harnesses in the real runtimes. Exits with 1 if any is wrong, or fails without a refusal."""

import argparse
import os
import sys
from pathlib import Path

from conformance import results
from conformance.results import RUNTIMES
from conformance.worker import Worker

BATCH = 24


def main() -> int:
    parser = argparse.ArgumentParser("python -m conformance", description=__doc__)
    parser.add_argument("--runtime", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression, sought in group/name")
    parser.add_argument("--cache", type=Path, default=Path("out/conformance"), help="keeps JAX's answers")
    parser.add_argument("--results", type=Path, default=Path("out/conformance/results.jsonl"))
    parser.add_argument("--resume", action="store_true", help="keep the results so far, and run the rest")
    options = parser.parse_args()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.open("a" if options.resume else "w").close()

    worker, found = Worker(), results.read(options.results)
    names = worker.call("names", options.only)
    if not names:
        parser.error(f"no harness matches {options.only}")
    done = {(result.harness, result.runtime) for result in found}
    names = [name for name in names if any((name, runtime) not in done for runtime in options.runtime)]
    for start in range(0, len(names), BATCH):
        batch = worker.run(names[start : start + BATCH], options.runtime, options.cache)
        batch = [result for result in batch if (result.harness, result.runtime) not in done]
        results.append(options.results, batch)
        found += batch
        for result in batch:
            if result.outcome in ("failed", "wrong"):
                print(f"{result.outcome} on {result.runtime}: {result.harness}: {result.detail}", flush=True)
    worker.pool.shutdown()
    print(results.table(found))
    return int(any(result.outcome in ("failed", "wrong") for result in found))


if __name__ == "__main__":
    sys.exit(main())
