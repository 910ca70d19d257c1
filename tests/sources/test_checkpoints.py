import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import flax.serialization
import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

from coldchain.core.errors import ColdchainError
from coldchain.sources import fetching
from coldchain.sources.checkpoints import read_tree
from coldchain.sources.checkpoints.tensors import Tensor, map_leaves

RANDOM = np.random.default_rng(0)
W, B = RANDOM.standard_normal((3, 4), np.float32), RANDOM.standard_normal(4, np.float32).astype(ml_dtypes.bfloat16)
TREE = {"layer": {"w": W, "b": B}}


def load(path, step=None):
    with fetching.opened(fetching.fetch(str(path), fetching.fingerprint(str(path), step), step)) as found:
        return map_leaves(lambda leaf: leaf.read() if isinstance(leaf, Tensor) else leaf, read_tree(found))


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def save_orbax(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)


def save_sharded(path):
    path.mkdir()
    save_file({"layer.w": W}, path / "one.safetensors")
    save_file({"layer.b": B}, path / "two.safetensors")
    index = {"metadata": {}, "weight_map": {"layer.w": "one.safetensors", "layer.b": "two.safetensors"}}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))


def save_npz(path, save=np.savez):
    with path.open("wb") as file:
        save(file, **{"layer/w": np.asfortranarray(W), "layer/b": B})


FILES = {
    "msgpack": (lambda path: path.write_bytes(flax.serialization.to_bytes(TREE)), TREE),
    "safetensors": (lambda path: save_file({"layer.w": W, "layer.b": B}, path), {"layer.w": W, "layer.b": B}),
    "npz": (save_npz, TREE),
    "compressed npz": (lambda path: save_npz(path, np.savez_compressed), TREE),
}
FOLDERS = {
    "shards": (save_sharded, {"layer.w": W, "layer.b": B}),
    "orbax": (lambda path: save_orbax(path, TREE), TREE),
    "orbax zarr3": (lambda path: save_orbax(path, TREE, use_ocdbt=False, use_zarr3=True), TREE),
    "orbax v1": (lambda path: ocp.v1.save(path, TREE), TREE),
}


@pytest.mark.parametrize("kind", FILES | FOLDERS)
def test_formats_are_recognised_by_content(kind, tmp_path):
    save, want = (FILES | FOLDERS)[kind]
    save(tmp_path / "weights.bin")
    assert_same(load(tmp_path / "weights.bin"), want)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_anywhere_is_an_error(kind, tmp_path):
    FILES[kind][0](tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    for length in range(0, len(data), 7):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ColdchainError, match=r"truncated|known format"):
            load(tmp_path / "cut")


def random_tree(random, depth):
    if depth and random.random() < 0.7:
        children = [random_tree(random, depth - 1) for _ in range(random.choice([0, 1, 3, 17]))]
        return children if random.random() < 0.3 else {f"k{index}é": child for index, child in enumerate(children)}
    shape = random.choice([0, 1, 2, 9, 70], random.integers(3))
    array = random.integers(0, 9, shape).astype(random.choice(["float32", "float16", "int64", "bool", "uint8"]))
    whole = int(random.integers(-(2**62), 2**62) >> random.integers(63))
    return [array, array, np.float32(0.5), whole, 0.25, "text" * random.integers(99), None, True, 1j][
        random.integers(9)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_msgpack_reads_as_flax_reads_it_chunks_included(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 1000)
    data = flax.serialization.msgpack_serialize(
        {"root": random_tree(np.random.default_rng(seed), 3), "big": np.arange(999.0)}
    )
    (tmp_path / "c").write_bytes(data)
    assert_same(load(tmp_path / "c"), flax.serialization.msgpack_restore(data))


def test_listing_a_tree_reads_no_tensor(tmp_path):
    (tmp_path / "c").write_bytes(flax.serialization.to_bytes({"big": np.ones(5_000_000, np.float32)}))
    tracemalloc.start()
    tree = read_tree(tmp_path / "c")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tree["big"].nbytes == 20_000_000
    assert peak < 2_000_000


def test_orbax_keeps_lists_in_order_and_plain_values_as_saved(tmp_path):
    tree = {"layers": [np.full(1, n) for n in range(12)], "step": 7, "rate": 0.5, "name": "run", "none": None, "e": {}}
    save_orbax(tmp_path / "c", tree)
    assert_same(load(tmp_path / "c"), tree)


def test_orbax_sharded_over_devices_restores_whole(tmp_path):
    script = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(4, 2), ("a", "b"))
w = jax.device_put(np.arange(48.0, dtype="float32").reshape(8, 6), jax.NamedSharding(mesh, jax.P("a", "b")))
ocp.PyTreeCheckpointer().save(sys.argv[1], {"w": w})
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "c"], check=True, timeout=300)
    assert_same(load(tmp_path / "c"), {"w": np.arange(48, dtype="float32").reshape(8, 6)})


