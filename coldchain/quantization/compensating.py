"""Rounding that makes up for each weight's error with the weights not yet rounded (GPTQ, in its LDL form).

With H = U D U' the inputs' second moments and U unit upper triangular, rounding w + (w - q)(U - 1) column by column
leaves errors r whose cost at the layer's output is only the sum of D r².
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coldchain.store.arrays import Array

BLOCK = 32  # columns that share a 4-bit scale, and that are rounded between two matrix products
WIDEST = 4608  # columns that make up for each other: time grows with the cube of this
COLUMNS_PER_ROW = 8  # few rows show few directions, and so many columns are enough to cancel those
DAMPINGS = (4.0, 1.0, 0.3, 0.1, 0.03)  # of the median second moment
FEWEST_ROWS = 40
CHECKED_ROWS = 512
REFINING_PASSES = 2
WORTHWHILE = 0.95  # of the squared error on rows that had no say


@dataclass(frozen=True)
class Feedback:
    """For one span of a layer's columns."""

    order: Array  # of rounding, the loudest first; a block's columns stay together
    upper: Array  # U, in that order
    costs: Array  # what a squared error in each column costs on inputs that had no say in U

    @cached_property
    def moments(self) -> Array:
        """H, as those costs have it."""
        root = self.upper * np.sqrt(self.costs + self.costs.mean() / 100)
        moments: Array = root @ root.T
        return moments


