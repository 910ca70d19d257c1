"""SavedModels from jax2tf and orbax-export, which hold the JAX program as StableHLO in an `XlaCallModule`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import TensorSpec
from coldchain.graph import ops, rewriting
from coldchain.graph.ir import Graph, Node, Value
from coldchain.sources import guarding, sizes
from coldchain.sources.tensorflow.binding import Need
from coldchain.store.home import scratch

CALL = "XlaCallModule"


def read_modules(entry: Graph) -> tuple[list[Need], list[str]]:
    """Replace each module with plain ops. Returns what they need of the inputs, and why any had to stay."""
    needs: list[Need] = []
    refusals = []
    for graph in list(entry.graphs()):

        def read(node: Node, graph: Graph = graph) -> list[Value] | None:
            try:
                results, constraints = _lowered(node)
            except UnsupportedError as refusal:
                refusals.append(str(refusal))
                return None
            for constraint in constraints:
                if graph is entry and (need := _of_inputs(constraint, node, entry)):
                    needs.append(need)
                else:
                    operands = {f"operand_{at}": value for at, value in enumerate(node.inputs)}
                    specs = dict(zip(operands, _specs(node), strict=True))
                    guarding.guard(Graph(operands, {}, graph.effects), specs, [constraint])
            return results

        rewriting.sweep(graph, [rewriting.Rewrite((CALL,), read)])
    return needs, refusals


@contextmanager
def runnable(folder: Path, meta_graph: Any, is_changed: bool) -> Iterator[Path]:
    """The SavedModel, or a view of it whose modules run on a CPU though they were exported for other platforms."""
    if not is_changed and all(b"CPU" in platforms for platforms in _platform_lists(meta_graph)):
        yield folder
        return
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    for platforms in _platform_lists(saved.meta_graphs[0]):
        platforms[0] = platforms[0] if b"CPU" in platforms else b"CPU"
    with scratch() as view:
        (view / "saved_model.pb").write_bytes(saved.SerializeToString())
        for inner in (path for path in folder.iterdir() if path.is_dir()):
            (view / inner.name).symlink_to(inner.absolute())
        yield view


def widened(meta_graph: Any) -> Any | None:
    """The same model with its modules' 16-bit arithmetic in float32, if they have any."""
    if not _calls(meta_graph):
        return None
    from coldchain.sources.jax.lowering import stablehlo

    copied, has_any = copy.deepcopy(meta_graph), False
    for module in (node_def.attr["module"] for node_def in _calls(copied)):
        if wide := stablehlo.in_float32(module.s):
            module.s, has_any = wide, True
    return copied if has_any else None


def _calls(meta_graph: Any) -> list[Any]:
    """But for those of gradients, which are never run."""
    functions = meta_graph.graph_def.library.function
    bodies = [meta_graph.graph_def.node, *(each.node_def for each in functions if "grad_fn" not in each.signature.name)]
    return [node_def for body in bodies for node_def in body if node_def.op == CALL]


def _platform_lists(meta_graph: Any) -> list[Any]:
    calls = (node_def for node_def in _calls(meta_graph) if "platforms" in node_def.attr)
    return [platforms for node_def in calls if (platforms := node_def.attr["platforms"].list.s)]


def _specs(node: Node) -> list[TensorSpec]:
    if any(value.inferred_shape is None for value in node.inputs):
        raise UnsupportedError("The exported program is given a tensor of unknown rank. Give its shape in `inputs`.")
    return [
        TensorSpec(
            dtype=x.dtype, shape=tuple(f"size_{at}_{axis}" if n is None else n for axis, n in enumerate(x.shape))
        )
        for at, x in enumerate(node.inputs)
    ]


def _lowered(node: Node) -> tuple[list[Value], list[str]]:
    import jax

    from coldchain.sources.jax import exports, lowering

    module, platforms = node.attrs["module"].encode("latin-1"), tuple(node.attrs.get("platforms", ()))
    with jax.enable_x64(exports.is_wide(value.dtype for value in (*node.inputs, *node.outputs))):
        jaxpr, constraints = exports.read(module, platforms, _specs(node))
        results = lowering.lower(jaxpr, node.inputs)
    # 16-bit floats stay widened, as every output is.
    pairs = zip(results, node.outputs, strict=True)
    return [new if new.dtype == "float32" else ops.cast(new, old.dtype) for new, old in pairs], constraints


def _of_inputs(constraint: str, node: Node, entry: Graph) -> Need | None:
    """The same about the entry point's inputs, if the module is given them as they come."""
    names = {value: name for name, value in entry.inputs.items()}
    places = {}
    for word in sizes.words(constraint):
        at, axis = map(int, word.split("_")[1:])
        value = node.inputs[at]
        while value.op in ("Cast", "Identity", "EnsureShape"):
            value = value.node.inputs[0]
        if value not in names:
            return None
        places[word] = names[value], axis
    return Need(constraint=constraint, axes=places)
