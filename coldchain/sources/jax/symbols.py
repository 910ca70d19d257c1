"""Dynamic dimensions as JAX's symbols, and what JAX's complaints say about them."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.sources import sizes
from coldchain.sources.jax.lowering.program import flatten

MULTIPLE = re.compile(r"\s*(?:mod\(\s*(\w+)\s*,\s*([1-9]\d*)\s*\)|(\w+)\s*%\s*([1-9]\d*))\s*==\s*0\s*")
COMPARISON = re.compile(r"'([^']+)' (>=|<=|>|<) '([^']+)' is inconclusive")
OPERAND = r"(?:[^(),]|\((?:[^()]|\([^()]*\))*\))+"


def symbols(dimensions: list[str], constraints: list[str]) -> dict[str, Any]:
    """JAX reasons far better about `8*height_over_8` than about a height that is said to be a multiple of 8."""
    factors = dict.fromkeys(dimensions, 1)
    others = []
    for constraint in sizes.about(constraints, dimensions):
        if match := MULTIPLE.fullmatch(constraint):
            word, factor = filter(None, match.groups())
            factors[word] = math.lcm(factors[word], int(factor))
        elif "!=" not in constraint:  # JAX has no such relation, and no strict inequalities
            others.append(re.sub(r">(?!=)", ">= 1 +", re.sub(r"<(?!=)", "+ 1 <=", constraint)))
    terms = {word: word if factor == 1 else f"{factor}*{word}_over_{factor}" for word, factor in factors.items()}
    try:
        scope = jax.export.SymbolicScope([re.sub(r"\w+", lambda m: terms.get(m[0], m[0]), text) for text in others])
        return {word: jax.export.symbolic_shape(term, scope=scope)[0] for word, term in terms.items()}
    except ValueError as error:
        raise ConfigError(
            f"JAX does not accept these dimensions or constraints: {error}. Write constraints like `length <= 512`."
        ) from None


def in_own_words(text: str) -> str:
    """With the config's names for the dimensions."""
    text = re.sub(r"\b(\d+)\*(\w+)_over_\1\b", r"\2", text)
    return re.sub(r"\b(\w+)_over_(\d+)\b", r"floordiv(\1, \2)", text)


def inequalities(complaint: str) -> Iterator[str]:
    """Each would settle a comparison, a min or a max that the complaint mentions."""
    for left, relation, right in COMPARISON.findall(complaint):
        tie_is_low = relation in ("<=", ">")
        yield from (f"{left} <= {_plus(right, tie_is_low - 1)}", f"{left} >= {_plus(right, tie_is_low)}")
    for operands in re.findall(rf"(?=\b(?:min|max)\(({OPERAND}), ({OPERAND})\))", complaint):
        left, right = operands if sizes.words(operands[0]) else operands[::-1]
        yield from (f"{left} <= {right}", f"{left} >= {right}")


def unproved_reshapes(jaxpr: Any) -> str:
    """JAX lets a reshape pass though it may not fit at every size. This is the complaint that it does not make."""
    reshapes = (step for step in flatten(jaxpr).all_steps() if step.name == "reshape")
    shapes = ((step.operands[0].aval.shape, step.results[0].aval.shape) for step in reshapes)
    doubts = ((set(old) - set(new), set(new) - set(old)) for old, new in shapes if math.prod(old) != math.prod(new))
    return "; ".join(dict.fromkeys(f"{old} as {new}" for old, new in doubts))


def refusal(words: list[str], usual: sizes.Sizes, reason: str, fix: str, constraint: str | None) -> ColdchainError:
    """Why these dimensions cannot be dynamic, and each way out."""
    fixed = ", ".join(f"{usual[word]} for {word}" for word in words)
    fixes = [f"Give a fixed size in `inputs` ({fixed}), or {fix}."]
    if len(words) > 1:
        fixes.append("If these always have the same size, give them the same word.")
    if constraint:
        fixes.append(f'Or, if the release only has to serve such sizes, add `constraints: ["{constraint}"]`.')
    return ColdchainError(
        f"The model cannot be traced with a dynamic {' and '.join(words)}. {reason}\n{' '.join(fixes)}"
    )


def _plus(expression: str, number: int) -> str:
    if re.fullmatch(r"-?\d+", expression):
        return str(int(expression) + number)
    return f"{expression} {'+' if number > 0 else '-'} 1" if number else expression
