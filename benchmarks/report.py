"""Rows of measurements, as Markdown tables."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.measuring import MB, Measured
from coldchain.config.schema import STAGES

Row = dict[str, Any]
"""Cells by column heading. `table` is the title of the row's table, and `Met` says whether its mark held."""


def cost(measured: Measured) -> Row:
    return {"Seconds": measured.seconds, "Peak MB": measured.memory / MB}


def stage_rows(job: str, measured: Measured) -> Iterator[Row]:
    """Stages overlap, so their seconds do not add up, and a stage's peak includes whatever ran beside it."""
    runs = [run for model in json.loads(measured.stdout)["models"] for run in model["stages"]]
    seconds: Row = {"table": "Seconds per stage, summed over targets and models", "Job": job}
    memory: Row = {"table": "Peak MB of the process tree during each stage", "Job": job}
    for stage in STAGES:
        spans = [(run["started"], run["started"] + run["seconds"]) for run in runs if run["stage"] == stage]
        seconds[stage] = sum(end - start for start, end in spans)
        memory[stage] = max(measured.memory_between(*span) for span in spans) / MB
    yield from (seconds, memory)


def cell(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "**no**"
        case float():
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return " ".join(str(value).replace("|", r"\|").split())


def markdown(rows: list[Row]) -> str:
    sections = []
    for title in dict.fromkeys(row["table"] for row in rows):
        members = [row for row in rows if row["table"] == title]
        columns = list(dict.fromkeys(column for row in members for column in row if column != "table"))
        lines = [columns, ["---"] * len(columns), *([cell(row.get(column)) for column in columns] for row in members)]
        sections.append(f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(sections)
