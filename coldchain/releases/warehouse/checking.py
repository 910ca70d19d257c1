"""The last gate: import a model under a staging name, and compare BigQuery's answers with the source model's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from google.cloud import bigquery

from coldchain.core import progress
from coldchain.core.differences import mismatch, relative_error
from coldchain.core.errors import ColdchainError, GateError, TransientError
from coldchain.core.records import Candidate
from coldchain.releases.warehouse.client import BigQueryModel, MissingError
from coldchain.releases.warehouse.imports import Import
from coldchain.store.arrays import Array, Arrays, read_arrays

EXAMPLES = 4
REQUEST_BYTES = 9_000_000  # BigQuery takes 10 MB
BYTES_PER_VALUE = 40  # as a parameter in JSON
ROW = "coldchain_row"  # ML.PREDICT passes other columns through, and promises no order
SQL_TYPES = {"f": "FLOAT64", "i": "INT64", "u": "INT64", "b": "BOOL"}


def check(imported: Import, release: str, candidate: Candidate) -> None:
    budget = candidate.targets[imported.target].max_error
    staging = BigQueryModel(imported.name.staging(release))
    progress.say(f"checking {imported.target} in BigQuery")
    try:
        staging.create(imported.origin)
        for inputs, wanted in _examples(candidate):
            rows = _predict(staging, inputs, _row_count(inputs, wanted))
            for output, want in wanted.items():
                if fault := _fault(rows, output, want, budget):
                    raise GateError(
                        f"In BigQuery, the output {output!r} of {imported.target} {fault}. {imported.name} and the "
                        "live release are as they were. BigQuery calls a model on any number of rows at once, so the "
                        "first axis of each input and output should be the batch."
                    )
    finally:
        with suppress(ColdchainError):  # a leftover harms nothing, and must not hide why the check failed
            staging.drop()


def _examples(candidate: Candidate) -> Iterator[tuple[Arrays, Arrays]]:
    """Inputs and the source model's outputs, for the one signature that BigQuery calls."""
    signatures = candidate.traced.signatures
    entry = "serving_default" if "serving_default" in signatures else next(iter(signatures))
    pairs = zip(candidate.traced.examples, candidate.reference.outputs, strict=True)
    usable = [(example, outputs) for example, outputs in pairs if example.entry == entry and example.origin != "probe"]
    if not usable:
        raise GateError(f"There is no example of {entry} to check BigQuery with. Add `examples` to the config.")
    for example, outputs in usable[:EXAMPLES]:
        yield read_arrays(example.inputs), read_arrays(outputs)


def _row_count(inputs: Arrays, outputs: Arrays) -> int | None:
    """None if the arrays share no first axis. The whole example is then one row."""
    first_axes = {array.shape[:1] for array in (*inputs.values(), *outputs.values())}
    return next(iter(first_axes.pop()), None) if len(first_axes) == 1 else None


def _predict(model: BigQueryModel, inputs: Arrays, count: int | None) -> list[dict[str, Any]]:
    columns = inputs if count else {name: array[np.newaxis] for name, array in inputs.items()}
    types = {name: _sql_type(array) for name, array in columns.items()}
    rows = range(count or 1)
    largest = max(sum(_request_bytes(array[row, ...]) for array in columns.values()) for row in rows)
    if largest > REQUEST_BYTES:
        raise GateError(
            f"One row of the examples takes about {largest / 1e6:.0f} MB as a BigQuery parameter, and a request may "
            "take 10 MB, so the model cannot be checked there. Use smaller inputs, or remove `bigquery`."
        )

    def parameter(row: int) -> bigquery.StructQueryParameter:
        cells = (_cell(name, types[name], array[row, ...]) for name, array in columns.items())
        return bigquery.StructQueryParameter(None, bigquery.ScalarQueryParameter(ROW, "INT64", row), *cells)

    step = REQUEST_BYTES // (largest + 10 * BYTES_PER_VALUE) or 1
    try:
        answers = [each for start in rows[::step] for each in model.predict(list(map(parameter, rows[start:][:step])))]
    except MissingError:
        raise TransientError(f"{model.name} was dropped while in use, by another run of the same release.") from None
    return sorted(answers, key=lambda answer: answer[ROW])


def _sql_type(array: Array) -> str:
    if array.dtype.kind in SQL_TYPES:
        return SQL_TYPES[array.dtype.kind]
    return "STRING" if all(item.decode(errors="ignore").encode() == item for item in array.flat) else "BYTES"


def _request_bytes(cell: Array) -> int:
    text = 6 * sum(map(len, cell.flat)) if cell.dtype == object else 0  # JSON may escape a byte as \u0000
    return (cell.size + 1) * BYTES_PER_VALUE + text


def _cell(name: str, sql_type: str, cell: Array) -> bigquery.ScalarQueryParameter | bigquery.ArrayQueryParameter:
    """BigQuery has no arrays of arrays, so a row of a tensor is flat."""
    values = cell.reshape(-1).tolist()
    if sql_type == "STRING":
        values = [value.decode() for value in values]
    if cell.ndim:
        return bigquery.ArrayQueryParameter(name, sql_type, values)
    return bigquery.ScalarQueryParameter(name, sql_type, values[0])


def _fault(rows: list[dict[str, Any]], output: str, want: Array, budget: float) -> str | None:
    cells = [row.get(output) for row in rows]
    values = [value for cell in cells for value in (cell if isinstance(cell, list) else [cell])]
    if None in values:
        return "is missing"
    if len(values) != want.size:
        return f"has {len(values)} values where the source model's has {want.size}"
    if want.dtype == object:
        values = [value.encode() if isinstance(value, str) else value for value in values]
    got = np.array(values, object if want.dtype == object else None).reshape(want.shape)
    error = relative_error(got, want)
    return None if error <= budget else mismatch(got, want) or f"has an error of {error:.3g}, over max_error {budget:g}"
