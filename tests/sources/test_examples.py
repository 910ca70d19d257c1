import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Signature, TensorSpec
from coldchain.sources import names
from coldchain.sources.examples import collect
from coldchain.store.arrays import read_arrays


def spec(*shape, dtype="float32"):
    return {"shape": list(shape), "dtype": dtype}


def collected(project, inputs, output=(1,), **options):
    config = project.config(inputs=inputs, **options)
    leaves = [TensorSpec(dtype=leaf.dtype, shape=leaf.shape) for _, leaf in names.walk(config.inputs)]
    specs = dict(zip(names.input_paths(config.inputs), leaves, strict=True))
    outputs = {"output": TensorSpec(dtype="float32", shape=output)}
    return collect(config, {"serving_default": Signature(inputs=specs, outputs=outputs)})


def arrays(examples, name="x", origin="given"):
    return [read_arrays(example.inputs)[name] for example in examples if example.origin == origin]


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "given", "count"),
    [
        ((1, 3), (5, 3), 5),
        ((2, 3), (6, 3), 3),
        ((2, 3), (2, 3), 1),
        ((), (4,), 4),
        ((), (), 1),
        ((2, 3), (4, 2, 3), 4),
        ((3,), (6,), 2),
    ],
)
def test_examples_are_concatenated_along_the_first_axis(project, shape, given, count):
    data = counting(*given) if given else np.float32(7)
    found = arrays(collected(project, {"x": spec(*shape)}, examples=project.examples(x=data)))
    np.testing.assert_array_equal(np.stack(found), np.reshape(data, (count, *shape)), strict=True)


@pytest.mark.parametrize("rows", [1, 3, 7, 16, 33, 100, 257, 1000])
def test_a_batch_is_cut_into_pieces_with_its_labels(project, rows):
    file = project.examples(x=counting(rows, 2), gain=np.ones(3), y=np.arange(rows))
    inputs = {"x": spec("batch", 2), "gain": spec(3)}
    examples = collected(project, inputs, ("batch", 5), examples=file, labels="y")
    pieces = arrays(examples)
    np.testing.assert_array_equal(np.concatenate(pieces), counting(rows, 2))
    assert all(min(rows, 4) <= len(piece) <= 32 for piece in pieces)
    assert len(pieces) >= min(8, rows // 4)
    for piece, example in zip(pieces, examples, strict=False):
        np.testing.assert_array_equal(read_arrays(example.labels)["labels"], piece[:, 0] / 2)
    assert len({len(read_arrays(example.inputs)["x"]) for example in examples}) >= 2
    held = [example.held_out for example in examples[: len(pieces)]]
    assert sum(held) == (len(pieces) // 4)
    assert not held[0] and not held[-1]  # the smallest and the largest value


def test_a_first_axis_that_the_outputs_lack_is_not_cut(project):
    examples = collected(project, {"x": spec("length", 2)}, (2,), examples=project.examples(x=counting(64, 2)))
    assert [array.shape for array in arrays(examples)] == [(64, 2)]


def test_crops_and_pieces_respect_the_constraints(project):
    inputs = {"x": spec("batch", "height", "width"), "mask": spec("batch", "total")}
    constraints = ["mod(batch, 3) == 0", "mod(height, 8) == 0", "width >= 10", "total == width + 1"]
    file = project.examples(x=counting(42, 16, 10), mask=counting(42, 11))
    examples = collected(project, inputs, ("batch",), examples=file, constraints=constraints)
    assert {len(piece) % 3 for piece in arrays(examples)} == {0}
    (cropped,), (mask,) = arrays(examples, "x", "cropped"), arrays(examples, "mask", "cropped")
    assert (cropped.shape, mask.shape) == ((3, 8, 13), (3, 14))
    np.testing.assert_array_equal(cropped[..., :10], counting(42, 16, 10)[:3, :8])
    with pytest.raises(ColdchainError, match=r"height = 16, but the model needs `height <= 8`"):
        collected(project, inputs, examples=file, constraints=["height <= 8"])


def test_files_of_several_sizes_need_no_crop(project):
    np.save(project.folder / "long.npy", counting(1, 9))
    files = [project.examples(x=counting(2, 5)), "long.npy"]
    examples = collected(project, {"x": spec(1, "length")}, examples=files)
    assert [array.shape for array in arrays(examples)] == [(1, 5), (1, 5), (1, 9)]
    assert {example.origin for example in examples} == {"given"}


@pytest.mark.parametrize(
    "given",
    [
        np.float32([[0, 0]]),
        np.float32([[1, 5]]),
        np.int32([[4, 9, 2, 0]]),
        np.int32([[3]]),
        np.uint8([[0]]),
        np.ones((1, 2), bool),
    ],
)
def test_a_lone_example_gets_a_different_probe(project, given):
    inputs = {"x": spec(*given.shape, dtype=given.dtype.name)}
    (probe,) = arrays(
        collected(project, inputs, examples=project.examples(x=np.concatenate([given, given]))), "x", "probe"
    )
    assert (probe.shape, probe.dtype) == (given.shape, given.dtype)
    assert not np.array_equal(probe, given)
    assert probe.min() >= 0 and probe.max() <= max(given.max(), 1)


def test_without_examples_floats_are_seeded_and_integers_refused(project):
    first, again = (collected(project, {"x": spec("batch", "length")}, constraints=["length <= 9"]) for _ in range(2))
    assert first == again
    assert [example.origin for example in first] == ["random"] * 8 + ["cropped"]
    assert arrays(first, origin="random")[0].shape == (4, 9)
    with pytest.raises(ColdchainError, match=r"'x' of serving_default is int32.*real examples"):
        collected(project, {"x": spec(1, dtype="int32")})


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([0.1, np.inf], "float32"),
        ([3, -(2**31)], "int32"),
        ([2.0, 5.0], "int32"),
        ([0, 1], "bool"),
        (np.array([1, 2], ">f4"), "float32"),
    ],
)
def test_casts_that_lose_nothing_that_matters(project, given, dtype):
    (found,) = arrays(collected(project, {"x": spec(2, dtype=dtype)}, examples=project.examples(x=given)))
    np.testing.assert_array_equal(found, np.array(given, dtype), strict=True)


