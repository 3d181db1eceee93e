"""What it takes to accept arrays on any mesh, of either axis type, in one process or several.

Concrete sharded rows are viewed, without moving them, on an automatic mesh with one axis. XLA then
turns every sum over rows into local work and an all-reduce.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from svdjax.arrays import checks, lazy
from svdjax.arrays.lazy import jax


def get_row_sharding(x: object) -> jax.NamedSharding | None:
    """Rows split over the devices of a concrete array, or None if it is not split."""
    if not lazy.is_array(x) or checks.is_traced(x) or x.sharding.is_fully_replicated:
        return None
    sharding: Any = x.sharding
    devices = sharding.mesh.devices.ravel()
    if len(x) % len(devices):
        raise ValueError(f"features has {len(x)} rows, which {len(devices)} devices cannot share.")
    return build_row_sharding(devices)


def build_row_sharding(devices: Any) -> jax.NamedSharding:
    """Rows split over these devices, on an automatic mesh."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("rows",)), jax.P("rows"))


def shard_array(array: Any, sharding: jax.NamedSharding | None) -> Any:
    """A sharded array, or a NumPy one that every process holds whole, split by rows."""
    if sharding is None:
        return array
    if lazy.is_array(array):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def to_host(array: Any) -> np.ndarray:
    """The whole of a small array, on the host of every process."""
    if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
        return np.asarray(array)
    return _from_all_processes(array, tiled=True)


def _from_all_processes(array: Any, *, tiled: bool) -> np.ndarray:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=tiled)


def gather_rows(array: Any, rows: np.ndarray) -> np.ndarray:
    """Some rows of an array, on the host of every process. The rest stay with their own."""
    if get_row_sharding(array) is None:
        return np.asarray(array)[rows]
    result = np.zeros((len(rows), *array.shape[1:]), array.dtype)
    for shard in array.addressable_shards:
        start, stop, _ = shard.index[0].indices(len(array))
        is_local = (rows >= start) & (rows < stop)
        result[is_local] = np.asarray(shard.data)[rows[is_local] - start]
    if array.is_fully_addressable or not len(rows):
        return result
    return _from_all_processes(result, tiled=False).sum(axis=0)


@contextlib.contextmanager
def disable_mesh() -> Generator[None]:
    """Suspends the caller's `jax.set_mesh`, which would clash with the automatic mesh."""
    has_no_mesh = lazy.is_default_cpu_backend() or jax.sharding.get_abstract_mesh().empty
    with (
        contextlib.nullcontext()
        if has_no_mesh
        else jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))
    ):
        yield


def call_in_any_mesh(step: Callable[..., Any], state: Any, block: Any, *others: Any) -> Any:
    """Calls a step that sums over a block's rows, which if traced may be on an explicit mesh."""
    mesh = jax.typeof(block.features).sharding.mesh if checks.is_traced(block.features) else None
    if mesh is None or not mesh.explicit_axes:
        return step(state, block, *others)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(step, out_sharding=jax.P())(state, block, *others)
