"""Type aliases. They are evaluated lazily, so importing them does not import JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing

from svdjax.arrays.lazy import jax

type Array = jax.Array | np.ndarray
"""A NumPy array, or a JAX array that may be traced."""
type ArrayLike = jax.typing.ArrayLike | numpy.typing.ArrayLike
type PyTree = Any
"""Nested containers of arrays, such as Flax parameters. Python has no type for their structure."""
type Progress = Callable[[], object]
