"""Logits [..., c] with their labels, as the functions for a training loop take them."""

import jax
import jax.numpy as jnp

from svdjax.arrays import checks
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.linalg import mask_invalid
from svdjax.arrays.types import ArrayLike


def validate_logits(logits: ArrayLike) -> jax.Array:
    """Returns `logits` [..., c] in float32 or wider."""
    array = jnp.asarray(checks.as_real_array(logits, "logits"))
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., c] with c > 0, got {array.shape}.")
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def validate_logit_labels(logits: jax.Array, labels: ArrayLike, name: str = "labels") -> jax.Array:
    """Returns int32 class indices [...], or non-negative weights with the shape of `logits`."""
    array, class_count = checks.as_real_array(labels, name), logits.shape[-1]
    if array.shape not in (logits.shape, logits.shape[:-1]):
        raise ValueError(
            f"{name} must have shape {logits.shape[:-1]} (class indices) or {logits.shape} for "
            f"logits of shape {logits.shape}, got {array.shape}."
        )
    is_concrete = array.size > 0 and not checks.is_traced(logits, array)
    if array.shape == logits.shape:
        if is_concrete:
            checks.validate_range(array, name, 0, ndim=array.ndim)
        return jnp.asarray(array)
    if is_concrete and class_count <= checks.MAX_CLASSES:
        validate_labels(array.reshape(-1), num_classes=class_count, name=name)
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jnp.where(array == jnp.round(array), array, -1)
    return jnp.asarray(array, jnp.int32)


def take_class(values: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns values[..., label] for class indices [...], and NaN for an index out of range."""
    selected = jnp.take_along_axis(values, labels[..., None], axis=-1, mode="clip")[..., 0]
    return mask_invalid_labels(selected, labels, values.shape[-1])


def mask_invalid_labels(result: jax.Array, labels: jax.Array, class_count: int) -> jax.Array:
    """Returns `result` [...], with NaN in value and gradient where an index is out of range."""
    return mask_invalid(result, (labels >= 0) & (labels < class_count))
