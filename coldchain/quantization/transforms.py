"""x W' = (x T) (W / T')': a change of basis in which a layer's input and its weights both round better.

Trained transformers meet their few huge inputs with small weights. The first take an activation's whole range, and
the second drown in a channel's step. A factor for each input evens that out, and a rotation spreads what is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from coldchain.quantization.rounding import Storage
from coldchain.store.arrays import Array, in_rows

SAMPLED = 256  # rows of weights and of inputs that a transform is judged on
FACTOR_RANGE = 2.0**6  # either way from 1
FACTORS_GAIN = 1.15  # how many times smaller the squared error has to get
# A quarter is best for rounding to nearest. Compensation looks after loud inputs by itself, and needs less.
LOUDNESS_EXPONENT = {4: 0.12, 8: 0.25}
NARROW = 64  # in a layer with fewer outputs the factors take a noticeable time, and have to gain more
WIDE_TABLE = 128  # narrower ones are in models that do little but look them up, so a rotation would be felt
ROTATION_GAIN = {4: 1.03, 8: 1.3}  # by bits
ROTATION_COST = {4: 1 / 4, 8: 1 / 16}  # the most multiplications that it may add, as a share of the layers' own
ROTATION_SIZES = {4: (32, 16), 8: (64, 32, 16)}


@dataclass(frozen=True, eq=False)
class Transform:
    factors: Array | None = None
    rotation: int = 0  # how many neighbouring inputs are mixed

    def __bool__(self) -> bool:
        return self.factors is not None or bool(self.rotation)

    def of_inputs(self, rows: Array) -> Array:
        return self._rotated(self._scaled(rows, 1))

    def of_weights(self, rows: Array) -> Array:
        return self._rotated(self._scaled(rows, -1))

    def _scaled(self, rows: Array, power: int) -> Array:
        if self.factors is None:
            return rows
        scaled: Array = np.multiply(rows.reshape(-1, len(self.factors)), self.factors**power, order="C")
        return scaled.reshape(rows.shape)

    def _rotated(self, rows: Array) -> Array:
        if not self.rotation:
            return rows
        rotated: Array = rows.reshape(-1, self.rotation) @ hadamard(self.rotation)
        return rotated.reshape(rows.shape)


@cache
def hadamard(size: int) -> Array:
    """Orthonormal. Its rows have scattered signs, or the mean that inputs share would gather in one of them."""
    signs = np.where([(0x9E3779B97F4A7C15 >> bit) & 1 for bit in range(size)], 1, -1)
    matrix = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    return np.asarray(signs[:, None] * matrix / np.sqrt(size), np.float32)


def from_weights(matrices: Sequence[Array]) -> Transform:
    """For dense layers of [output, input] without examples: an input with small weights is taken to be loud."""
    sizes = sum(_share_of_each_input(matrix, matrix.shape[1]) for matrix in matrices) + np.float32(1e-30)
    # The narrower the layer, the more its factors cost, and the more its inputs differ by chance.
    uneven = sizes.max() > max(1.5, 1 + 256 / sum(map(len, matrices))) ** 2 * sizes.min()
    return Transform(_normalized(np.sqrt(sizes)) if uneven else None)


def choose(matrices: Sequence[Array], rows: Array | None, inputs: int, storage: Storage, may_rotate: bool) -> Transform:
    """The cheapest transform that is worth its time, for layers of [output, tap and input] that share their input.

    `rows` are that input on the examples. A table that is only looked up has none: all its columns count alike.
    """
    sizes = sum(_share_of_each_input(matrix, inputs) for matrix in matrices) + np.float32(1e-30)
    squares = np.ones(inputs) if rows is None else np.square(rows).reshape(-1, inputs).mean(0)
    if not squares.any():
        return Transform()
    squares = np.maximum(squares, np.median(squares[squares > 0]) / 4)  # what was quiet may yet be loud
    weights = np.concatenate([(some := sample(matrix)) / (np.linalg.norm(some) or 1) for matrix in matrices])
    some_rows = None if rows is None else sample(rows)

    def noise(transform: Transform) -> float:
        rounded = transform.of_weights(weights)
        if some_rows is None:
            powers = np.ones(inputs) if transform.factors is None else transform.factors**2
            mixed = transform.rotation or 1
            return float(_noise_of_steps(rounded, storage) @ powers.reshape(-1, mixed).mean(1).repeat(mixed))
        given = transform.of_inputs(some_rows)
        of_weights = float(_noise_of_steps(rounded, storage) @ np.square(given).mean(0))
        return of_weights + (input_noise(given, rounded) if storage.rounds_inputs else 0)

    best, balanced = (
        Transform(),
        Transform(_normalized(sizes**0.25 / squares ** LOUDNESS_EXPONENT[storage.bits if may_rotate else 8])),
    )
    products = sum(matrix.size for matrix in matrices) / inputs  # that each input takes part in
    if noise(balanced) * max(FACTORS_GAIN, NARROW / products) < noise(best):
        best = balanced
    affordable = ROTATION_COST[storage.bits] * products
    if rows is None and inputs < WIDE_TABLE:
        return best
    size = next((size for size in ROTATION_SIZES[storage.bits] if size <= affordable and not inputs % size), 0)
    if size and may_rotate:
        rotated = min((Transform(each.factors, size) for each in (best, balanced)), key=noise)
        # A table's few rows with outliers are its commonest tokens', so they count for far more than a sample shows.
        gain = 0.9 if rows is None else ROTATION_GAIN[storage.bits]
        return rotated if noise(rotated) * gain < noise(best) else best
    return best


def input_noise(rows: Array, weights: Array) -> float:
    """The mean squared error of a row of results, from rounding each input row to 256 levels."""
    steps = (rows.max(1, initial=0) - rows.min(1, initial=0)) / 255
    return float(np.square(steps).mean() / 12 * np.square(weights).sum())


def sample(rows: Array) -> Array:
    return in_rows(rows[:: -(-len(rows) // SAMPLED)])


def _noise_of_steps(weights: Array, storage: Storage) -> Array:
    """Each column's expected squared error, summed over the channels."""
    block = storage.block or weights.shape[1]
    steps = np.abs(weights).reshape(len(weights), -1, block).max(2) / 2 ** (storage.bits - 1)
    return np.repeat(np.square(steps).sum(0) / 12, block)


def _share_of_each_input(matrix: Array, inputs: int) -> Array:
    squares = np.square(matrix[:: max(1, len(matrix) // 4096)])
    shares: Array = ((1 / np.maximum(squares.sum(1), np.float32(1e-30))) @ squares).reshape(-1, inputs).sum(0)
    return shares


def _normalized(factors: Array) -> Array:
    return np.asarray(np.clip(factors / np.median(factors), FACTOR_RANGE**-2, FACTOR_RANGE), np.float32)
