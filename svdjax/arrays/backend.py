"""Steps that are written once, and run by NumPy on host arrays and by JAX on its own.

Most fits are first calls on a few thousand rows, where compiling would take longer than the work.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from svdjax.arrays import lazy
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array, PyTree

MIN_LOGIT = -40.0
"""Scores are raised to this far below their row's top, since subnormal numbers slow a CPU down."""
ROW_MAJOR_MIN_CLASSES = 192
"""With fewer classes, arrays [m, c] have each column contiguous, which NumPy reduces faster."""


def get_namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, traced or not; otherwise `numpy`."""
    return jnp if lazy.has_jax_leaf(trees) else np


def jit_if_jax[Function: Callable[..., Any]](function: Function) -> Function:
    """Runs a function as it is on NumPy arrays, and jitted at the highest precision on JAX's.

    Arguments that are passed by keyword are static.
    """
    jitted = functools.cache(lambda names: jax.jit(function, static_argnames=names))

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        if not lazy.has_jax_leaf(arguments):
            return function(*arguments, **options)
        with jax.default_matmul_precision("highest"):
            return jitted(tuple(options))(*arguments, **options)

    return cast(Function, run)


def map_tree(function: Callable[..., Any], *trees: PyTree) -> Any:
    """`jax.tree.map` over nested tuples and lists, without JAX."""
    if not isinstance(first := trees[0], tuple | list):
        return None if first is None else function(*trees)
    results = (map_tree(function, *parts) for parts in zip(*trees, strict=True))
    return getattr(first, "_make", type(first))(results)


def softmax[A: Array](logits: A, axis: int = -2) -> tuple[A, A]:
    """Returns the probabilities and log-sum-exp of logits, by default class-major [..., c, m]."""
    xp, top = get_namespace(logits), logits.max(axis=axis, keepdims=True)
    top = top if xp is np else jax.lax.stop_gradient(top)
    powers = logits - top
    in_place = {"out": powers} if xp is np else {}
    powers = xp.exp(xp.maximum(powers, MIN_LOGIT, **in_place), **in_place)
    total = powers.sum(axis=axis, keepdims=True)
    powers *= 1 / total
    return powers, (top + xp.log(total)).squeeze(axis)


def select_top_k(values: Array, k: int) -> tuple[Any, Any]:
    """The k largest entries of each row of [m, n], descending, and their columns."""
    if lazy.is_array(values):
        return jax.lax.top_k(values, k)
    (m, n), values = values.shape, np.ascontiguousarray(values)
    if n >= 32 * k:
        # The k largest lie in the k strided groups whose own largest are greatest.
        groups = n // int(np.sqrt(n / k))
        depth = n // groups
        top_groups = select_top_k(
            values[:, : depth * groups].reshape(m, depth, groups).max(axis=1), k
        )[1]
        candidates = (top_groups[:, :, None] + groups * np.arange(depth)).reshape(m, k * depth)
        columns = np.hstack([candidates, np.tile(np.arange(depth * groups, n), (m, 1))])
        columns = _gather_columns(
            columns, np.argpartition(_gather_columns(values, columns), -k, axis=1)[:, -k:]
        )
    else:
        columns = np.argpartition(values, -k, axis=1)[:, -k:]
    top = _gather_columns(values, columns)
    order = np.argsort(-top, axis=1)
    return _gather_columns(top, order), _gather_columns(columns, order)


def _gather_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.take(values, columns + values.shape[1] * np.arange(len(values))[:, None])


def scatter_add(values: Array, columns: Array, width: int) -> Any:
    """[m, width], with the entries of `values` [m, k] added up at their `columns` [m, k]."""
    if get_namespace(values, columns) is jnp:  # A GPU's scatter would add them in no fixed order.
        is_match = columns[:, :, None] == jnp.arange(width)[None, None, :]
        return jnp.where(is_match, values[:, :, None], 0).sum(axis=1)
    m = len(values)
    sums, rows = np.zeros(m * width, values.dtype), np.arange(m)[:, None]
    indices = rows * width + columns if width >= ROW_MAJOR_MIN_CLASSES else columns * m + rows
    np.add.at(sums, indices.ravel(), values.ravel())
    return sums.reshape(m, width, order="C" if width >= ROW_MAJOR_MIN_CLASSES else "F")
