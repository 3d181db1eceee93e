"""Labels as class indices [n] or as a matrix Y [n, c]: validation, and products with Y."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from svdjax.arrays import checks
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array, ArrayLike


def validate_labels(
    labels: ArrayLike, *, num_classes: int | None, rows: int | None = None, name: str = "labels"
) -> tuple[Array, int]:
    """Checks labels of either form and returns them with the number of classes."""
    array = checks.as_real_array(labels, name)
    if num_classes is not None:
        num_classes = checks.validate_integer(num_classes, "num_classes", 1, checks.MAX_CLASSES)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} must be class indices [n] or a matrix [n, c], but has shape {array.shape}."
        )
    if array.size == 0:
        raise ValueError(f"{name} has no rows or no classes: its shape is {array.shape}.")
    if rows is not None and len(array) != rows:
        raise ValueError(
            f"features has {rows} rows but {name} has shape {array.shape}. Both need one row per "
            "example; is one of them transposed?"
        )
    if array.ndim == 1:
        return _validate_indices(array, num_classes, name)
    if num_classes not in (None, array.shape[1]):
        raise ValueError(
            f"{name} has shape {array.shape}, but there are {num_classes} classes. Pass class "
            f"indices of shape [n] or a matrix [n, {num_classes}]."
        )
    _check_limit(array.shape[1])
    checks.check_finite(array, name)
    return array, array.shape[1]


def _validate_indices(array: Array, num_classes: int | None, name: str) -> tuple[Array, int]:
    if checks.is_traced(array):
        if num_classes is None:
            raise ValueError(f"{name} are traced class indices, so num_classes must be given.")
        return jnp.where(array == jnp.round(array * 1), array, -1).astype(jnp.int32), num_classes
    checks.check_finite(array, name)
    low, high = checks.compute_extremes(array)
    if array.dtype.kind not in "iub" and checks.compute_extremes(array % 1)[1] > 0:
        raise ValueError(
            f"{name} of shape [n] must be whole class indices, but has fractions. For a "
            "numeric target, call fit_regression."
        )
    if low < 0:
        raise ValueError(f"Found the label {low:g} in {name}; class indices start at 0.")
    if num_classes is not None and high >= num_classes:
        raise ValueError(
            f"Found the label {high:g} in {name}, but the {num_classes} classes are numbered "
            f"0 to {num_classes - 1}."
        )
    _check_limit(int(high) + 1)
    indices = array if array.dtype == np.int32 else array.astype(np.int32)
    return indices, num_classes or int(high) + 1


def _check_limit(num_classes: int) -> None:
    if num_classes > checks.MAX_CLASSES:
        raise ValueError(
            f"The labels imply {num_classes:,} classes, above the limit of {checks.MAX_CLASSES:,}."
            " If they are ids, number them from 0 with numpy.unique(labels, return_inverse=True)."
        )


def is_in_range(labels: jax.Array, num_classes: int) -> jax.Array:
    """Returns whether all labels are valid; what jitted code uses in place of `validate_labels`."""
    is_valid = (labels >= 0) & (labels < num_classes) if labels.ndim == 1 else jnp.isfinite(labels)
    return is_valid.all()


def expand_labels[A: Array](labels: A, class_count: int, dtype: DTypeLike) -> A:
    """Returns class indices [m] as one-hot columns [c, m]. A matrix [c, m] passes through."""
    if labels.ndim == 2:
        return labels
    classes = get_namespace(labels).arange(class_count, dtype=labels.dtype)
    return (classes[:, None] == labels[None, :]).astype(dtype)


def multiply_labels(matrix: Array, labels: Array) -> Array:
    """Returns matrix [..., c] @ `expand_labels(labels)`; a gather for class indices."""
    if labels.ndim == 2:
        return matrix @ labels
    return get_namespace(matrix, labels).take(matrix, labels, axis=-1, mode="clip")


def sum_by_class(labels: Array, values: Array, num_classes: int) -> Any:
    """Returns Y^T @ values, [c, k], for labels [m] or [m, c] and values [m, k].

    Class indices are scattered only on a CPU: a GPU would add them in no fixed order.
    """

    def sum_by_product(labels: Array, values: Array) -> Array:
        return expand_labels(labels.T, num_classes, bool).astype(values.dtype) @ values

    def sum_by_scatter(labels: Array, values: Array) -> Array:
        # A scatter adds one row after another, so long sums use buckets to limit rounding.
        bucket = max(8192, 8 * num_classes)
        size = bucket if len(labels) > 8 * bucket else None
        return jax.ops.segment_sum(values, labels, num_classes, bucket_size=size)

    if get_namespace(labels, values) is np:
        if labels.ndim == 2:
            return sum_by_product(labels, values)
        ones, starts = np.ones(len(values), values.dtype), np.arange(len(values) + 1)
        return scipy.sparse.csc_array((ones, labels, starts), (num_classes, len(values))) @ values
    with jax.default_matmul_precision("highest"):
        if labels.ndim == 2:
            return sum_by_product(labels, values)
        return jax.lax.platform_dependent(
            labels, values, cpu=sum_by_scatter, default=sum_by_product
        )


def count_classes(labels: ArrayLike | None) -> int | None:
    """The number of classes that labels show, or None if they are absent or traced indices."""
    if labels is None or (checks.is_traced(labels) and np.ndim(labels) == 1):
        return None
    return validate_labels(labels, num_classes=None)[1]
