"""Gather, scatter, convolution and dot_general with random parameters, from fixed seeds."""

from functools import partial

import numpy as np
import pytest
from jax import lax
from lowering.comparing import RUNTIMES, Suite

SEEDS = range(12)


def shuffled(rng, count):
    return rng.permutation(count).tolist()


def random_windows(rng):
    """An operand, indices that are often out of range, and the dimension numbers that gather and scatter share."""
    shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    axes = shuffled(rng, len(shape))
    batching = [axes.pop()] if len(axes) > 1 and rng.random() < 0.4 else []
    indexed = axes[: rng.integers(1, len(axes) + 1)]
    sizes = [1 if axis in batching else int(rng.integers(1, size + 1)) for axis, size in enumerate(shape)]
    collapsed = sorted(axis for axis in axes if sizes[axis] == 1 and rng.random() < 0.7)
    batch = rng.integers(1, 4, rng.integers(0, 3)).tolist()
    paired = [int(rng.integers(len(batch) + 1))] if batching else []
    if batching:
        batch.insert(paired[0], shape[batching[0]])
    window = [size for axis, size in enumerate(sizes) if axis not in collapsed + batching]
    offsets = sorted(shuffled(rng, len(window) + len(batch))[: len(window)])
    indices = np.stack([rng.integers(0, shape[axis] - sizes[axis] + 1, batch) for axis in indexed], -1)
    indices = np.where(rng.random(indices.shape) < 0.15, rng.choice([-1, 4, 2**31 - 1], indices.shape), indices)
    numbers = tuple(map(tuple, (offsets, collapsed, indexed, batching, paired)))
    result = [(window if axis in offsets else batch).pop(0) for axis in range(len(window) + len(batch))]
    return rng.standard_normal(shape, np.float32), indices.astype(np.int32), numbers, sizes, result


def gather(rng):
    x, indices, numbers, sizes, _ = random_windows(rng)
    mode, fill = rng.choice(["clip", "fill", "promise_in_bounds"]), rng.choice([None, 7.0])
    numbers = lax.GatherDimensionNumbers(*numbers)
    return partial(lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode=mode, fill_value=fill), x, indices


def scatter(rng):
    x, indices, numbers, _, shape = random_windows(rng)
    kind = rng.choice([lax.scatter, lax.scatter_add, lax.scatter_mul, lax.scatter_min, lax.scatter_max])
    function = partial(kind, dimension_numbers=lax.ScatterDimensionNumbers(*numbers), mode=rng.choice(["clip", "drop"]))
    return function, x, indices, np.asarray(rng.standard_normal(shape, np.float32))


def convolution(rng):
    rank, groups, batch_groups = int(rng.integers(1, 4)), *rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]).tolist()
    inputs, outputs = rng.integers(1, 3, 2).tolist()
    image = [2 * batch_groups, inputs * groups, *rng.integers(6, 9, rank)]
    kernel = [outputs * groups * batch_groups, inputs, *rng.integers(1, 4, rank)]
    strides, spacing, dilation = (rng.integers(1, 3 if rng.random() < 0.5 else 2, rank).tolist() for _ in range(3))
    padding = (
        "SAME"
        if max(spacing) == 1 and rng.random() < 0.4
        else [(rng.integers(-1, 3), rng.integers(3)) for _ in strides]
    )
    numbers = lax.ConvDimensionNumbers(*(tuple(shuffled(rng, rank + 2)) for _ in range(3)))
    x, k = (
        rng.standard_normal(np.array(shape)[np.argsort(spec)], np.float32)
        for shape, spec in zip((image, kernel), numbers, strict=False)
    )
    return (
        lambda x, k: lax.conv_general_dilated(x, k, strides, padding, spacing, dilation, numbers, groups, batch_groups),
        x,
        k,
    )


def dot_general(rng):
    batch, summed, *free = (rng.integers(1, 4, rng.integers(0, 3)).tolist() for _ in range(4))
    dtype, operands, places = rng.choice(["float32", "float32", "int32"]), [], []
    for own in free:
        shape = batch + summed + own
        places.append(shuffled(rng, len(shape)))
        operands.append(np.asarray(100 * rng.standard_normal([shape[i] for i in np.argsort(places[-1])])).astype(dtype))
    numbers = [p[len(batch) : len(batch) + len(summed)] for p in places], [p[: len(batch)] for p in places]
    return partial(lax.dot_general, dimension_numbers=numbers), *operands


SUITES = {
    make.__name__: Suite({f"seed_{seed}": make(np.random.default_rng(seed)) for seed in SEEDS})
    for make in (gather, scatter, convolution, dot_general)
}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("primitive", SUITES)
def test_matches_jax(primitive, seed, runtime):
    SUITES[primitive].check(f"seed_{seed}", runtime)
