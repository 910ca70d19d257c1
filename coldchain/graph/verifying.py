"""Check a graph against the op table after a pass, and dump it for reading.

COLDCHAIN_VERIFY_GRAPHS=1 turns the check on, as the tests do. COLDCHAIN_DUMP_GRAPHS=FOLDER also writes each graph.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from coldchain.graph.ir import Graph, Model, Node, Shape, UnknownRankError, Value
from coldchain.graph.table import BRANCHES, BROADCASTING, LOOPS, OPS

ATTRIBUTE_TYPES = (bool, int, float, str, bytes, np.generic, np.ndarray, Graph, type(None))

_passes = itertools.count()


class MalformedGraphError(Exception):
    """A fault in coldchain, not in the model."""


def after(name: str, target: Model | Graph) -> None:
    """Every pass calls this when it has changed a graph."""
    folder = os.environ.get("COLDCHAIN_DUMP_GRAPHS")
    if not (folder or os.environ.get("COLDCHAIN_VERIFY_GRAPHS")):
        return
    graphs = [graph for root in (target.roots() if isinstance(target, Model) else [target]) for graph in root.graphs()]
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{os.getpid()}-{next(_passes):03}-{name[:80]}.txt").write_text(as_text(graphs), encoding="utf-8")
    for node, fault in (found for graph in graphs for found in faults(graph)):
        raise MalformedGraphError(f"After {name}, {node!r} ({node.name}) {fault}.")


def faults(graph: Graph) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes():
        try:
            yield from ((node, fault) for fault in (*_of_attributes(node), *_of_functions(node), *_of_result(node)))
        except UnknownRankError:
            pass
        except (ValueError, IndexError, TypeError) as error:
            yield node, f"has operands that do not fit: {error}"


def as_text(graphs: Sequence[Graph]) -> str:
    numbers = {graph: f"graph {number}" for number, graph in enumerate(graphs)}
    lines = []
    for graph in graphs:
        nodes = graph.nodes()
        names = {value: f"%{number}" for number, value in enumerate(out for node in nodes for out in node.outputs)}
        lines.append(f"{numbers[graph]}({', '.join(f'{key}={names[value]}' for key, value in graph.inputs.items())}):")
        for node in nodes:
            results = ", ".join(f"{names[out]}: {out.dtype}{out.inferred_shape}" for out in node.outputs)
            attrs = [f"{key}={_brief(attr, numbers)}" for key, attr in node.attrs.items()]
            lines.append(
                f"  {results} = {node.op}({', '.join([*map(names.__getitem__, node.inputs), *attrs])})  # {node.name}"
            )
        lines.append(f"  return {', '.join(f'{key}={names[value]}' for key, value in graph.outputs.items())}\n")
    return "\n".join(lines)


def _brief(attr: object, numbers: dict[Graph, str]) -> str:
    if isinstance(attr, list):
        return f"[{', '.join(_brief(item, numbers) for item in attr)}]"
    if isinstance(attr, np.ndarray):
        return str(attr.ravel()[:8].tolist())
    return numbers[attr] if isinstance(attr, Graph) else repr(attr)


def _of_attributes(node: Node) -> Iterator[str]:
    def is_plain(attr: object) -> bool:
        return all(map(is_plain, attr)) if isinstance(attr, list | tuple) else isinstance(attr, ATTRIBUTE_TYPES)

    if node.op in OPS:
        yield from (
            f"keeps a {type(attr).__name__} in `{key}`" for key, attr in node.attrs.items() if not is_plain(attr)
        )
    if node.op == "Const" and node.attrs["value"].shape != node.output.shape:
        yield f"holds an array of shape {node.attrs['value'].shape}"


def _of_functions(node: Node) -> Iterator[str]:
    if node.op not in (*LOOPS, *BRANCHES):
        return
    passed = node.inputs if node.op in LOOPS else node.inputs[1:]
    for function in node.functions:
        if {inner.output for inner in function.nodes() if inner.op == "Placeholder"} - set(function.inputs.values()):
            yield "has a function that reads a value from outside"
        if _types(list(function.inputs.values())) != _types(passed):
            yield f"passes other types than its function takes, which are {list(function.inputs.values())}"
        if function is not node.attrs.get("cond") and _types(list(function.outputs.values())) != _types(node.outputs):
            yield f"has other results than its function, which gives {list(function.outputs.values())}"


def _of_result(node: Node) -> Iterator[str]:
    if not (op := OPS.get(node.op)):
        return
    dtype = node.inputs[op.dtype].dtype if isinstance(op.dtype, int) else op.dtype
    if dtype and dtype != node.output.dtype:
        yield f"should give {dtype}"
    if node.op in BROADCASTING and len(set(_types(node.inputs[-2:]))) > 1:
        yield "mixes types"
    if op.shape and not _compatible(shape := op.shape(*node.inputs, **node.attrs), node.output.shape):
        yield f"should have the shape {shape}"


def _types(values: Sequence[Value]) -> list[str]:
    return [value.dtype for value in values]


def _compatible(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))
