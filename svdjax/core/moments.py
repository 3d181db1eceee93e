"""The sums over rows that ridge, LIP and the bounds need, as a pytree that can be merged."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import backend, checks, lazy, threads
from svdjax.arrays.batches import Batches
from svdjax.arrays.labels import is_in_range, sum_by_class
from svdjax.arrays.linalg import (
    add_with_error,
    compute_gram,
    divide,
    mask_invalid,
    multiply_transposed,
    round_to_power_of_two,
)
from svdjax.arrays.rows import Block, Rows
from svdjax.arrays.sums import sum_gram
from svdjax.arrays.types import Array, ArrayLike


class Moments(NamedTuple):
    """Means and covariances of features and labels. Pass it in place of both.

    With S = diag(scale), X^T X = count (S covariance S + mean mean^T) and
    X^T Y = count (S cross + mean label_mean^T).

    Attributes:
        count: The number of rows, or the sum of their weights.
        mean: [d].
        label_mean: [c].
        covariance: [d, d], of features divided by `scale`.
        cross: [d, c], the covariance of those with the labels.
        scale: [d], powers of two that keep the squares in range.
        compensation: The rounding error of each of the first five fields. Merging adds it back,
            so float32 accuracy does not decay with the number of batches.
    """

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    label_mean: jax.Array
    covariance: jax.Array
    cross: jax.Array
    scale: jax.Array
    compensation: tuple[jax.Array, ...]


type Features = ArrayLike | Batches | Moments
"""X [n, d], in memory, memory-mapped or row-sharded; or a source that includes the labels."""


def moments(
    features: ArrayLike | Batches,
    labels: ArrayLike | None = None,
    *,
    num_classes: int | None = None,
    sample_weights: ArrayLike | None = None,
) -> Moments:
    """Summarises rows in one pass.

    Args:
        features: X [n, d], in memory, memory-mapped or row-sharded; or `Batches`.
        labels: Class indices [n] or Y [n, c].
        num_classes: c. Give it for class indices if the result is to be merged, since one batch
            may lack the last class.
        sample_weights: [n], at least 0. A row of weight k counts as k copies of that row.

    Examples:
        >>> x, y = np.arange(8.0).reshape(4, 2), np.array([0, 1, 1, 0])
        >>> halves = [moments(x[i : i + 2], y[i : i + 2], num_classes=2) for i in (0, 2)]
        >>> merge_moments(*halves).mean.tolist()
        [3.0, 4.0]
    """
    return compute_moments(
        Rows(features, labels, num_classes=num_classes, sample_weights=sample_weights)
    )


def compute_moments(rows: Rows) -> Moments:
    """`moments` of rows that are already checked."""
    checks.check_width(rows.width)
    is_on_host = lazy.is_cpu_backend() and not (
        rows.sharded or rows.is_weighted or checks.is_traced(rows.arrays)
    )
    if (
        is_on_host
        and rows.arrays
        and (outputs := _compute_host_moments(rows.to_host(), len(rows.arrays[0])))
    ):
        return outputs
    high = rows.origin.astype(rows.dtype)
    origin = high, np.asarray(rows.origin - high, rows.dtype)

    def merge_block(total: Moments | None, block: Block) -> Moments:
        part = _compute_block_moments(block, origin, rows.num_classes)
        return part if total is None else _merge_into(total, part)

    result = rows.reduce_blocks(merge_block, None)
    rows.check_result(result.mean)
    return result


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Merges the moments of two sets of rows (Chan et al., 1979), with compensated sums.

    Examples:
        >>> first, second = (moments(np.eye(2) * k, np.arange(2)) for k in (1, 3))
        >>> merge_moments(first, second).mean.tolist()
        [1.0, 1.0]
    """
    if first.cross.shape != second.cross.shape:
        raise ValueError(
            f"Cannot merge moments for [d, c] = {first.cross.shape} and {second.cross.shape}. "
            "Give every batch the same width and the same num_classes."
        )
    return _merge(first, second)