def test_a_lost_orbax_chunk_is_an_error_and_not_zeros(tmp_path):
    save_orbax(tmp_path / "c", TREE, use_ocdbt=False)
    (tmp_path / "c/layer.w/0.0").unlink()
    with pytest.raises(ColdchainError, match="damaged: layer/w"):
        load(tmp_path / "c")


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with ocp.CheckpointManager(folder) as manager:
        for step in (2, 9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    return folder


def test_a_manager_gives_its_highest_finished_step(steps, tmp_path):
    run = shutil.copytree(steps, tmp_path / "run")
    shutil.copytree(run / "2", run / "30.orbax-checkpoint-tmp-17")
    shutil.copytree(run / "2", run / "20", ignore=shutil.ignore_patterns("commit_success.txt"))
    (run / "40").mkdir()
    assert load(run)["w"][0] == 10
    assert load(run, step=9)["w"][0] == 9
    assert load(run / "9")["w"][0] == load(run / "9/default")["w"][0] == 9
    with pytest.raises(ColdchainError, match=r"Step 20 of run is unfinished"):
        load(run, step=20)
    with pytest.raises(ColdchainError, match=r"Step 3 of run is not there.*2, 9, 10"):
        load(run, step=3)
    with pytest.raises(ColdchainError, match="unfinished"):
        load(run / "30.orbax-checkpoint-tmp-17")


def test_named_orbax_items_are_part_of_the_tree(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(state=ocp.args.StandardSave(TREE), notes=ocp.args.JsonSave({"a": 1})))
    assert_same(load(tmp_path), {"state": TREE})


@pytest.mark.parametrize("with_orbax", [False, True])
def test_flax_checkpoint_folders_go_by_number(with_orbax, tmp_path):
    from flax.training import checkpoints

    with flax.config.temp_flip_flag("use_orbax_checkpointing", with_orbax):
        for step in (9, 10):
            checkpoints.save_checkpoint(tmp_path, {"w": np.full(2, step)}, step, keep=2)
    assert load(tmp_path)["w"][0] == 10


def test_a_folder_with_several_checkpoints_lists_them(tmp_path):
    (tmp_path / "config.json").write_text('{"width": 3}')
    (tmp_path / "events.out.tfevents.17.host-1").write_bytes(b"\x85\xa3 looks like msgpack at first")
    FILES["msgpack"][0](tmp_path / "a.msgpack")
    assert_same(load(tmp_path), TREE)
    FILES["safetensors"][0](tmp_path / "b.safetensors")
    with pytest.raises(ColdchainError, match=r"a\.msgpack, b\.safetensors"):
        load(tmp_path)


def save_torch_style(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(TREE))


@pytest.mark.parametrize(
    "save",
    [
        *(lambda file, protocol=protocol: pickle.dump(TREE, file, protocol) for protocol in range(6)),
        lambda file: np.save(file, TREE),
        lambda file: np.savez(file, **TREE),
        save_torch_style,
    ],
)
def test_pickle_is_refused_with_how_to_save_again(save, tmp_path):
    with (tmp_path / "c").open("wb") as file:
        save(file)
    with pytest.raises(ColdchainError, match=r"is a pickle.*to_bytes"):
        load(tmp_path / "c")


def test_an_index_names_its_missing_shard_and_stays_in_its_folder(tmp_path):
    save_sharded(tmp_path / "c")
    (tmp_path / "c/two.safetensors").rename(tmp_path / "two.safetensors")
    with pytest.raises(ColdchainError, match=r"two\.safetensors, which is missing"):
        load(tmp_path / "c")
    index = tmp_path / "c/model.safetensors.index.json"
    index.write_text(index.read_text().replace("two", "../two"))
    with pytest.raises(ColdchainError, match="outside its folder"):
        load(tmp_path / "c")


@pytest.mark.parametrize(
    ("prefix", "steps"), [("ckpt", (99, 100)), ("checkpoint_", (1.25, 1.5)), ("checkpoint_", (-2, 1e-05, 0.1))]
)
def test_flax_steps_may_have_any_prefix_and_any_number(tmp_path, prefix, steps):
    for step in steps:
        (tmp_path / f"{prefix}{step}").write_bytes(flax.serialization.to_bytes({"w": np.full(2, step)}))
    assert load(tmp_path)["w"][0] == steps[-1]


def test_orbax_keys_may_have_slashes(tmp_path):
    tree = {"mlp/~/linear": {"w": W}, "data/set": "text"}
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", tree)
    assert_same(load(tmp_path / "saved"), tree)


def test_an_item_that_orbax_is_deleting_is_not_read(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(kept=ocp.args.StandardSave(TREE), old=ocp.args.StandardSave(TREE)))
    (tmp_path / "1/_CHECKPOINT_DELETION").write_text(json.dumps({"checkpointable_name": "old"}))
    assert_same(load(tmp_path), {"kept": TREE})
    with pytest.raises(ColdchainError, match="marked the item old as deleted"):
        load(tmp_path / "1/old")


def test_a_pretrained_folder_gives_its_flax_weights_first(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"w": W}, tmp_path / "model.safetensors")
    (tmp_path / "flax_model-00001-of-00001.msgpack").write_bytes(flax.serialization.to_bytes(TREE))
    places = dict.fromkeys(["layer/b", "layer/w"], "flax_model-00001-of-00001.msgpack")
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(load(tmp_path), {"layer/b": B, "layer/w": W})


@pytest.mark.parametrize(
    ("code", "dtype"),
    [("F8_E4M3FNUZ", "float8_e4m3fnuz"), ("F8_E5M2FNUZ", "float8_e5m2fnuz"), ("F8_E8M0", "float8_e8m0fnu")],
)
def test_float8_weights_are_widened(project, code, dtype):
    weights = np.array([0.5, 2, 8]).astype(getattr(ml_dtypes, dtype))
    header = json.dumps({"w": {"dtype": code, "shape": [3], "data_offsets": [0, 3]}}).encode()
    (project.folder / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + weights.tobytes())
    project.write("def f(weights, x):\n    return x * weights['w'].astype('float32')")
    project.trace({"checkpoint": "w.safetensors"}, inputs={"x": {"shape": [3]}})
    answers = [outputs["output"] / inputs["x"] for inputs, outputs in project.answers()]
    np.testing.assert_allclose(answers[0], [0.5, 2, 8], rtol=1e-6)
