"""A model of LiteRT's ops as a file: a small flatbuffer, then the data of its constants, streamed."""

import struct
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from coldchain.graph import constants, scheduling
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node, Value
from coldchain.targets.tflite import aliasing, builtins, tensors, versions
from coldchain.targets.tflite.options import SIGNATURES_SINCE
from coldchain.targets.tflite.tensors import Grid, Payload

ALIGNMENT = 64  # XNNPACK also reads a little past the end of a tensor, so this much follows the last one
FLATBUFFER_LIMIT = 2**31 - 2**27  # for the data; the rest is left to the graph
ABSENT = -1
LENGTH = struct.Struct("<I")


def save(model: Model, path: Path) -> None:
    writer = _Writer(model)
    starts, end = [], 0
    for payload in writer.payloads:
        starts.append(_aligned(end + LENGTH.size))
        end = starts[-1] + payload.size
    placed = list(zip(starts, writer.payloads, strict=True))
    if end < FLATBUFFER_LIMIT:
        header = writer.pack([_VectorAhead(start - LENGTH.size) for start in starts])
    else:
        header, writer.release = b"", max(writer.release, versions.EXTERNAL_BUFFERS_SINCE)
        for _ in range(2):  # these offsets count from the start of the file, and the first pass tells its length
            header = writer.pack([schema.BufferT(offset=len(header) + start, size=data.size) for start, data in placed])
    with path.open("wb") as file:
        file.write(header)
        for start, payload in placed:
            file.write(bytes(len(header) + start - LENGTH.size - file.tell()))
            file.write(LENGTH.pack(payload.size % 2**32))
            file.writelines(payload.chunks())
        file.write(bytes(ALIGNMENT))


class _VectorAhead:
    """An ordinary buffer, whose bytes the builder never sees: it counts from its end, and they lie beyond."""

    def __init__(self, distance: int) -> None:
        self.distance = distance

    def Pack(self, builder: Any) -> Any:
        schema.BufferStart(builder)
        builder.PrependUOffsetTRelativeSlot(0, -self.distance, 0)
        return schema.BufferEnd(builder)


class _SharedGrid:
    """Equal scales or zero points are written once. Each channel's take 12 bytes, in every entry point."""

    def __init__(self, grid: Grid, written: dict[bytes, int]) -> None:
        self.grid, self.written = grid, written

    def Pack(self, builder: Any) -> Any:
        offsets = []
        for array in (self.grid.scales.astype("<f4"), self.grid.zero_points):
            if (key := array.dtype.str.encode() + array.tobytes()) not in self.written:
                self.written[key] = builder.CreateNumpyVector(array)
            offsets.append(self.written[key])
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, offsets[0])
        schema.QuantizationParametersAddZeroPoint(builder, offsets[1])
        schema.QuantizationParametersAddQuantizedDimension(builder, self.grid.axis)
        return schema.QuantizationParametersEnd(builder)


