"""Compile the source model for the shapes of its examples, which mostly takes longer than running it on them."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import jax

from coldchain.sources import user_code
from coldchain.sources.jax import repeats

MANY_SHAPES = 4

_tracing = threading.Lock()  # a user's code need not be safe for threads


class Jitted:
    """A function of weights and inputs under `jax.jit`: whole, or in pieces if it repeats itself."""

    def __init__(self, function: Callable[[list[Any], list[Any]], list[Any]], may_cut: bool = True) -> None:
        self._whole, self._may_cut = jax.jit(function), may_cut
        self._in_pieces: dict[Hashable, Callable[..., list[Any]] | None] = {}
        self._ahead: dict[Hashable, Future[None]] = {}

    def __call__(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        if ahead := self._ahead.get(_shapes(inputs)):
            ahead.result()
        with _tracing, jax.default_matmul_precision("highest"):
            cut = self._cut(weights, inputs)
            return cut(*weights, *inputs) if cut else list(self._whole(weights, inputs))

    def compile_in(self, threads: ThreadPoolExecutor, weights: list[Any], inputs: list[Any]) -> None:
        self._ahead[_shapes(inputs)] = threads.submit(self._compile, weights, inputs)

    def _compile(self, weights: list[Any], inputs: list[Any]) -> None:
        with suppress(Exception), jax.default_matmul_precision("highest"):  # the call itself will say what is wrong
            with _tracing, user_code.running("Tracing the model"):
                lowered = None if self._cut(weights, inputs) else self._whole.lower(weights, inputs)
            if lowered:
                lowered.compile()

    def _cut(self, weights: list[Any], inputs: list[Any]) -> Callable[..., list[Any]] | None:
        if self._may_cut and _shapes(inputs) not in self._in_pieces:
            cut = self._in_pieces[_shapes(inputs)] = repeats.in_pieces(self._whole.trace(weights, inputs).jaxpr)
            self._may_cut = cut is not None  # other shapes will hardly differ
        return self._in_pieces.get(_shapes(inputs))


@contextmanager
def compiling_ahead(calls: Sequence[tuple[Jitted, list[Any], list[Any]]]) -> Iterator[None]:
    """While the block makes these calls. JAX compiles anew for each shape, and texts have many lengths."""
    distinct = {(function, _shapes(inputs)): (function, weights, inputs) for function, weights, inputs in calls}
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, MANY_SHAPES))
    try:
        for function, weights, inputs in distinct.values() if len(distinct) >= MANY_SHAPES else ():
            function.compile_in(threads, weights, inputs)
        yield
    finally:
        threads.shutdown(cancel_futures=True)


def _shapes(inputs: list[Any]) -> Hashable:
    return tuple((each.shape, each.dtype) for each in inputs)
