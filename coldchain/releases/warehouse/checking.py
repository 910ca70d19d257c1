"""The last gate: import a model under a staging name, and compare BigQuery's answers with the source model's."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from google.cloud import bigquery

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, GateError, TransientError
from coldchain.core.records import Candidate, Validated
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.releases.warehouse.client import BigQueryModel, MissingError
from coldchain.releases.warehouse.imports import Import
from coldchain.store.arrays import Array, Arrays, read_arrays
from coldchain.validation.comparing import Comparison, summaries
from coldchain.validation.standard import Standard, cases_of

EXAMPLES = 4
MOST_LEEWAY = 3
REQUEST_BYTES = 9_000_000  # BigQuery takes 10 MB
BYTES_PER_VALUE = 40  # as a parameter in JSON
ROW = "coldchain_row"  # ML.PREDICT passes other columns through, and promises no order
SQL_TYPES = {"f": "FLOAT64", "i": "INT64", "u": "INT64", "b": "BOOL"}


def check(imported: Import, release: str, candidate: Candidate) -> None:
    target = candidate.targets[imported.target]
    standard = _standard(candidate, target)
    usable = [case for case in standard.cases if case.example.origin != "probe"]
    if not usable:
        raise GateError(f"There is no example of {DEFAULT_ENTRY} to check BigQuery with. Add `examples` to the config.")
    comparison = Comparison(standard)
    staging = BigQueryModel(imported.name.staging(release))
    progress.say(f"checking {imported.target} in BigQuery")
    try:
        staging.create(imported.origin)
        for case in usable[:EXAMPLES]:
            inputs, wanted = read_arrays(case.example.inputs), read_arrays(case.want)
            rows = _predict(staging, inputs, _row_count(inputs, wanted))
            comparison.add(case, {name: _output(imported, rows, name, want) for name, want in wanted.items()})
    finally:
        with suppress(ColdchainError):  # a leftover harms nothing, and must not hide why the check failed
            staging.drop()
    _require_close(imported, target, comparison, len(usable))


def _standard(candidate: Candidate, target: Validated) -> Standard:
    """As in validation, for the one signature that BigQuery calls."""
    cases = cases_of(candidate.traced, candidate.reference)
    measured = (output for each in target.measurements for output in each.outputs if output.entry == DEFAULT_ENTRY)
    return Standard(
        cases=[case for case in cases if case.example.entry == DEFAULT_ENTRY],
        meanings={output.output: output.meaning for output in measured},
    )


def _require_close(imported: Import, target: Validated, comparison: Comparison, examples: int) -> None:
    for score in comparison.scores:
        for name, reading in score.readings.items():
            if reading.problem:
                raise _stopped(imported, name, reading.problem)
    # KL and the share of wrong ids are means, which may be higher on a few examples than on all.
    leeway = min(examples / len(comparison.scores), MOST_LEEWAY)
    for output in summaries(comparison.scores):
        if output.error > target.max_error * (leeway if output.meaning == "ids" else 1):
            over = f"has an error of {output.error:.3g}, over max_error {target.max_error:g}"
            raise _stopped(imported, output.output, over)
        if math.isinf(target.max_error) and target.max_kl and (output.kl or 0) > target.max_kl * leeway:
            raise _stopped(imported, output.output, f"has a KL of {output.kl:.3g}, over max_kl {target.max_kl:g}")


def _stopped(imported: Import, output: str, fault: str) -> GateError:
    return GateError(
        f"In BigQuery, the output {output!r} of {imported.target} {fault}. {imported.name} and the live release are "
        "as they were. BigQuery calls a model on any number of rows at once, so the first axis of each input and "
        "output should be the batch."
    )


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
    return (cell.size + cell.ndim + 1) * BYTES_PER_VALUE + text


def _cell(name: str, sql_type: str, cell: Array) -> Any:
    """BigQuery has no arrays of arrays. It takes more axes as their sizes and the flat values, as it does images."""
    values = cell.reshape(-1).tolist()
    if sql_type == "STRING":
        values = [value.decode() for value in values]
    if cell.ndim > 1:
        sizes = bigquery.ArrayQueryParameter("dimensions", "INT64", list(cell.shape))
        return bigquery.StructQueryParameter(name, sizes, bigquery.ArrayQueryParameter("values", sql_type, values))
    if cell.ndim:
        return bigquery.ArrayQueryParameter(name, sql_type, values)
    return bigquery.ScalarQueryParameter(name, sql_type, values[0])


def _output(imported: Import, rows: list[dict[str, Any]], output: str, want: Array) -> Array:
    """A row's cell is a scalar, a flat array, or sizes and values."""
    cells = [row.get(output) for row in rows]
    cells = [[*cell.values()][-1] if isinstance(cell, dict) else cell for cell in cells]
    values = [value for cell in cells for value in (cell if isinstance(cell, list) else [cell])]
    if None in values:
        raise _stopped(imported, output, "is missing")
    if len(values) != want.size:
        raise _stopped(imported, output, f"has {len(values)} values where the source model's has {want.size}")
    if want.dtype == object:
        values = [value.encode() if isinstance(value, str) else value for value in values]
    return np.array(values, want.dtype if want.dtype.kind in "Of" else None).reshape(want.shape)
