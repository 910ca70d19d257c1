"""Any TFLite file as the schema's objects. Its weights stay on disk."""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from coldchain.core.errors import GateError

OP_NAMES: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES: dict[int, str] = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


@dataclass(frozen=True)
class File:
    model: Any

    def op(self, operator: Any) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        name = OP_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), f"op {code.builtinCode}")
        return text(code.customCode) if name == "CUSTOM" else name

    def stored_bytes(self, tensor: Any) -> int:
        buffer = self.model.buffers[tensor.buffer]
        return int(buffer.size) if buffer.data is None else len(buffer.data)

    def operations(self) -> Iterator[tuple[str, list[Any]]]:
        """Each op's name, with its results and then its operands."""
        for graph in self.model.subgraphs:
            for operator in graph.operators or ():
                yield self.op(operator), [graph.tensors[at] for at in (*operator.outputs, *operator.inputs) if at >= 0]

    def tensors(self) -> list[Any]:
        return [tensor for subgraph in self.model.subgraphs for tensor in subgraph.tensors or ()]


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def read(path: Path) -> File:
    try:
        data = mapped(path)
        if not schema.Model.ModelBufferHasIdentifier(data, 0):
            raise ValueError("it does not start as one")
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        if not model.subgraphs or not model.buffers:
            raise ValueError("it has no graph")
        if (end := max(buffer.offset + buffer.size for buffer in model.buffers)) > len(data):
            raise ValueError(f"its weights run to byte {end:,}, but it has {len(data):,}")
    except (OSError, ValueError, TypeError, IndexError, struct.error) as error:
        raise GateError(f"{path.name} is truncated or is not a TFLite model ({error}).") from error
    return File(model)


def dtype(tensor: Any) -> str:
    return TYPE_NAMES.get(tensor.type, f"type {tensor.type}")


def shape(tensor: Any) -> tuple[int, ...]:
    """-1 is a dynamic dimension."""
    return integers(tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature)


def scale(tensor: Any) -> tuple[float, int, str]:
    """Of an activation, with its zero point and type. 0 if it is not quantized."""
    grid = tensor.quantization
    return (
        (float(grid.scale[0]), int(grid.zeroPoint[0]), dtype(tensor)) if grid and grid.scale is not None else (0, 0, "")
    )


def origin(tensor: Any) -> str:
    """The step of the source model that a tensor is named after, spelt so that its line can be added."""
    return f"step `{re.sub(r':[0-9]+$', '', text(tensor.name))}`"


def integers(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def nbytes(tensor: Any) -> int:
    """0 where the type has no fixed size."""
    bits = re.search(r"\d+", dtype(tensor).replace("bool", "8"))
    return math.prod(integers(tensor.shape)) * (int(bits[0]) if bits else 0) // 8