def feedback(fitting: Array, checking: Array, least_damping: float = 0.0) -> list[Feedback] | None:
    """From two sets of input rows. None if the first does not teach enough to help with the second."""
    if len(fitting) + len(checking) < FEWEST_ROWS or not len(checking):
        return None
    width = fitting.shape[1]
    widest = min(WIDEST, max(512, COLUMNS_PER_ROW * len(fitting)))
    span = -(-width // (BLOCK * -(-width // widest))) * BLOCK
    parts = [
        _fitted(fitting[:, start : start + span], checking[:, start : start + span], start, least_damping)
        for start in range(0, width, span)
    ]
    plain = np.square(_some(checking)).mean(0).sum()
    return parts if sum(part.costs.sum() for part in parts) < WORTHWHILE * plain else None


def _fitted(fitting: Array, checking: Array, start: int, least_damping: float) -> Feedback:
    """Few rows leave directions that look free and are not, so the damping is the one that does best on others.

    U is Cholesky's lower factor of the moments in reverse order, so the work is done in that order.
    """
    from scipy.linalg import solve_triangular
    from scipy.linalg.blas import ssyrk

    order = _loudest_first(np.einsum("ij,ij->j", fitting, fitting))
    fitting, checking = fitting.take(order[::-1], 1), checking.take(order[::-1], 1)
    moments, checked = ssyrk(1, fitting.T, lower=True), _some(checking).T
    best, costs = None, np.square(checked).mean(1)
    for damping in (each for each in DAMPINGS if each >= least_damping):
        if (lower := _cholesky(moments, damping)) is None:
            break
        tried = np.square(solve_triangular(lower, checked, lower=True, check_finite=False)).mean(1)
        tried *= np.square(lower.diagonal())
        if best and not tried.sum() < 0.98 * costs.sum():
            break
        best, costs = damping, tried
    lower = _cholesky(ssyrk(1, checking.T, 1, moments, lower=True, overwrite_c=True), best) if best else None
    upper = np.eye(len(order), dtype=np.float32) if lower is None else lower[::-1, ::-1] / lower.diagonal()[::-1]
    return Feedback(order + start, upper, costs[::-1].copy())


def _cholesky(moments: Array, damping: float) -> Array | None:
    """The moments are a lower triangle too, with zeros above it."""
    from scipy.linalg.lapack import spotrf

    diagonal, damped = moments.diagonal(), moments.copy("F")
    if not diagonal.any():
        return None
    np.fill_diagonal(damped, diagonal + damping * np.median(diagonal[diagonal > 0]))
    lower, fault = spotrf(damped, lower=True, clean=False, overwrite_a=True)
    return None if fault else lower


def _loudest_first(powers: Array) -> Array:
    if len(powers) % BLOCK:
        return np.argsort(-powers, kind="stable")
    blocks = powers.reshape(-1, BLOCK)
    within = np.argsort(-blocks, axis=1, kind="stable") + BLOCK * np.arange(len(blocks))[:, None]
    order: Array = within[np.argsort(-blocks.sum(1), kind="stable")].ravel()
    return order


def _some(rows: Array) -> Array:
    return rows[:: -(-len(rows) // CHECKED_ROWS)]


def round_span(columns: Array, part: Feedback, scales: Array | None, top: int) -> tuple[Array, Array, Array]:
    """Round [column, channel], which is in the part's order. Without `scales`, each block gets its own.

    Returns the codes, the scales by [block, channel], and each column's sum of r².
    """
    codes, errors = np.empty(columns.shape, np.int8), np.empty_like(columns)
    chosen, residues = [], np.empty(len(columns), np.float32)
    for start in range(0, len(columns), BLOCK):
        at = slice(start, start + BLOCK)
        wanted = columns[at] + part.upper[:start, at].T @ errors[:start]
        candidates = block_scales(wanted) if scales is None else scales[None]
        whole, squares = _round_block(columns[at], wanted, part.upper[at, at], candidates, top)
        if len(candidates) > 1:
            best = np.tensordot(part.costs[at] + part.costs[at].mean(), squares, 1).argmin(0)[None, None]
            whole, squares, candidates = (np.take_along_axis(x, best, 1) for x in (whole, squares, candidates[None]))
        chosen.append(candidates.ravel())
        codes[at], residues[at] = whole[:, 0], squares[:, 0].sum(1)
        np.subtract(columns[at], whole[:, 0] * chosen[-1], out=errors[at])
    by_block = np.stack(chosen)
    if top == 7:  # at 8 bits, the rounding of activations would hide the gain
        _refine(codes, errors, by_block, part.moments, rescales=scales is None)
    return codes, by_block, residues


def _refine(codes: Array, errors: Array, scales: Array, moments: Array, rescales: bool) -> None:
    """Move each 4-bit code and scale to where it is best given the others, of which the first ones knew nothing."""
    for start in [*range(0, len(codes), BLOCK)] * REFINING_PASSES:
        at, scale = slice(start, start + BLOCK), scales[start // BLOCK]
        slopes, within = moments[at] @ errors / scale, moments[at, at]
        old, moves = codes[at].astype(np.float32), np.zeros_like(slopes)
        for column, move in enumerate(moves):
            wanted = (slopes[column] - within[column] @ moves) / within[column, column] + old[column]
            np.subtract(np.minimum(np.maximum(np.rint(wanted), -8), 7), old[column], out=move)
        codes[at] = new = old + moves
        errors[at] -= moves * scale
        if rescales:
            growth = (new * (slopes - within @ moves)).sum(0) / np.maximum((new * (within @ new)).sum(0), 1e-30)
            better = _storable(scale * (1 + growth.clip(-0.1, 0.1)))
            errors[at] -= new * (better - scale)
            scale[:] = better


def block_scales(block: Array, shares: tuple[float, ...] = tuple(np.linspace(0.82, 1.09, 14))) -> Array:
    """Candidates for [column, ...] at 4 bits."""
    reach = np.maximum(block.max(0) / 7, block.min(0) / -8)
    return _storable(np.multiply.outer(np.array(shares, np.float32), reach))


def _storable(scales: Array) -> Array:
    """The nearest that is both a float16, as in the file, and a bfloat16, as in XNNPACK."""
    bits = np.maximum(scales, np.float32(2**-24), dtype=np.float32).view(np.uint32)
    return np.asarray(((bits + 0x8000) & 0xFFFF0000).view(np.float32).astype(np.float16), np.float32)


def _round_block(original: Array, wanted: Array, upper: Array, scales: Array, top: int) -> tuple[Array, Array]:
    """Every candidate scale goes through the whole block, feedback and all, so that luck counts too."""
    feeding = upper.T.copy()
    # Each row starts as what its column would be rounded from if those before it were rounded to zero.
    whole = (wanted + feeding @ original - original)[:, None] / scales
    np.fill_diagonal(np.negative(feeding, feeding), 1)
    flat, unrounded = whole.reshape(len(whole), -1), np.empty((len(whole), scales.size), np.float32)
    lowest, highest = (np.full(scales.size, each, np.float32) for each in (-8 if top == 7 else -top, top))
    for count, (code, exact) in enumerate(zip(flat, unrounded, strict=True), 1):
        feeding[count - 1, :count].dot(flat[:count], exact)
        np.minimum(np.maximum(np.rint(exact, code), lowest, out=code), highest, out=code)
    unrounded -= flat
    unrounded *= scales.ravel()
    return whole, np.square(unrounded, out=unrounded).reshape(whole.shape)