@pytest.mark.parametrize(
    ("given", "dtype", "words"),
    [
        ({"x": [1e300, 0]}, "float32", "float64 1e.300"),
        ({"x": [2**31, 0]}, "int32", "int64 2147483648"),
        ({"x": [2**24 + 1, 0]}, "float32", "int64 16777217"),
        ({"x": [0.5, 0]}, "int32", "float64 0.5"),
        ({"x": [-1, 0]}, "uint8", "int64 -1"),
        ({"x": ["a", "b"]}, "float32", "holds text"),
        ({"x": np.zeros(3)}, "float32", r"shape \[3\].*shape \[2\]"),
        ({"x": np.zeros((0,))}, "float32", r"shape \[0\]"),
        ({"image": np.zeros(2)}, "float32", "no array named 'x'; it has 'image'"),
        ({"x": np.array([[1], [1, 2]], object)}, "float32", "object array"),
    ],
)
def test_examples_that_do_not_fit_say_why(project, given, dtype, words):
    with pytest.raises(ColdchainError, match=words):
        collected(project, {"x": spec(2, dtype=dtype)}, examples=project.examples(**given))


def test_inputs_must_agree_with_each_other(project):
    file = project.examples(a=counting(2, 3), b=counting(3, 4))
    with pytest.raises(ColdchainError, match="2 for 'a', 3 for 'b'"):
        collected(project, {"a": spec(1, 3), "b": spec(1, 4)}, examples=file)
    with pytest.raises(ColdchainError, match="n is 4 in 'b' but 3 elsewhere"):
        collected(project, {"a": spec(2, "n"), "b": spec(3, "n")}, examples=file)


def test_a_truncated_file_is_an_error(project):
    np.save(project.folder / "x.npy", counting(9, 2))
    for file in (project.folder / "x.npy", project.folder / project.examples(x=counting(9, 2))):
        file.write_bytes(file.read_bytes()[:-9])
        with pytest.raises(ColdchainError, match="truncated"):
            collected(project, {"x": spec(1, 2)}, examples=file.name)


def test_strings_of_unknown_rank_become_bytes(project):
    config = project.config(inputs={"x": spec(1)}, examples=project.examples(x=np.array([["é", ""]])))
    signature = Signature(inputs={"x": TensorSpec(dtype="string", shape=None)}, outputs={})
    (found,) = arrays(collect(config, {"predict": signature}))
    assert found.tolist() == [["é".encode(), b""]]


def test_a_function_may_yield_mappings_tuples_and_nests(project):
    project.write("""
        def calls():
            yield {"pair": {"a": [1.0], "b": jnp.array([2.0])}, "x": [3.0], "y": 1}
            yield ([4.0], [5.0]), [6.0], 0
            yield {"pair_a": [7.0], "pair/b": [8.0], "x": [9.0], "y": 2}

        def broken():
            yield {}["absent"]
    """)
    inputs = {"pair": {"a": spec(1), "b": spec(1)}, "x": spec(1)}
    examples = collected(project, inputs, examples="models.py:calls", labels="y")
    assert np.ravel([list(read_arrays(example.inputs).values()) for example in examples]).tolist() == list(range(1, 10))
    assert [read_arrays(example.labels)["labels"].tolist() for example in examples] == [[1], [0], [2]]
    with pytest.raises(ColdchainError, match=r"KeyError: 'absent'\n.*models\.py:9 in broken"):
        collected(project, inputs, examples="models.py:broken")


def test_images_are_turned_cropped_and_normalised(project):
    (project.folder / "photos").mkdir()
    pixels = np.zeros((4, 12, 3), np.uint8)
    pixels[:, 3:9] = (255, 51, 0)
    Image.fromarray(pixels).save(project.folder / "photos/a.PNG")
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.new("L", (6, 2), 255).save(project.folder / "photos/b.jpg", exif=exif)
    (project.folder / "photos/notes.txt").write_text("not an image")
    options = {"images": "photos", "mean": [0.5, 0.2, 0], "std": [0.5]}
    first, _ = arrays(collected(project, {"x": spec(1, 3, 4, 4)}, examples=[options]))
    np.testing.assert_allclose(first, np.broadcast_to(np.reshape([1, 0, 0], (1, 3, 1, 1)), (1, 3, 4, 4)), atol=1e-6)
    first, second = arrays(collected(project, {"x": spec("h", "w", 3, dtype="uint8")}, examples="photos"))
    np.testing.assert_array_equal(first, pixels, strict=True)
    assert second.shape == (6, 2, 3)


def test_memory_follows_one_example(project):
    file = project.examples(x=np.zeros((100, 50_000), np.float32))
    tracemalloc.start()
    examples = collected(project, {"x": spec(1, 50_000)}, examples=file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(examples) == 101
    assert peak < 5_000_000


def test_only_the_frontend_itself_imports_a_framework():
    script = """
import sys
import coldchain.sources.examples, coldchain.sources.fetching, coldchain.sources.frontends, coldchain.sources.jax
import coldchain.sources.first_config.drafting
sys.exit(bool({"jax", "tensorflow", "flax"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
