"""A trainer's folder: its result at the root, and steps below."""

import pickle

import numpy as np
import pytest
from flax.serialization import msgpack_serialize
from safetensors.numpy import save_file

from coldchain.core.errors import ColdchainError
from coldchain.sources import fetching


def chosen(folder, names, step=None):
    for name in names:
        file, tree = folder / name, {"w": np.ones(4, np.float32)}
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".safetensors":
            save_file(tree, file)
        elif file.suffix == ".npz":
            np.savez(file, **tree)
        elif file.suffix == ".json":
            file.write_text('{"weight_map": {"w": "part-1-of-1.safetensors"}}' if "index" in name else "{}")
        else:
            file.write_bytes(pickle.dumps({}) if file.suffix == ".bin" else msgpack_serialize(tree))
    return fetching.fetch(str(folder), fetching.fingerprint(str(folder), step), step).chosen


STEPS = ["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors"]
CLUTTER = ["config.json", "training_args.bin", "optimizer.msgpack", "examples.npz", "runs-1.log/events.bin"]


@pytest.mark.parametrize(
    "final",
    [
        ["model.safetensors"],
        ["flax_model.msgpack"],
        ["weights.npz"],
        ["final"],
        ["model.safetensors.index.json", "part-1-of-1.safetensors"],
    ],
)
def test_final_weights_beat_the_steps(tmp_path, final):
    assert chosen(tmp_path, [*STEPS, *CLUTTER, *final]) == final[0]
    assert chosen(tmp_path, [], step=500) == STEPS[0]


def test_other_files_at_the_root_do_not(tmp_path):
    assert chosen(tmp_path, [*STEPS, *CLUTTER, "pytorch_model.bin"]) == STEPS[1]


def test_they_beat_several_series_and_steps_that_are_files(tmp_path):
    assert chosen(tmp_path, ["checkpoint_9", "epoch-2/net.npz", "net.npz"]) == "net.npz"


def test_two_at_the_root_are_ambiguous(tmp_path):
    with pytest.raises(ColdchainError, match="several checkpoints"):
        chosen(tmp_path, [*STEPS, "model.safetensors", "ema.safetensors"])
