"""JAX, imported on first use. A fit to NumPy arrays on a CPU is over before JAX would have loaded.

Until something has imported JAX no value can be a JAX array, so most questions need not ask it.
"""

import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import wrapt

if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
else:
    jax, jnp = wrapt.lazy_import("jax"), wrapt.lazy_import("jax.numpy")

__all__ = [
    "call_on_import",
    "has_jax_leaf",
    "is_array",
    "is_cpu_backend",
    "is_default_cpu_backend",
    "jax",
    "jnp",
    "register_pytree",
]


PLUGINS = ("jax_plugins", "libtpu")
"""The packages through which JAX reaches an accelerator."""


def is_array(value: Any) -> TypeGuard["jax.Array"]:
    """Whether this is a JAX array, traced or not."""
    return "jax" in sys.modules and type(value) is not np.ndarray and isinstance(value, jax.Array)


def has_jax_leaf(trees: Any, test: Callable[[Any], bool] = is_array) -> bool:
    """Whether any leaf passes a test that only JAX's arrays can pass."""
    return "jax" in sys.modules and any(map(test, jax.tree.leaves(trees)))


def is_default_cpu_backend() -> bool:
    """Whether JAX is not loaded, and would come up on a CPU with its default settings."""
    return "jax" not in sys.modules and not _is_configured()


@functools.cache
def _is_configured() -> bool:
    if any(name.startswith(("JAX_", "PJRT_")) for name in os.environ):
        return True
    has_package = any(map(importlib.util.find_spec, PLUGINS))
    return has_package or bool(importlib.metadata.entry_points(group="jax_plugins"))


def is_cpu_backend() -> bool:
    """Whether JAX computes on the CPU."""
    return is_default_cpu_backend() or jax.default_backend() == "cpu"


def call_on_import(call: Callable[[], Any]) -> None:
    """Calls now if JAX is loaded, and otherwise as soon as anything imports it."""
    wrapt.register_post_import_hook(lambda _: call(), "jax")


def register_pytree[Class: type](dataclass: Class) -> Class:
    """`jax.tree_util.register_dataclass`, for when JAX is there."""
    call_on_import(lambda: jax.tree_util.register_dataclass(dataclass))
    return dataclass
