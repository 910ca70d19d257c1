"""All that is private to JAX, or differs between the versions that we support (0.10 to 0.12)."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.export import shape_poly, shape_poly_decision
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax import special
from jax._src.random import core as random_core
from jax._src.random import prng
from jax.extend import core

Jaxpr = Any
"""A closed jaxpr. JAX 0.11 merged `ClosedJaxpr` into `Jaxpr`, and kept the attributes of both."""

Aval = Any
Dimension = Any
"""An int or a symbolic expression."""

mlir_context = mlir.make_ir_context
user_frames = source_info_util.user_frames
user_context = source_info_util.user_context

# JAX's own definitions, in simpler JAX.
igamma = special.igamma_impl
igammac = special.igammac_impl
igamma_grad_a = special.igamma_grad_a_impl
incomplete_beta = special.regularized_incomplete_beta_impl
random_seed = prng.random_seed_impl_base
random_split = prng.random_split_impl_base
random_fold_in = prng.random_fold_in_impl_base
random_bits = prng.random_bits_impl_base
raw_bits: Any = getattr(prng, "raw_bits_impl_base", None)  # since 0.12
random_gamma = getattr(random_core, "_gamma_impl_local", None) or random_core._gamma_impl

_DCE_TAKES_LIVE_INPUTS = "live_ins" in inspect.signature(partial_eval.dce_rules[core.primitives.scan_p]).parameters


def is_jaxpr(item: Any) -> bool:
    return isinstance(item, core.Jaxpr | core.ClosedJaxpr)


def closed(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def in_plain_primitives(jaxpr: Jaxpr) -> Jaxpr:
    """Some NumPy-level functions stay whole in a trace until JAX expands them."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def narrowed(equation: Any, used: list[bool]) -> Any:
    """A loop or branch without the operands and results that its used results do not need."""
    rule = partial_eval.dce_rules.get(equation.primitive)
    if rule is None:
        return equation
    live_inputs = [[True] * len(equation.invars)] if _DCE_TAKES_LIVE_INPUTS else []
    return rule(used, *live_inputs, equation)[1]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def key_implementation(dtype: Any) -> Any:
    return dtype._impl


def is_threefry_partitionable(equation: Any) -> bool:
    """This setting changes every random number. Before 0.12, an equation remembered it."""
    return bool(getattr(equation.ctx, "threefry_partitionable", jax.config.jax_threefry_partitionable))


def terms(dimension: Dimension) -> Iterator[tuple[int, list[Any]]]:
    """A symbolic size as a sum of coefficient * factors. A factor has a `var`, or an `operation` and `operands`."""
    for term, coefficient in dimension._sorted_terms:
        yield coefficient, [factor for factor, power in term._factors for _ in range(power)]


def bounds(dimension: Dimension) -> tuple[float, float]:
    """The least and greatest value that JAX can prove a symbolic size to have."""
    try:
        low, high = shape_poly._bounds_decision(dimension, shape_poly.BoundsPrecision.BEST)
    except core.InconclusiveDimensionOperation:
        return -math.inf, math.inf
    return low, high


class _MathOfBounds:
    """JAX bounds a product by the products of its factors' bounds, and fails an assertion on the NaN of 0 * inf."""

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    @staticmethod
    def prod(factors: Sequence[float]) -> float:
        return 0 if 0 in factors else math.prod(factors)


vars(shape_poly_decision)["math"] = _MathOfBounds()


@contextmanager
def trusting_sizes() -> Iterator[None]:
    """JAX wants proof that a size is not negative, and has none for a product such as (h - 2) * (w - 2)."""
    decide = shape_poly._geq_decision

    def trusting(size: Dimension, bound: Dimension, describe: Any) -> bool:
        try:
            return bool(decide(size, bound, describe))
        except core.InconclusiveDimensionOperation:
            if bound == 0:
                return True
            raise

    shape_poly._geq_decision = trusting
    try:
        yield
    finally:
        shape_poly._geq_decision = decide


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return core.jaxpr_as_fun(closed(jaxpr))  # type: ignore[no-any-return]
