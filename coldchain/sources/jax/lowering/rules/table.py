"""Which rule lowers a step, by its primitive and the kind of values that it works on."""

from dataclasses import replace
from typing import Any

import numpy as np

from coldchain.sources.jax.lowering import dtypes
from coldchain.sources.jax.lowering.dtypes import Kind, Lowered, Refusal
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.program import CALLS, Slot, Step
from coldchain.sources.jax.lowering.rules import (
    arithmetic,
    base,
    complex_numbers,
    control,
    conversions,
    convolution,
    emptiness,
    fourier,
    indexing,
    integers,
    linalg,
    products,
    random,
    reductions,
    shapes,
    sorting,
    special,
    windows,
)
from coldchain.sources.jax.lowering.rules.refused import DROPPED, REFUSED


def _part_by_part(rule: Rule) -> Rule:
    """A rule for real arrays, applied to each part of complex numbers or keys."""

    def real(slots: list[Slot]) -> list[Slot]:
        return [Slot(slot.aval.update(dtype=dtypes.part_dtypes(slot.aval.dtype)[0])) for slot in slots]

    def apply(site: Site, *operands: Lowered, **params: Any) -> Lowered:
        step = replace(site.step, operands=real(site.step.operands), results=real(site.step.results))
        results = []
        for index in range(len(dtypes.part_dtypes(site.result.dtype))):
            parts = [operand[index] if isinstance(operand, tuple) else operand for operand in operands]
            result = rule(Site(site.interpreter, step), *parts, **_fill_part(params, index))
            results.append(result[0] if isinstance(result, list) else result)
        return tuple(results)

    return apply


def _fill_part(params: dict[str, Any], index: int) -> dict[str, Any]:
    fill = params.get("fill_value")
    if fill is None:
        return params
    return params | {"fill_value": (np.real, np.imag)[index](np.asarray(fill)).item() if np.isscalar(fill) else None}


MOVES = arithmetic.PART_BY_PART | base.PART_BY_PART | indexing.PART_BY_PART | shapes.PART_BY_PART
ANY_TYPE = control.ANY_TYPE | indexing.ANY_TYPE | shapes.ANY_TYPE | sorting.ANY_TYPE
NUMBERS = (
    arithmetic.NUMBERS
    | convolution.NUMBERS
    | indexing.NUMBERS
    | products.NUMBERS
    | reductions.NUMBERS
    | windows.NUMBERS
)
REAL = (ANY_TYPE | MOVES | NUMBERS | base.RULES | conversions.RULES | indexing.RULES) | (
    random.RULES | reductions.RULES | sorting.RULES | windows.RULES
)
FLOAT = REAL | arithmetic.FLOAT | linalg.FLOAT | special.FLOAT
IN_PARTS = ANY_TYPE | {name: _part_by_part(rule) for name, rule in MOVES.items()}
LINEAR = {name: _part_by_part(FLOAT[name]) for name in complex_numbers.LINEAR}

RULES: dict[Kind, dict[str, Rule]] = {
    Kind.FLOAT: FLOAT,
    Kind.INTEGER: REAL | integers.INTEGER | linalg.INTEGER,
    Kind.BOOL: REAL | arithmetic.BOOL | reductions.BOOL,
    Kind.COMPLEX: IN_PARTS | LINEAR | NUMBERS | complex_numbers.COMPLEX | fourier.COMPLEX | reductions.COMPLEX,
    Kind.KEY: IN_PARTS | random.KEY,
}


def rule_for(step: Step) -> Rule:
    if not any(step.name in rules for rules in RULES.values()):
        raise Refusal(REFUSED.get(step.name, "coldchain has no rule for this primitive; write it in plain JAX"))
    kinds = [dtypes.kind_of(slot.aval.dtype) for slot in (*step.operands, *step.results)]
    kind = next((kind for kind in (Kind.KEY, Kind.COMPLEX) if kind in kinds), kinds[0])
    if step.name not in RULES[kind]:
        raise Refusal(f"it does not convert for {kind.value}")
    return emptiness.protection(step) or RULES[kind][step.name]


def supported() -> dict[str, list[str]]:
    """Every primitive that converts, under the kinds of values that it converts for."""
    groups = {"inlined": sorted([*CALLS, "call_hi_primitive"]), "dropped": sorted(DROPPED)}
    for name in sorted({name for rules in RULES.values() for name in rules if not name.startswith("coldchain")}):
        kinds = [kind.value for kind, rules in RULES.items() if name in rules]
        groups.setdefault("any type" if len(kinds) == len(Kind) else ", ".join(kinds), []).append(name)
    return groups
