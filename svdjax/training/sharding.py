"""Lays the rows of a data set out over all devices, each process supplying its own."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from svdjax.arrays import shards
from svdjax.arrays.types import ArrayLike, PyTree


def gather_from_processes(values: ArrayLike) -> np.ndarray:
    """Stacks a small array from every process, in the order of the processes."""
    local = np.asarray(values)
    return np.asarray(multihost_utils.process_allgather(local)).reshape(-1, *local.shape)


@dataclasses.dataclass(frozen=True)
class DataSharding:
    """Each process's rows, padded to a common length and split evenly among its devices.

    Attributes:
        row_sharding: Over all devices, grouped by process.
        counts: The number of rows of each process.
    """

    row_sharding: NamedSharding
    counts: tuple[int, ...]

    @classmethod
    def create(cls, local_rows: int) -> "DataSharding":
        """Agrees on a layout with the other processes, all of which must call this."""
        devices = sorted(jax.devices(), key=lambda device: device.process_index)
        return cls(
            shards.build_row_sharding(devices), tuple(gather_from_processes(local_rows).tolist())
        )

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.row_sharding.mesh, PartitionSpec())

    @property
    def _padded(self) -> int:
        return -(-max(self.counts) // jax.local_device_count()) * jax.local_device_count()

    def get_row_indices(self) -> np.ndarray:
        """Where the real rows of all processes lie in an array made by `scatter`."""
        parts = [p * self._padded + np.arange(count) for p, count in enumerate(self.counts)]
        return np.concatenate(parts).astype(np.int32)

    def scatter(self, local: np.ndarray) -> jax.Array:
        """Makes this process's rows part of one array that is sharded by rows."""
        if len(local) < self._padded:
            local = np.pad(local, [(0, self._padded - len(local))] + [(0, 0)] * (local.ndim - 1))
        return jax.make_array_from_process_local_data(self.row_sharding, local)

    def gather_local_rows(self, array: jax.Array) -> np.ndarray:
        """The inverse of `scatter`."""
        parts = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([shard.data for shard in parts])[: self.counts[jax.process_index()]]

    def replicate(self, tree: PyTree) -> Any:
        """Puts a fresh copy of a tree, the same in every process, on every device."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(self.replicated, np.array(leaf)),
            tree,
        )
