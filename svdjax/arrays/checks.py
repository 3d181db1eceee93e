"""Checks that public functions make before compiled code sees their input.

Shapes are always checked. Values are checked where they are known; under a trace the jitted cores
turn a bad value into a NaN result instead.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from svdjax.arrays import backend, lazy
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array, ArrayLike, PyTree

MAX_FEATURES = 16_384
"""The largest d for which a [d, d] matrix is formed."""
MAX_CLASSES = 32_768
"""The largest number of classes."""
MAX_FITTED_CLASSES = 16_384
"""The largest for the estimator, which holds several [c, c] matrices."""


def is_traced(*values: PyTree) -> bool:
    """Whether any array in `values` is being traced, so that its contents are unknown."""
    return lazy.has_jax_leaf(values, lambda leaf: isinstance(leaf, jax.core.Tracer))


def get_working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """float64 if JAX has it enabled and an input uses it; otherwise float32."""
    is_float64 = any(np.dtype(dtype) == np.float64 for dtype in dtypes)
    if not is_float64 or lazy.is_default_cpu_backend():
        return np.dtype(np.float32)
    return jax.dtypes.canonicalize_dtype(np.float64)


def as_real_array(value: object, name: str) -> Array:
    """`value` as a JAX or NumPy array of real numbers, without copying it."""
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray().")
    array = value if lazy.is_array(value) or isinstance(value, np.memmap) else np.asarray(value)
    kinds = np.floating, np.integer  # JAX knows more of each, such as bfloat16.
    if array.dtype.kind not in "fiub" and not any(jnp.issubdtype(array.dtype, k) for k in kinds):
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def _is_in_host_memory(array: jax.Array) -> bool:
    """NumPy then reads it in place, and nothing has to compile."""
    return lazy.is_cpu_backend() and array.is_fully_addressable


@backend.jit_if_jax
def _compute_extremes(array: jax.Array) -> jax.Array:
    extremes = jnp.stack([array.min(), array.max()])
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return extremes
    return jnp.where(
        jnp.isnan(array).any(), jnp.nan, extremes
    )  # A minimum over shards may drop a NaN.


def compute_extremes(array: Array) -> tuple[float, float]:
    """The smallest and largest entry of a concrete array; NaN if it holds one."""
    if lazy.is_array(array) and not _is_in_host_memory(array):
        low, high = np.asarray(_compute_extremes(array)).tolist()
        return float(low), float(high)
    host = np.asarray(array)
    with np.errstate(invalid="ignore"):
        return float(host.min()), float(host.max())


def check_finite(array: Array, name: str) -> None:
    """Raises if a concrete array holds NaN, inf, or a number too large to compute with."""
    if is_traced(array):
        return
    max_magnitude = np.abs(compute_extremes(array)).max()
    if not np.isfinite(max_magnitude):
        location = ""
        if array.ndim == 2 and getattr(array, "is_fully_addressable", True):
            host = np.asarray(array)
            with np.errstate(invalid="ignore"):
                finite = np.isfinite(host.min(axis=1)) & np.isfinite(host.max(axis=1))
            location = f", first in row {finite.argmin()}"
        raise ValueError(f"Found NaN or inf in {name}{location}.")
    if max_magnitude > float(np.finfo(get_working_dtype(array.dtype)).max):
        raise ValueError(f"Found {max_magnitude:.3g} in {name}, too large for float32. Rescale it.")


def validate_matrix_shape(value: object, name: str, shape: str) -> Array:
    """A real matrix with at least one row and one column. Its values are not read."""
    array = as_real_array(value, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix of shape {shape}, but has shape {array.shape}.")
    if 0 in array.shape:
        missing = "rows" if array.shape[0] == 0 else "columns"
        raise ValueError(f"{name} has no {missing}: its shape is {array.shape}.")
    return array


def validate_matrix(value: ArrayLike, name: str, shape: str = "[d, c]") -> jax.Array:
    """A finite matrix in the working dtype."""
    array = validate_matrix_shape(value, name, shape)
    check_finite(array, name)
    return jnp.asarray(array, get_working_dtype(array.dtype))


def validate_integer(value: Any, name: str, low: int, high: int = 2**31 - 1) -> int:
    """A static integer in [low, high]."""
    if is_traced(value):
        raise ValueError(f"{name} fixes a shape, so it cannot be traced; mark it static in jit.")
    if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise ValueError(f"{name} must be an integer, but is {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, but is {value}.")
    return operator.index(value)


def validate_range(
    value: ArrayLike, name: str, low: float, high: float = np.inf, *, ndim: int = 0
) -> Array:
    """A finite scalar, or array of `ndim` axes, with entries in [low, high]."""
    array = as_real_array(value, name)
    if array.ndim != ndim or array.size == 0:
        kind = f"a non-empty {ndim}-D array" if ndim else "a scalar"
        raise ValueError(f"{name} must be {kind}, but has shape {array.shape}.")
    if not is_traced(array):
        for extreme in compute_extremes(array):
            if not (low <= extreme <= high and np.isfinite(extreme)):
                bounds = f"at least {low}" if high == np.inf else f"between {low} and {high}"
                raise ValueError(f"{name} must be finite and {bounds}, but found {extreme:g}.")
    return array


def check_class_count(count: int) -> None:
    """Refuses a number of classes that the estimator cannot fit."""
    if not 2 <= count <= MAX_FITTED_CLASSES:
        raise ValueError(
            f"The number of classes must be between 2 and the limit of {MAX_FITTED_CLASSES:,}, but "
            f"is {count:,}. Class indices must have shape [n], not [n, 1]."
        )


def check_candidates(labels: Array) -> None:
    """Refuses a concrete label matrix that holds anything but 0 and 1."""
    if labels.dtype != bool and ((labels != 0) & (labels != 1)).any():
        raise ValueError("A label matrix must hold only 0 and 1, with 1 for each candidate.")


def check_column_lengths(row_count: int, columns: dict[str, Any]) -> None:
    """Raises unless each of these columns is None or has an entry for every row."""
    for name, column in columns.items():
        if column is not None and len(column) != row_count:
            raise ValueError(f"{name} has {len(column)} rows, not {row_count}.")


def check_width(width: int) -> None:
    """Refuses features too wide for a [d, d] matrix."""
    if width > MAX_FEATURES:
        raise ValueError(
            f"features has {width:,} columns, above the limit of {MAX_FEATURES:,}. "
            "If it is [d, n], transpose it; otherwise pool or project it first."
        )