def _aligned(position: int) -> int:
    return -(-position // ALIGNMENT) * ALIGNMENT


class _Writer:
    def __init__(self, model: Model) -> None:
        self.payloads: list[Payload] = []
        self._buffers: dict[Hashable, int] = {}
        self._vectors: dict[bytes, int] = {}
        self._codes: dict[tuple[str, int], int] = {}
        self.release = SIGNATURES_SINCE
        self._initializer = model.initializer
        # Code that ignores signatures runs the first subgraph.
        entries = dict(sorted(model.entries.items(), key=lambda entry: entry[0] != DEFAULT_ENTRY))
        graphs = [*entries.values(), *model.graphs()]
        self._positions = {graph: position for position, graph in enumerate(dict.fromkeys(graphs))}
        names = {graph: name for name, graph in entries.items()}
        self._subgraphs = [self._subgraph(graph, names.get(graph)) for graph in self._positions]
        self._signatures = [self._signature(name, graph) for name, graph in entries.items()]

    def pack(self, buffers: list[Any]) -> bytes:
        release = f"2.{self.release}.0".encode().ljust(16, b"\0")
        model = schema.ModelT(
            version=3,
            description="coldchain",
            operatorCodes=[_operator_code(op, version) for op, version in self._codes],
            subgraphs=self._subgraphs,
            buffers=[schema.BufferT(), *buffers, schema.BufferT(data=list(release))],  # the first stands for "no data"
            metadata=[schema.MetadataT(name=versions.METADATA, buffer=len(buffers) + 1)],
            signatureDefs=self._signatures,
        )
        self._vectors.clear()
        builder = flatbuffers.Builder()
        builder.Prep(ALIGNMENT, 0)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _subgraph(self, graph: Graph, entry: str | None) -> Any:
        running, fixed = constants.split(graph)
        running = scheduling.ordered(graph, running)
        for reader in aliasing.second_readers(graph, running):
            running.append(reader)
            fixed += reader.inputs[1:]
        twins = _first_twins(fixed)
        values = [*(value for node in running for value in node.outputs), *dict.fromkeys(twins.values())]
        values += [grid.block_scales for grid in map(tensors.grid_of, values) if grid and grid.block_scales]
        index = {value: position for position, value in enumerate(values)}
        index |= {value: index[twin] for value, twin in twins.items()}
        edges = {value: name for name, value in (*graph.inputs.items(), *graph.outputs.items())} if entry else {}
        operators = [self._operator(node, index) for node in running if node.op not in ("Placeholder", tensors.STORED)]
        if entry and self._initializer:
            operators.insert(
                0, self._operator(Node("tfl.CALL_ONCE", [], [], {"initSubgraphIndex": self._initializer}), {})
            )
        return schema.SubGraphT(
            name=entry or f"function_{self._positions[graph]}",
            tensors=[self._tensor(value, edges.get(value) or _name(value, index[value]), index) for value in values],
            inputs=[index[value] for value in graph.inputs.values()],
            outputs=[index[value] for value in graph.outputs.values()],
            operators=operators,
        )

    def _signature(self, name: str, graph: Graph) -> Any:
        def named(names: dict[str, Value], indices: list[int]) -> list[Any]:
            return [schema.TensorMapT(name=name, tensorIndex=at) for name, at in zip(names, indices, strict=True)]

        subgraph = self._subgraphs[self._positions[graph]]
        return schema.SignatureDefT(
            signatureKey=name,
            subgraphIndex=self._positions[graph],
            inputs=named(graph.inputs, subgraph.inputs),
            outputs=named(graph.outputs, subgraph.outputs),
        )

    def _operator(self, node: Node, index: dict[Value, int]) -> Any:
        version = versions.op_version(node)
        self.release = max(self.release, versions.release(node, version))
        operator = schema.OperatorT(
            opcodeIndex=self._codes.setdefault((node.op, version), len(self._codes)),
            inputs=[index[value] for value in node.inputs] + [ABSENT] * builtins.lacks_bias(node),
            outputs=[index[value] for value in node.outputs],
        )
        if table := builtins.BUILTINS[node.op].options:
            options = {
                name: self._positions[value] if isinstance(value, Graph) else value
                for name, value in node.attrs.items()
            }
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        return operator

    def _tensor(self, value: Value, name: str, index: dict[Value, int]) -> Any:
        shape = value.inferred_shape or ()
        tensor = schema.TensorT(
            name=name,
            type=builtins.type_code(value.dtype),
            shape=[1 if size is None else size for size in shape],
            shapeSignature=[-1 if size is None else size for size in shape] if None in shape else None,
            hasRank=value.inferred_shape is not None,
        )
        if payload := tensors.payload_of(value):
            if payload.key not in self._buffers:
                self.payloads.append(payload)
                self._buffers[payload.key] = len(self.payloads)
            tensor.buffer = self._buffers[payload.key]
        if (grid := tensors.grid_of(value)) and grid.block_scales:
            blocks = schema.BlockwiseQuantizationT(scales=index[grid.block_scales], zeroPoints=-1, blockSize=grid.block)
            kind = schema.QuantizationDetails.BlockwiseQuantization
            tensor.quantization = schema.QuantizationParametersT(detailsType=kind, details=blocks)
        elif grid:
            tensor.quantization = _SharedGrid(grid, self._vectors)
        return tensor


def _first_twins(fixed: list[Value]) -> dict[Value, Value]:
    """Equal lists of sizes, axes or bounds are one tensor, since each takes about 100 bytes to describe."""
    first: dict[Hashable, Value] = {}

    def key(x: Value) -> Hashable:
        numbers = constants.integers(x) if x.dtype == "int32" and not tensors.grid_of(x) else None
        return x if numbers is None else (x.shape, *numbers)

    return {value: first.setdefault(key(value), value) for value in fixed}


def _name(value: Value, position: int) -> str:
    return f"{tensors.label(value) or value.op.removeprefix(builtins.PREFIX)}:{position}"


def _operator_code(op: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, op.removeprefix(builtins.PREFIX))
    one_byte = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=one_byte, version=version)