@np.errstate(all="ignore")
def _compute_host_moments(rows: Rows, count: int) -> Moments | None:
    """Of arrays, by BLAS's symmetric product about one centre, unless that costs range or digits.

    XLA has no such product, and so does up to twice the work.
    """
    first = next(iter(rows))
    is_real = np.count_nonzero(first.index >= 0)
    subset = first.features[: is_real : is_real // 32 + 1]
    centre = np.sort(subset, axis=0)[len(subset) // 2]  # Exact if a column is flat.
    if (abs(centre) <= subset.std(axis=0, dtype=np.float64)).all():
        centre[:] = 0

    @np.errstate(all="ignore")
    def sum_block(block: Block) -> list[Array]:
        x, y = (part[: np.count_nonzero(block.index >= 0)] for part in block[:2])
        z, ones = x - centre if centre.any() else x, np.ones(len(x), x.dtype)
        by_class = (sum_by_class(y, item, rows.num_classes).T for item in (z, ones[:, None]))
        return [*sum_gram(z, ones)[:0:-1], *by_class]

    d, c = rows.width, rows.num_classes
    totals = [np.zeros(shape) for shape in ((d, d), d, (d, c), (1, c))]
    for extra in threads.map_in_parallel(sum_block, rows):
        backend.map_tree(operator.iadd, totals, extra)
    squares, mean_shift, cross, (label_mean,) = (total / count for total in totals)
    variance = np.diag(squares) - mean_shift**2
    is_constant = (np.diag(squares) == 0) & ~cross.any(axis=1)
    is_in_scale = (variance > 1e-24) & (variance < 1e24) & (mean_shift**2 < 4 * variance)
    if not (
        (is_in_scale | (is_constant & (mean_shift == 0))).all()
        and is_in_scale.any()
        and np.isfinite(cross).all()
    ):
        return None
    scale = np.exp2(
        np.round(np.log2(np.where(is_in_scale, variance, 1e-18 * variance.max())) / 2) + 2
    )
    covariance = (squares - np.outer(mean_shift, mean_shift)) / np.outer(scale, scale)
    cross = (cross - np.outer(mean_shift, label_mean)) / scale[:, None]
    exact = count, rows.origin + centre + mean_shift, label_mean, covariance, cross
    fields = [np.asarray(field, rows.dtype) for field in exact]
    compensation = tuple(np.asarray(a - b, rows.dtype) for a, b in zip(exact, fields, strict=True))
    return jax.device_put(Moments._make((*fields, scale.astype(rows.dtype), compensation)))


@functools.partial(jax.jit, static_argnums=2)
def _compute_block_moments(
    block: Block, origin: tuple[jax.Array, jax.Array], num_classes: int
) -> Moments:
    dtype = origin[0].dtype
    x, weights = block.features.astype(dtype), block.weights.astype(dtype)[:, None]
    count = weights.sum()
    fractions = divide(weights, count)
    # A row of weight 0 must not set the scale, or its size would cost the others their range.
    is_counted = (weights > 0) | (count == 0)
    low = x.min(axis=0, where=is_counted, initial=jnp.inf)
    high = x.max(axis=0, where=is_counted, initial=-jnp.inf)
    # Clipping makes a constant column exactly 0 once it is centred.
    centre = jax.lax.stop_gradient(jnp.clip(multiply_transposed(fractions, x)[0], low, high))
    # A constant column has no scale of its own, but its gradient needs one that is not 0.
    scale = round_to_power_of_two(jnp.where(high > low, high - low, 1e-9 * (high - low).max()))
    # The barrier stops XLA from working these out again for every row.
    centre, inverse, fractions = jax.lax.optimization_barrier((centre, 1 / scale, fractions))
    x = (x - centre[None, :]) * inverse[None, :]
    weighted = x * fractions
    mean_shift = multiply_transposed(fractions, x)[0]
    label_mean = divide(sum_by_class(block.labels, weights, num_classes)[:, 0], count)
    covariance = _compute_weighted_gram(x, fractions) - jnp.outer(mean_shift, mean_shift)
    cross = sum_by_class(block.labels, weighted, num_classes).T - jnp.outer(mean_shift, label_mean)
    mean, compensation = add_with_error(origin[0], centre)
    mean, compensation = add_with_error(mean, compensation + origin[1] + mean_shift * scale)
    mean = mask_invalid(mean, is_in_range(block.labels, num_classes) & (weights >= 0).all())
    zeros = [jnp.zeros_like(field) for field in (count, label_mean, covariance, cross)]
    return Moments(
        count, mean, label_mean, covariance, cross, scale, (zeros[0], compensation, *zeros[1:])
    )


@jax.custom_jvp
def _compute_weighted_gram(x: jax.Array, weights: jax.Array) -> jax.Array:
    """x^T diag(weights) x for weights [m, 1], with a derivative where a weight is 0."""
    return compute_gram(x * jax.lax.optimization_barrier(jnp.sqrt(weights)))


@_compute_weighted_gram.defjvp
def _differentiate_weighted_gram(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, weights), (dx, dweights) = primals, tangents
    half = multiply_transposed(x, dx * weights + x * dweights / 2)
    return _compute_weighted_gram(x, weights), half + half.T


def _merge_pair(first: Moments, second: Moments) -> Moments:
    mean_difference = (second.mean - first.mean) + (second.compensation[1] - first.compensation[1])
    scale = jnp.maximum(
        jnp.maximum(first.scale, second.scale), round_to_power_of_two(jnp.abs(mean_difference))
    )
    fraction = divide(second.count, first.count + second.count)

    def rescale_fields(fields: tuple[jax.Array, ...], old: jax.Array) -> list[jax.Array]:
        ratio = (old / scale)[:, None]
        return [*fields[:3], fields[3] * ratio * ratio.T, fields[4] * ratio]

    values = rescale_fields(first[:5], first.scale)
    compensation = rescale_fields(first.compensation, first.scale)
    others = rescale_fields(second[:5], second.scale)
    spread = (1 - fraction) * mean_difference / scale
    label_difference = second.label_mean - first.label_mean
    steps = (
        second.count + second.compensation[0],
        fraction * mean_difference,
        fraction * label_difference,
        fraction * (others[3] - values[3] + jnp.outer(spread, mean_difference / scale)),
        fraction * (others[4] - values[4] + jnp.outer(spread, label_difference)),
    )
    sums = [add_with_error(v, s + e) for v, s, e in zip(values, steps, compensation, strict=True)]
    fields, errors = zip(*sums, strict=True)
    return Moments._make((*fields, scale, errors))


_merge = jax.jit(_merge_pair)
_merge_into = jax.jit(_merge_pair, donate_argnums=0)
