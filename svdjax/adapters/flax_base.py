"""What Linen and NNX share: a compiled pass, with each batch split among the devices."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import tracers
from jax.sharding import NamedSharding, PartitionSpec

from svdjax.adapters.base import HookSpec, ModelAdapter, ModelTrace, Step
from svdjax.adapters.pooling import LayerCall
from svdjax.arrays import shards
from svdjax.arrays.types import PyTree

CPU_CONVOLUTION_ROWS = 8
"""On a CPU, convolutions are fastest on so few rows that their activations stay in the cache."""


class FlaxAdapter(ModelAdapter):
    """A network in JAX."""

    xp, compiles = jnp, True

    def __init__(self) -> None:
        self._read = jax.jit(self.read, static_argnums=2)
        # XLA spreads a small batch poorly over a CPU's cores, so each gets its own. On an
        # accelerator a second thread hides the copies. Programs on several devices must not race.
        thread_count = (os.cpu_count() or 1) if jax.default_backend() == "cpu" else 2
        self.threads = 1 if jax.local_device_count() > 1 else thread_count

    def choose_batch_size(self, params: PyTree, most: int) -> int:
        is_convolution = any(np.ndim(leaf) == 4 for leaf in jax.tree.leaves(params))
        is_cache_bound = is_convolution and jax.default_backend() == "cpu"
        return (CPU_CONVOLUTION_ROWS if is_cache_bound else most) * jax.local_device_count()

    def build_step(self, params: PyTree, hooks: Sequence[HookSpec]) -> Step:
        mesh = (row_sharding := shards.build_row_sharding(jax.local_devices())).mesh
        leaves = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
        is_replicated = all(
            leaf.is_fully_replicated for leaf in leaves
        )  # Else their sharding is kept.
        replicated = NamedSharding(mesh, PartitionSpec())
        params = jax.device_put(params, replicated if is_replicated else None)

        def place_array(x: Any) -> Any:
            return (
                jax.device_put(x, replicated if len(x) % mesh.size else row_sharding)
                if is_replicated
                else x
            )

        def run(inputs: PyTree) -> list[np.ndarray]:
            result = self._read(params, jax.tree.map(place_array, inputs), tuple(hooks))
            return list(map(np.asarray, result))

        return run

    def trace_layers(self, params: PyTree, inputs: PyTree) -> ModelTrace:
        result, trace = [], super().trace_layers
        jax.eval_shape(lambda *arguments: result.append(trace(*arguments)), params, inputs)
        return result[0]


def limit_to_current_trace(visit: Callable[[LayerCall], None]) -> Callable[[LayerCall], None]:
    """`visit`, but blind to layers inside `scan`, `remat` or `jit`, whose values cannot get out."""
    trace = tracers.current_trace()
    return lambda call: visit(call) if tracers.current_trace() == trace else None


def build_identity_kernel(window: int | Sequence[int], channels: int) -> jax.Array:
    """The kernel with which a convolution returns its own patches, whatever its padding."""
    window = (window,) if isinstance(window, int) else window
    size = math.prod(window) * channels
    return jnp.eye(size, dtype=jnp.float32).reshape(*window, channels, size)
