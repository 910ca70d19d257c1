"""Progress and results, for people. On a terminal progress is live; in a pipe it is a plain line per stage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from coldchain.core.units import error_text, size_text
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.pipeline.outcome import Outcome, StageRun

COLOURS = {"released": "green", "unchanged": "green", "validated": "green", "held": "yellow", "failed": "red"}


class ProgressDisplay:
    def __init__(self) -> None:
        self.console = Console(stderr=True, soft_wrap=True, highlight=False, markup=False)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._live = Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal)
        self._lines: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self._live.stop()

    def working(self, step: str, words: str) -> None:
        if step not in self._lines:
            self._lines[step] = self._live.add_task(step)
        self._live.update(self._lines[step], description=f"{step}  {words}".rstrip())

    def retrying(self, step: str, reason: str) -> None:
        self.console.print(f"{step} will be tried again. {reason}", style="yellow")

    def ended(self, step: str, result: StageRun | None) -> None:
        if (line := self._lines.pop(step, None)) is not None:
            self._live.remove_task(line)
        if result:
            self.console.print(
                Text.assemble(f"{step:<36} ", ("cached" if result.cached else f"{result.seconds:.1f} s", "dim"))
            )


def show_results(outcomes: Sequence[Outcome]) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True, width=10_000)  # paths stay whole, to be copied
    for outcome in outcomes:
        status = (outcome.status, f"bold {COLOURS[outcome.status]}")
        console.print(Text.assemble("\n", (outcome.name, "bold"), " ", status, f" {outcome.release or ''}".rstrip()))
        if outcome.targets:
            console.print(_table(outcome))
        if outcome.constraints:
            console.print(f"Constraints, outside which it raises: {', '.join(outcome.constraints)}")
        for line in _outputs(outcome):
            console.print(line, style="dim")
        for target in outcome.targets:
            for note in target.notes:
                console.print(f"{target.name}: {note}")
        if outcome.reason:
            console.print(outcome.reason)
        if outcome.report:
            console.print(f"Report: {outcome.report}")
    if len(outcomes) > 1:
        statuses = [outcome.status for outcome in outcomes]
        console.print("\n" + ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))


def show_errors(outcomes: Sequence[Outcome]) -> None:
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    for outcome in outcomes:
        if outcome.error:
            console.print(Text.assemble("\n", (f"Why {outcome.name} failed:\n", "bold red"), outcome.error))


def _table(outcome: Outcome) -> Table:
    table = Table("target", "format", "size", "error", "where", box=None, header_style="dim")
    for target in outcome.targets:
        where = target.url or target.standing
        table.add_row(target.name, target.description, size_text(target.size), error_text(target.error, "-"), where)
    return table


def _outputs(outcome: Outcome) -> Iterator[str]:
    """What each output was taken for, with the figures that go with that, and the accuracy."""
    lines: dict[str, list[str]] = defaultdict(list)
    for target in outcome.targets:
        for each in target.outputs:
            name = each.output if each.entry == DEFAULT_ENTRY else f"{each.entry}.{each.output}"
            forms = (("KL {:.3g}", each.kl), ("{:.1%} agree", each.agreement), ("cosine {:.4f}", each.cosine))
            figures = ", ".join(form.format(figure) for form, figure in forms if figure is not None)
            lines[f"`{name}` is judged as {each.meaning}"] += [f"{target.name} {figures}"] if figures else []
    for target in outcome.targets:
        if target.tokens_per_second:
            lines["Tokens per second"].append(f"{target.name} {target.tokens_per_second:,.1f}")
        if target.accuracy is not None:
            lines["Accuracy"].append(f"{target.name} {target.accuracy:.1%}")
    for subject, parts in lines.items():
        yield f"{subject}: {'; '.join(parts)}" if parts else subject
