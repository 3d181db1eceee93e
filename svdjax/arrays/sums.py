"""Weighted sums over a block of rows, from which means and covariances follow."""

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.types import Array


def sum_cross_products(features: Array, values: Array) -> Array:
    """Returns values [c, m] @ [features, 1], shape [c, d + 1]."""
    parts = values @ features, values.sum(axis=1, keepdims=True)
    return backend.get_namespace(values, features).concatenate(parts, axis=1)


@backend.jit_if_jax
def sum_gram(features: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Returns the weighted sums of 1, of x [d] and of x x^T [d, d] over features [m, d]."""
    if isinstance(weights, np.ndarray) and isinstance(features, np.ndarray):
        # With equal operands BLAS computes only half of the product.
        left = right = features if (weights == 1).all() else features * np.sqrt(weights)[:, None]
    else:
        left, right = features * weights[:, None], features
    return weights.sum(), weights @ features, left.T @ right
