"""BigQuery's documented limits for imported TENSORFLOW and TENSORFLOW_LITE models, as gates."""

import re
from pathlib import Path

from coldchain.core.records import Signature, Verdict
from coldchain.core.units import size_text
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.base import WarehouseImport
from coldchain.targets.registry import FORMATS

MAX_SIZE = 450 * 10**6
MAX_MEMORY = 250 * 10**6  # documented as typical, and for TensorFlow models only
COLUMN_TYPES = r"u?int(8|16|32|64)|b?float(16|32|64)|bool|string"


def check(format_name: str, folder: Path, signatures: dict[str, Signature], memory_bytes: int) -> list[Verdict]:
    """Reads the model's ops with its format's library, so for a SavedModel it imports TensorFlow."""
    files = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    verdicts = [size(files), operations(format_name, FORMATS[format_name].describe(folder).ops), columns(signatures)]
    return [*verdicts, memory(memory_bytes)] if _import_of(format_name).limits_memory else verdicts


def size(total: int) -> Verdict:
    return _within("size", "The files take", total, MAX_SIZE, "Choose a `quantize` mode with fewer bits.")


def memory(total: int) -> Verdict:
    fix = "Choose `quantize: int8`, release fewer entry points or outputs, or use `format: tflite`."
    return _within("memory", "Loading and running it takes", total, MAX_MEMORY, fix)


def operations(format_name: str, ops: dict[str, int]) -> Verdict:
    foreign = ", ".join(op for op in sorted(ops) if re.fullmatch(_import_of(format_name).foreign_ops, op))
    fix = "Release it from its JAX checkpoint." if "XlaCallModule" in ops else "Export the model without them."
    problem = foreign and f"BigQuery runs core TensorFlow ops only, and the model has {foreign}. {fix}"
    return _verdict("ops", problem, f"All {len(ops)} kinds of op are core ops.")


def columns(signatures: dict[str, Signature]) -> Verdict:
    signature = signatures.get(DEFAULT_ENTRY)
    if signature is None:
        problem = (
            f"BigQuery calls {DEFAULT_ENTRY}, and the model has {', '.join(signatures)}. Release one of them alone."
        )
        return _verdict("columns", problem, "")
    untyped = ", ".join(
        f"the {side} `{name}` is {spec.dtype}"
        for side, specs in (("input", signature.inputs), ("output", signature.outputs))
        for name, spec in specs.items()
        if not re.fullmatch(COLUMN_TYPES, spec.dtype)
    )
    problem = (
        untyped and f"BigQuery takes integers, floats, booleans and strings, but {untyped}. Convert them in the model."
    )
    return _verdict("columns", problem, f"It reads the columns {', '.join(signature.inputs)}.")


def _import_of(format_name: str) -> WarehouseImport:
    warehouse = FORMATS[format_name].warehouse
    assert warehouse
    return warehouse


def _within(gate: str, what: str, amount: int, limit: int, fix: str) -> Verdict:
    measured, allowed = f"{what} {size_text(amount)}", f"BigQuery's limit of {size_text(limit)}"
    problem = f"{measured}, {size_text(amount - limit)} over {allowed}. {fix}" if amount > limit else ""
    return _verdict(gate, problem, f"{measured}, within {allowed}.")


def _verdict(gate: str, problem: str, otherwise: str) -> Verdict:
    return Verdict(gate=f"bigquery {gate}", passed=not problem, detail=problem or otherwise)
