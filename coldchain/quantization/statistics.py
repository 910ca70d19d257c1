"""What activations are like on the examples, for every format: its float model runs with reductions attached,
so that no activation outlives its use."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coldchain.core import progress
from coldchain.core.records import Example
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Value
from coldchain.quantization.weights import Weight
from coldchain.store.arrays import Array, Arrays, pack, read_arrays, unpack

FILE = "statistics"
KINDS = ("lows", "highs", "squares")


@dataclass(frozen=True)
class Seen:
    """One activation, by [example, channel]. Only a dense layer's input has more than one channel here."""

    lows: Array
    highs: Array
    squares: Array  # their mean


def probed(model: Model, weights: Iterable[Weight], also: Iterable[Value] = ()) -> Model:
    """A model whose outputs are the statistics of the dense layers' inputs, and of `also`. It adds plain ops."""
    vectors = dict.fromkeys(also, (1, False)) | {
        use.node.inputs[use.x]: (weight.value.shape[1 - use.axes[0]] or 1, use.flipped)
        for weight in weights
        for use in weight.uses
        if use.x is not None
    }
    entries = {}
    for entry, graph in model.entries.items():
        outputs: dict[str, Value] = {}
        for x, key in _keys(graph).items():
            if x in vectors:
                rows = _as_rows(x, *vectors[x])
                results = (("Min", rows), ("Max", rows), ("Mean", ops.elementwise("Square", rows)))
                outputs |= {f"{kind}_{key}": ops.reduce(*of, [0]) for kind, of in zip(KINDS, results, strict=True)}
        if outputs:
            entries[entry] = Graph(graph.inputs, outputs)
    return Model(entries, model.initializer, model.assets)


def record(examples: Sequence[Example], call: Callable[[str, Arrays], Arrays], workspace: Path) -> None:
    """`call` runs an entry point of the probed model."""
    seen: dict[str, list[Array]] = defaultdict(list)
    for number, example in enumerate(examples, 1):
        progress.say(f"calibrating on example {number} of {len(examples)}")
        for name, array in call(example.entry, read_arrays(example.inputs)).items():
            seen[f"{example.entry}/{name}"].append(array)
    (workspace / FILE).write_bytes(pack({name: np.stack(rows) for name, rows in seen.items()}))


def load(model: Model, workspace: Path) -> dict[Value, Seen]:
    arrays = unpack((workspace / FILE).read_bytes())
    return {
        value: Seen(*(arrays[f"{entry}/{kind}_{key}"].astype(np.float64) for kind in KINDS))
        for entry, graph in model.entries.items()
        for value, key in _keys(graph).items()
        if f"{entry}/{KINDS[0]}_{key}" in arrays
    }


def _keys(graph: Graph) -> dict[Value, int]:
    """Values by their place in the graph, which is the same in every process that loads the model."""
    return {value: key for key, value in enumerate(value for node in graph.nodes() for value in node.outputs)}


def _as_rows(x: Value, width: int, flipped: bool) -> Value:
    x = ops.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flipped else x
    return ops.emit("Reshape", [x, ops.vector([-1, width])], "float32", (x.size and x.size // width, width))
