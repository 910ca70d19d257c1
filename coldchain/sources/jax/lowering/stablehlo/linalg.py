"""Linear algebra, which is an op of StableHLO in an export for TPUs and a call of LAPACK in one for CPUs."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxlib.mlir.dialects import stablehlo

from coldchain.sources.jax.lowering.stablehlo.rules import Op, Rule


def _cholesky(x: Any, is_lower: bool) -> Any:
    factor = lax.linalg.cholesky(x if is_lower else x.mT.conj(), symmetrize_input=False)
    return factor if is_lower else factor.mT.conj()


def _triangular_solve(op: Op) -> Any:
    transpose = stablehlo.TransposeAttr(op["transpose_a"]).value
    flags = {name: op[name] for name in ("left_side", "lower", "unit_diagonal")}
    return lax.linalg.triangular_solve(
        *op.arrays(), transpose_a=transpose != "NO_TRANSPOSE", conjugate_a=transpose == "ADJOINT", **flags
    )


def _letter(op: Op, name: str) -> str:
    return chr(op["mhlo.backend_config"][name])


def _potrf(op: Op) -> list[Any]:
    """A failure needs no status: its factor is NaN already."""
    x = op.array(0)
    return [_cholesky(x, _letter(op, "uplo") == "L"), jnp.zeros(x.shape[:-2], "int32")]


def _getrf(op: Op) -> list[Any]:
    factors, pivots, _ = lax.linalg.lu(op.array(0))
    return [factors, pivots + 1, jnp.zeros(pivots.shape[:-1], "int32")]


def _trsm(op: Op) -> Any:
    return lax.linalg.triangular_solve(
        *op.arrays(2),
        left_side=_letter(op, "side") == "L",
        lower=_letter(op, "uplo") == "L",
        transpose_a=_letter(op, "trans_x") != "N",
        conjugate_a=_letter(op, "trans_x") == "C",
        unit_diagonal=_letter(op, "diag") == "U",
    )


LAPACK = {"potrf": _potrf, "getrf": _getrf, "trsm": _trsm}
RULES: dict[str, Rule] = {
    "cholesky": lambda op: _cholesky(op.array(0), op.get("lower", False)),
    "triangular_solve": _triangular_solve,
    **{f"@lapack_{letter}{name}_ffi": rule for name, rule in LAPACK.items() for letter in "sd"},
}
