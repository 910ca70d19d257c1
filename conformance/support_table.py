"""Write the tables of primitives in docs/supported-jax.md: `python -m conformance.support_table`."""

from pathlib import Path

from coldchain.sources.jax.lowering.rules.refused import REASONS
from coldchain.sources.jax.lowering.rules.table import supported

PAGE = Path(__file__).parent.parent / "docs" / "supported-jax.md"
MARK = "<!-- The rest is written by `python -m conformance.support_table`. -->\n"


def updated(page: str) -> str:
    lowered = [f"| {kinds.capitalize()} | {_listed(names)} |" for kinds, names in sorted(supported().items())]
    refused = [f"| {_listed(names.split())} | {reason[0].upper()}{reason[1:]}. |" for reason, names in REASONS.items()]
    lines = ["", "### Converted", "", "| Converts for | Primitives |", "|---|---|", *lowered]
    lines += ["", "### Refused", "", "| Primitives | Why, and what to do |", "|---|---|", *refused]
    return page.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
