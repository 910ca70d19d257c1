"""Branches and loops."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.sources.jax.lowering import compat, dtypes
from coldchain.sources.jax.lowering.dtypes import Lowered
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.program import flatten
from coldchain.sources.jax.lowering.rules.base import Array, along, arange, in_jax, int32, is_dynamic, take, traced
from coldchain.sources.jax.lowering.rules.integers import floor_div

LONGEST_UNROLLED = 8
LONGEST_UNROLLED_OVER_WEIGHTS = 64  # a scan over stacked layers, whose weights the formats can then fuse and quantize
MOST_UNROLLED_STEPS = 20_000
LONGEST_INNER_LOOP = 32


def _call(op: str, operands: Sequence[Lowered], avals: Sequence[compat.Aval], **functions: Graph) -> list[Lowered]:
    groups = [
        [(dtypes.held_as(part), dtypes.fixed_shape(aval)) for part in dtypes.part_dtypes(aval.dtype)] for aval in avals
    ]
    inputs = [part for operand in operands for part in dtypes.parts(operand)]
    outputs = iter(Node(op, inputs, [result for group in groups for result in group], functions).outputs)
    return [dtypes.joined([next(outputs) for _ in group]) for group in groups]


def _cond(site: Site, index: Value, *operands: Lowered, branches: Sequence[compat.Jaxpr], **_: Any) -> list[Lowered]:
    """A search by halves, as TF.js has no Case."""
    if (known := constants.scalar(index)) is not None:
        return site.run(branches[int(known)], operands)

    def choose(site: Site, first: int, end: int, index: Value, *operands: Lowered) -> list[Lowered]:
        if end - first == 1:
            return site.run(branches[first], operands)
        middle = (first + end) // 2
        return _call(
            "StatelessIf",
            [ops.elementwise("Less", index, middle), *site.captured(), index, *operands],
            branches[0].out_avals,
            then_branch=site.function(site.operands, lambda inner, *values: choose(inner, first, middle, *values)),
            else_branch=site.function(site.operands, lambda inner, *values: choose(inner, middle, end, *values)),
        )

    return choose(site, 0, len(branches), index, *operands)


def _while(site: Site, *operands: Lowered, **params: Any) -> list[Lowered]:
    cond, body = params["cond_jaxpr"], params["body_jaxpr"]
    if cond.out_avals[0].shape:
        return traced(site, _batched_while, operands, params)
    for_cond, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(inner: Site, *state: Lowered) -> list[Lowered]:
        return inner.run(cond, [*state[:for_cond], *state[fixed:]])

    def advance(inner: Site, *state: Lowered) -> list[Lowered]:
        return [*inner.captured(), *state[:fixed], *inner.run(body, state[for_cond:])]

    captured = site.captured()
    avals = [*[jax.ShapeDtypeStruct((), np.int32)] * len(captured), *site.operands]
    functions = {"cond": site.function(site.operands, test), "body": site.function(site.operands, advance)}
    return _call("StatelessWhile", [*captured, *operands], avals, **functions)[len(captured) + fixed :]


def _batched_while(*operands: Array, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Any:
    """Under vmap, the loop runs until every element is done, and those that are done stand still."""
    fixed = cond_nconsts + body_nconsts

    def running(state: list[Array]) -> Array:
        return compat.as_function(cond_jaxpr)(*operands[:cond_nconsts], *state)[0]

    def advance(state: list[Array]) -> list[Array]:
        going, new = running(state), compat.as_function(body_jaxpr)(*operands[cond_nconsts:fixed], *state)
        masks = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in state]
        return list(map(lax.select, masks, new, state))

    return lax.while_loop(lambda state: running(state).any(), advance, list(operands[fixed:]))


def _scan(site: Site, *operands: Lowered, jaxpr: compat.Jaxpr, length: Any, reverse: bool, **params: Any) -> Any:
    counts = compat.scan_counts(params)
    rows = [part for operand in operands[sum(counts) :] for part in dtypes.parts(operand)]
    over_weights = any(x.op == "Variable" or (x.op != "Const" and constants.is_constant(x)) for x in rows)
    longest = LONGEST_UNROLLED_OVER_WEIGHTS if over_weights else LONGEST_UNROLLED
    short = not is_dynamic(length) and length <= longest
    unroll = short and length * sum(1 for _ in flatten(jaxpr).all_steps()) <= MOST_UNROLLED_STEPS
    return in_jax(_scanned)(site, *operands, jaxpr=jaxpr, length=length, reverse=reverse, counts=counts, unroll=unroll)


def _scanned(*operands: Array, jaxpr: Any, length: Any, reverse: bool, counts: tuple[int, int], unroll: bool) -> Any:
    fixed, carried = counts
    carry, sequences = list(operands[fixed : fixed + carried]), operands[fixed + carried :]
    stacked = jaxpr.out_avals[carried:]

    def step(time: Any, carry: list[Array]) -> tuple[list[Array], list[Array]]:
        index = (length if unroll else int32(length)) - 1 - time if reverse else time
        rows = [lax.index_in_dim(x, index, keepdims=False) if unroll else take(x, index) for x in sequences]
        results = compat.as_function(jaxpr)(*operands[:fixed], *carry, *rows)
        return results[:carried], [lax.expand_dims(y, [0]) for y in results[carried:]]

    def block(start: Array, carry: list[Array], levels: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        """Nested loops. Storing a row copies its buffer, so the buffers of the inner loops are kept small."""
        if not levels:
            return step(start, carry)
        count, span = levels[0], math.prod(levels[1:])

        def advance(state: tuple[Array, list[Array], list[Array]]) -> Any:
            index, carry, buffers = state
            carry, rows = block(start + index * span, carry, levels[1:])
            here = arange(count) == index
            stored = [
                jnp.where(along(here, 0, 2), y.reshape(1, y.size), old) for y, old in zip(rows, buffers, strict=True)
            ]
            return index + 1, carry, stored

        trips = lax.min(int32(count), floor_div(jnp.asarray(int32(length) - start + (span - 1)), span))
        empty = [jnp.zeros((count, span * math.prod(y.shape)), y.dtype) for y in stacked]
        _, carry, buffers = lax.while_loop(lambda state: state[0] < trips, advance, (np.int32(0), carry, empty))
        return carry, [x.reshape(count * span, *y.shape) for x, y in zip(buffers, stacked, strict=True)]

    if length == 0:
        return [*carry, *(jnp.zeros((0, *y.shape), y.dtype) for y in stacked)]
    if unroll:
        steps = []
        for time in range(length):
            carry, rows = step(time, carry)
            steps.append(rows)
        outputs = [lax.concatenate(rows, 0) for rows in zip(*steps, strict=True)]
    else:
        carry, outputs = block(np.int32(0), carry, _levels(length) if stacked else [length])
    return [*carry, *(lax.rev(lax.slice_in_dim(y, 0, length), [0] if reverse else []) for y in outputs)]


def _levels(length: compat.Dimension) -> list[compat.Dimension]:
    """The trip counts of nested loops that together run at least `length` times, outermost first."""
    if is_dynamic(length):
        inner = [LONGEST_INNER_LOOP // 2] * 2
    else:
        depth = max(math.ceil(math.log(length, LONGEST_INNER_LOOP)), 1)
        inner = [math.ceil(length ** (1 / depth))] * (depth - 1)
    return [-(-length // math.prod(inner)), *inner]


ANY_TYPE: dict[str, Rule] = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
