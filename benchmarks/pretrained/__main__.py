"""Release each model at 8 bits with nothing else configured, and measure it on inputs that the run never saw.

    python -m benchmarks.pretrained [NAME...] [--format tflite]

Whisper's inputs need the program espeak-ng.
"""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import coldchain
from benchmarks.pretrained.catalog import CATALOG, Pretrained
from benchmarks.stock.models import started
from coldchain.store.arrays import Arrays
from coldchain.validation.measure import measure

MODES = {"tflite": ("dynamic", "litert"), "tfjs": ("uint8", "wasm")}
SHRINK = 3.6
UNSEEN = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CATALOG))
    parser.add_argument("--format", choices=list(MODES), action="append")
    arguments, missed = parser.parse_args(), False
    print("| Model | Format | MB | Smaller | Met | Seconds | Unseen error | Unseen KL |\n" + "|---" * 8 + "|")
    for name in arguments.names or CATALOG:
        calls = CATALOG[name].some(UNSEEN, seed=1)
        answers = _source_answers(CATALOG[name], calls)
        for format in arguments.format or MODES:
            missed |= not _row(name, format, calls, answers)
    sys.exit(missed)


def _source_answers(model: Pretrained, calls: list[Arrays]) -> list[Arrays]:
    file, _, name = model.function.rpartition(":")
    function = jax.jit(runpy.run_path(file)[name])
    weights = jax.device_put(load_file(hf_hub_download(model.repository, "model.safetensors")))
    answers = (jax.device_get(function(weights, *call.values())) for call in calls)
    return [answer if isinstance(answer, dict) else {"output": answer} for answer in answers]


def _row(name: str, format: str, calls: list[Arrays], answers: list[Arrays]) -> bool:
    mode, runtime = MODES[format]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        target: dict[str, Any] = {"format": format, "quantize": mode}
        config = CATALOG[name].config(name, folder) | {"targets": {"model": target}, "publish": {"to": temporary}}
        (folder / "config.yaml").write_text(json.dumps(config))
        began = time.perf_counter()
        outcome = coldchain.run(folder / "config.yaml")
        seconds, release = time.perf_counter() - began, folder / name / str(outcome.release)
        manifest = json.loads((release / "manifest.json").read_text())
        with started(runtime) as model:
            model.load(release / "model")
            got = [model(**call) for call in calls]
    summary = outcome.targets[0]
    unseen = [
        measure([np.asarray(one[each.output]) for one in got], [one[each.output] for one in answers], each.meaning)
        for each in summary.outputs
    ]
    shrink, kl = manifest["source"]["weight_bytes"] / summary.size, unseen[0].kl
    figures = f"{summary.size / 1e6:.1f} | {shrink:.2f}x | {'yes' if shrink >= SHRINK else 'no'} | {seconds:.0f}"
    print(
        f"| {name} | {format} | {figures} | {max(each.error for each in unseen):.3f} | {f'{kl:.4f}' if kl else ''} |",
        flush=True,
    )
    return bool(shrink >= SHRINK)


if __name__ == "__main__":
    main()
