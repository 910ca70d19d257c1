"""x W = (x f) (W / f): factors that even out a dense layer's inputs before either side is rounded.

Trained transformers meet their few huge inputs with small weights. The first take an activation's whole range, and
the second drown in a channel's step.
"""

from collections.abc import Sequence

import numpy as np

from coldchain.store.arrays import Array

WORTHWHILE = 1.2  # how many times smaller the squared error has to get
SMALLEST = 2.0**-10


def factors(matrices: Sequence[Array], squares: Array | None) -> Array | None:
    """For layers of [output, input] that share their input, whose mean squares the examples may have shown."""
    sizes = sum(map(_share_of_each_input, matrices)) + np.float32(1e-30)
    if squares is None:
        # The narrower the layer, the more its factors cost, and the more its inputs differ by chance.
        uneven = sizes.max() > max(1.5, 1 + 256 / sum(map(len, matrices))) ** 2 * sizes.min()
        return _normalized(np.sqrt(sizes)) if uneven else None
    if not np.isfinite(squares).all() or not squares.any():
        return None
    squares = np.maximum(squares, np.median(squares[squares > 0]) / 2)  # what was quiet may yet be loud
    if squares.mean() * sizes.mean() < WORTHWHILE * np.sqrt(squares * sizes).mean() ** 2:
        return None
    return _normalized((sizes / squares) ** 0.25)


def _share_of_each_input(matrix: Array) -> Array:
    squares = np.square(matrix)
    shares: Array = (1 / np.maximum(squares.sum(1), np.float32(1e-30))) @ squares
    return shares


def _normalized(factors: Array) -> Array:
    return np.maximum(factors / factors.max(), SMALLEST).astype(np.float32)  # type: ignore[no-any-return]
