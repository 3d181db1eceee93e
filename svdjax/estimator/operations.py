"""Array operations and control flow that have one meaning in NumPy and in JAX."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from svdjax.arrays import lazy
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array


def reduce_max(values: Array, axis: int = 0) -> Array:
    """`values.max(axis)`, whose derivative is that of the entry at the argmax.

    JAX's own rule divides by the number of entries that equal the maximum. That is 0 where XLA
    computes `values` twice with different rounding, and the gradient is then NaN.
    """
    return _build_max()(values, axis) if lazy.is_array(values) else values.max(axis=axis)


def normalize[A: Array](values: A, axis: int = 0) -> A:
    """Non-negative values scaled to sum to 1 along `axis`; zeros stay zeros."""
    return cast(A, values * (1 / (values.sum(axis=axis, keepdims=True) + 1e-18)))


def combine(coefficients: Array, arrays: Array) -> Array:
    """sum_k coefficients[..., k] arrays[k], as one matrix product."""
    if get_namespace(coefficients, arrays) is not np:  # A reshape would gather sharded rows.
        return jnp.tensordot(coefficients, arrays, 1)
    combined = coefficients @ arrays.reshape(len(arrays), -1)
    return combined.reshape(*coefficients.shape[:-1], *arrays.shape[1:])


def iterate[State](update: Callable[[State], State], state: State, step_count: int) -> State:
    """Applies `update` `step_count` times: in a `lax.scan` under a trace, and else in a loop.

    The loop ends early at a fixed point, which `select` shows by returning the state itself.
    """
    if lazy.has_jax_leaf(state, lambda leaf: isinstance(leaf, jax.core.Tracer)):
        return jax.lax.scan(lambda carry, _: (update(carry), None), state, length=step_count)[0]
    for _ in range(step_count):
        previous, state = state, update(state)
        if state is previous:
            break
    return state


def select[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """One of two trees of the same shapes, by a scalar condition that may be traced."""
    if lazy.is_array(condition):
        return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
    return if_true if condition else if_false


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, descending, and the eigenvectors. Gradients are finite at tied values."""
    values, vectors = _build_eigh()(matrix) if lazy.is_array(matrix) else np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


@functools.cache
def _build_max() -> Callable[[Array, int], Array]:
    maximum = jax.custom_jvp(lambda values, axis: values.max(axis=axis), nondiff_argnums=(1,))

    @maximum.defjvp
    def differentiate(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
        indices = primals[0].argmax(axis=axis, keepdims=True)
        return maximum(*primals, axis), jnp.take_along_axis(*tangents, indices, axis).squeeze(axis)

    return maximum


@functools.cache
def _build_eigh() -> Callable[[Array], tuple[Array, Array]]:
    eigh = jax.custom_jvp(lambda matrix: tuple(jnp.linalg.eigh(matrix)))

    @eigh.defjvp
    def differentiate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
        values, vectors = eigh(*primals)
        change, differences = vectors.T @ tangents[0] @ vectors, values[None, :] - values[:, None]
        is_distinct = abs(differences) > 8 * jnp.finfo(values.dtype).eps * values[-1]
        rotation = jnp.where(is_distinct, change / jnp.where(is_distinct, differences, 1), 0)
        return (values, vectors), (jnp.diagonal(change), vectors @ rotation)

    return eigh
