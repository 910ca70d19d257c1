import os
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from safetensors.numpy import save_file

from coldchain.core.errors import ColdchainError, ConfigError, TransientError, UnsupportedError
from coldchain.sources.checkpoints import flax_msgpack, tensors

RANDOM = np.random.default_rng(0)
X = {"x": {"shape": [2, 3]}}
CHECKPOINT = {"checkpoint": "weights"}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def save(project, tree):
    (project.folder / "weights").write_bytes(flax.serialization.msgpack_serialize(tree, in_place=True))


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that are read from msgpack files."""
    names = []

    def in_file(*arguments):
        tensor = tensors.in_file(*arguments)
        return tensors.Tensor(
            tensor.name, tensor.dtype, tensor.shape, lambda: names.append(tensor.name) or tensor.read()
        )

    monkeypatch.setattr(flax_msgpack, "in_file", in_file)
    return names


def test_a_function_gets_the_tree_as_saved_and_only_what_it_uses_is_read(project, reads):
    tree = {"z": normal(3, 6000), "a": normal(6000, 2).astype("float64"), "act": "tanh", "step": 3, "none": None}
    tree |= {"bias": normal(2), "opt_state": {"mu": normal(3, 6000)}}
    save(project, tree)
    project.write("""
        @jax.jit
        def shifted(state, x):
            return x + state["bias"]

        def f(v, x):
            assert list(v)[:2] == ["z", "a"] and v["none"] is None
            y = getattr(jnp, v["act"])(x @ v["z"]) @ v["a"] / 100 * v["step"]
            return shifted({key: v[key] for key in ("bias", "opt_state")}, y)
    """)
    traced = project.trace(CHECKPOINT, inputs=X)
    assert sorted(reads) == ["a", "bias", "z"]
    assert traced.weight_bytes == 4 * (5 * 6000 + 2)
    assert project.trace(CHECKPOINT, inputs=X) == traced
    assert len(reads) == 3
    model = project.convert()
    stored = {node.name: node.op for node in model.all_nodes() if node.op in ("Variable", "ImmutableConst")}
    assert stored == {"z": "ImmutableConst", "a": "Variable", "bias": "Variable"}
    inputs, outputs = project.answers()[0]
    want = np.tanh(inputs["x"] @ tree["z"]) @ tree["a"] / 100 * 3 + tree["bias"]
    np.testing.assert_allclose(outputs["output"], want, atol=1e-4)
    np.testing.assert_allclose(support.run_model(model, inputs, "litert")["output"], want, atol=1e-4)


def test_saved_settings_may_steer_python(project):
    save(project, {"w": normal(3), "layers": np.array(2), "order": np.array([2, 0, 1])})
    project.write("""
        def f(v, x):
            return x[:, list(map(int, v["order"]))] * (v["w"] if v["layers"] > 1 else 0)
    """)
    project.trace(CHECKPOINT, inputs=X)
    w = flax.serialization.msgpack_restore((project.folder / "weights").read_bytes())["w"]
    project.assert_computes(lambda x: x[:, [2, 0, 1]] * w)


def test_select_takes_a_subtree_of_nested_or_flat_keys(project):
    project.write("def f(v, x): return x * v['layer.w']")
    save_file({"live.layer.w": np.float32([1]), "ema.layer.w": np.float32([2])}, project.folder / "weights")
    project.trace(CHECKPOINT | {"select": "ema"}, inputs=X)
    project.assert_computes(lambda x: 2 * x)
    save(project, {"runs": [{"layer.w": np.float32([3])}]})
    project.trace(CHECKPOINT | {"select": "runs/0"}, inputs=X)
    project.assert_computes(lambda x: 3 * x)
    with pytest.raises(ColdchainError, match=r"(?s)KeyError: 'layer\.w'.*top-level keys are: runs"):
        project.trace(CHECKPOINT, inputs=X)
    with pytest.raises(ColdchainError, match=r"no 'ema' there\. It has: 0"):
        project.trace(CHECKPOINT | {"select": "ema"}, inputs=X)


@pytest.mark.parametrize(
    ("result", "want"),
    [
        ("x", {"output": 1}),
        ("(x,)", {"output_0": 1}),
        ("[x, None, {'k': 2 * x}]", {"output_0": 1, "output_2_k": 2}),
        ("{'foo': {'bar': x}, 'foo_bar': 2 * x}", {"foo_bar_2": 1, "foo_bar": 2}),
        ("{'a': {'b': x}, 'a_b': 2 * x, 'a_b_2': 3 * x}", {"a_b_3": 1, "a_b": 2, "a_b_2": 3}),
        ("Pair(x, (2 * x, 3 * x))", {"mean": 1, "rest_0": 2, "rest_1": 3}),
        ("Plain(Struct(x), 2 * x)", {"inner_logits": 1, "extra": 2}),
    ],
)
def test_outputs_have_the_names_of_the_contract(project, result, want):
    project.write(f"""
        import collections, dataclasses
        Pair = collections.namedtuple("Pair", "mean rest")
        Plain = dataclasses.make_dataclass("Plain", ["inner", "extra"])
        Struct = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Struct", ["logits"]))
        def f(x): return {result}
    """)
    project.trace(inputs={"x": {"shape": []}}, examples=project.examples(x=1.0))
    assert project.answers()[0][1] == want


def test_selecting_outputs_drops_what_the_others_need(project, reads):
    save(project, {"a": np.float32([2]), "b": np.float32([3])})
    project.write("""
        def f(v, x, unused):
            return {"a": x * v["a"], "b": jax.pure_callback(np.sin, x, x * v["b"]), "note": "text"}
    """)
    inputs = X | {"unused": {"shape": [1]}}
    signature = project.trace(CHECKPOINT, inputs=inputs, outputs={"output": "a"}).signatures["serving_default"]
    assert (list(signature.inputs), list(signature.outputs), reads) == (["x", "unused"], ["output"], ["a"])
    project.assert_computes(lambda x, _: 2 * x)
    with pytest.raises(ConfigError, match="asks for 'c', but the model's outputs are: a, b, note"):
        project.trace(CHECKPOINT, inputs=inputs, outputs=["c"])
    with pytest.raises(UnsupportedError, match=r"pure_callback at .*models\.py:4"):
        project.trace(CHECKPOINT, inputs=inputs, outputs=["b"])
    assert reads == ["a"]


@pytest.mark.parametrize(
    ("keys", "function"),
    [
        ("ba", "def f(p, x): return p['b'] - p['a'] * x"),
        ("ba", "def f(p, x): return p.b - p.a * x"),
        ("ba", "def f(p, x):\n    b, a = p\n    return b - a * x"),
        ("ba", "def f(p, x): return p[0] - p[1] * x"),
        ((0, 1), "def f(p, x):\n    assert type(p) is tuple\n    return p[0] - p[1] * x"),
        ((1, 0), "def f(p, x): return p[1] - p[0] * x"),
        (
            "ba",
            "import typing\nclass P(typing.NamedTuple):\n    a: int\n    b: int\n"
            "    def on(s, x): return s[1] - s[0] * x\ndef f(p: P, x): return p.on(x)",
        ),
    ],
)
def test_nested_inputs_arrive_as_the_model_uses_them(project, keys, function):
    project.write(function)
    traced = project.trace(inputs={"p": {key: {"shape": [3]} for key in keys}} | X)
    assert list(traced.signatures["serving_default"].inputs) == [*(f"p_{key}" for key in keys), "x"]
    project.assert_computes(lambda first, second, x: first - second * x)


def test_entry_points_share_weights_and_examples(project):
    save(project, {"w": (w := normal(3, 9000))})
    project.write("""
        def f(v, x): return (x @ v["w"]).mean()
        def gradient(v, x): return jax.grad(f, 1)(v, x)
        def decode(v, z): return v["w"] @ z
    """)
    entries = {"gradient": {"model": "models.py:gradient", "inputs": X}}
    entries["decode"] = {"model": "models.py:decode", "inputs": {"z": {"shape": [9000]}}}
    traced = project.trace(CHECKPOINT, inputs=X, examples=project.examples(x=normal(4, 3)), entry_points=entries)
    assert traced.weight_bytes == w.nbytes
    assert [example.origin for example in traced.examples] == ["given"] * 4 + ["random"] * 8
    np.testing.assert_allclose(project.answers()[2][1]["output"], np.tile(w.mean(1) / 2, (2, 1)), rtol=1e-3)
    assert list(project.convert().entries) == ["serving_default", "gradient", "decode"]


def test_types_at_the_edges_and_a_16_bit_model_s_own_error(project):
    save(project, {"w": normal(3, 3).astype(jnp.bfloat16)})
    project.write("def f(v, x, n): return jnp.tanh(x @ v['w']) @ v['w'], n + 1")
    inputs = {"x": {"shape": [2, 3], "dtype": "bfloat16"}, "n": {"shape": [], "dtype": "int64"}}
    signature = project.trace(CHECKPOINT, inputs=inputs, examples=project.examples(x=normal(2, 3), n=4)).signatures[
        "serving_default"
    ]
    specs = signature.inputs | signature.outputs
    assert [spec.dtype for spec in specs.values()] == ["float32", "int64", "float32", "int32"]
    assert project.answers()[0][1]["output_1"] == 5
    assert 1e-4 < project.reference.own_error < 5e-2


def test_a_factory_of_a_function_with_64_bit_types(project):
    save(project, {"w": np.array([0.1, 2.0, 3.0])})
    project.write("""
        jax.config.update("jax_enable_x64", True)
        def make(power):
            return lambda v, x, shift: x**power * v["w"] + shift
    """)
    source = CHECKPOINT | {"model": "models.py:make", "args": {"power": 2}, "call_args": {"shift": 1}}
    assert project.trace(source, inputs=X).weight_bytes == 24
    project.assert_computes(lambda x: x**2 * [0.1, 2, 3] + 1)
    project.write("def f(v, x): return v['w'] * 2")
    assert project.trace(CHECKPOINT, inputs=X).weight_bytes == 12
    project.assert_computes(lambda _: [0.2, 4, 6])


def rewrite(file, old, new):
    """Within the same second and at the same size, which is all that bytecode is checked by."""
    status = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_every_edit_is_noticed_and_a_comment_is_not(project):
    import py_compile

    project.write("GAIN = 2", "helper.py")
    project.write("""
        import pathlib
        TABLE = np.loadtxt(pathlib.Path(__file__).with_name("table.txt"))
        def f(v, x):
            from helper import GAIN
            return x * GAIN * v["w"] + TABLE + 1  # one
    """)
    (project.folder / "table.txt").write_text("1 2 3")
    for name in ("helper.py", "models.py"):
        py_compile.compile(project.folder / name)
    save(project, {"w": np.float32([1])})
    digests = [project.trace(CHECKPOINT, inputs=X).digest]
    for name, old, new in [("helper.py", "2", "3"), ("models.py", "+ 1", "+ 4"), ("table.txt", "3", "9")]:
        rewrite(project.folder / name, old, new)
        digests.append(project.trace(CHECKPOINT, inputs=X).digest)
    save(project, {"w": np.float32([5])})
    digests.append(project.trace(CHECKPOINT, inputs=X).digest)
    assert len(set(digests)) == 5
    project.assert_computes(lambda x: x * 15 + [5, 6, 13])
    rewrite(project.folder / "models.py", "# one", "# two")
    assert project.trace(CHECKPOINT, inputs=X, examples=project.examples(x=normal(2, 3))).digest == digests[-1]


def test_models_in_one_process_leave_each_other_alone(project, other_project):
    for each, gain in ((project, 2), (other_project, 3)):
        (each.folder / "parts").mkdir()
        each.write(f"GAIN = {gain}", "parts/helper.py")
    project.write("""
        import os
        from parts.helper import GAIN
        jax.config.update("jax_numpy_rank_promotion", "raise")
        os.environ["FIRST_MODEL"] = "1"
        def f(x): return x * GAIN
    """)
    other_project.write("from parts.helper import GAIN\ndef f(x): return x * jnp.full(3, GAIN)")
    project.trace(inputs=X)
    other_project.trace(inputs=X)
    assert "FIRST_MODEL" not in os.environ and str(project.folder) not in sys.path
    project.assert_computes(lambda x: 2 * x)
    other_project.assert_computes(lambda x: 3 * x)
    assert jax.config.jax_numpy_rank_promotion == "allow"
    rewrite(project.folder / "parts/helper.py", "2", "4")
    with pytest.raises(TransientError, match="changed while"):
        project.convert()
    other_project.trace(inputs=X)


def test_a_package_s_module_and_a_file_named_like_a_library(project, monkeypatch):
    (project.folder / "mine").mkdir()
    project.write("", "mine/__init__.py")
    project.write("GAIN = 2", "mine/helper.py")
    project.write("from .helper import GAIN\ndef f(x): return x * GAIN", "mine/nets.py")
    project.write("def f(x): return x * 2", "json.py")
    monkeypatch.chdir(project.folder)
    for reference in ("mine/nets.py:f", "mine.nets:f", "json.py:f"):
        project.trace({"model": reference}, inputs=X)
        project.assert_computes(lambda x: 2 * x)
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "def g(x): return x @ x\ndef f(x): return g(x)",
            r"dot_general.*\n.*models\.py:3 in f\n.*\n.*models\.py:2 in g\n +def g",
        ),
        ("def f(x): return x if x.sum() > 0 else -x", r"(?s)models\.py:2 in f.*jnp\.where"),
        ("import absent", r"Importing models\.py failed: ModuleNotFoundError.*\n.*models\.py:2"),
        ("def f(x) return x", r"SyntaxError.*\n.*models\.py:2\n +def f"),
        ("raise SystemExit(2)", r"SystemExit: 2\n.*models\.py:2"),
        ("def ff(x): return x", r"has no 'f'\. Did you mean 'ff'"),
        ("def f(x): pass", "returns nothing"),
        ("def f(variables, x): return x", "missing 1 required positional argument"),
    ],
)
def test_errors_show_the_user_s_frames_and_not_ours(project, code, words):
    project.write(code)
    with pytest.raises(ColdchainError, match=words) as caught:
        project.trace(inputs=X)
    assert not any(text in str(caught.value) for text in ("coldchain/sources", "site-packages", "Traceback"))


def test_an_error_that_passes_no_line_of_the_users_names_the_definition(project):
    project.write("def f(x, missing):\n    return x")
    with pytest.raises(ColdchainError, match=r"(?s)missing.*models\.py:2, where it is defined\n    def f\("):
        project.trace(inputs={"x": {"shape": [2]}})
