"""How n rows are cut into the batches that `scan_batches` reads, wherever the rows are."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from svdjax.arrays import backend, lazy, shards
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.rows import Rows
from svdjax.arrays.sums import sum_cross_products
from svdjax.arrays.types import Array
from svdjax.estimator.data import is_parallel, scan_batches

MAX_CACHE_BYTES = 2**30
"""Host features up to this size are transformed once, and others again on every pass."""
MAX_DEVICE_ELEMENTS = 2**27
"""The most entries of one array [c, m] or [m, d] in a batch on a device."""


@dataclasses.dataclass(frozen=True)
class Stream:
    """Batches that `read` makes anew on every pass. With `on_device`, JAX computes on them."""

    read: Callable[[], Iterable[Any]]
    count: int
    on_device: bool = False

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __len__(self) -> int:
        return self.count


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Features [n, d] in blocks of `size` rows.

    Attributes:
        features: A list of host arrays; a `Stream`; or one JAX array [blocks, size, d], padded.
        row_count: n.
        size: The rows of each block but the last.
        sharding: That of a vector [n], if the rows are split over devices.
    """

    features: Any
    row_count: int
    size: int
    sharding: Any = None

    @classmethod
    def from_rows(cls, rows: Rows, row_count: int, *, on_device: bool, max_whole: int) -> Self:
        """The features less `rows.origin`. Up to `max_whole` rows are one block."""
        if on_device and not rows.streamed and not (rows.on_host and _is_large(rows, row_count)):
            x = rows.as_single_block().features
            sharding = shards.get_row_sharding(x)
            elements = row_count * max(rows.width, rows.num_classes)
            count = 1 if sharding else -(-elements // MAX_DEVICE_ELEMENTS)
            stacked = _stack_blocks(x if sharding else jnp.asarray(x), count=count)
            return cls(stacked, row_count, stacked.shape[1], sharding)

        def read() -> Iterator[Array]:
            for block in rows.to_host():
                x = block.features[: np.count_nonzero(block.index >= 0)]
                # A source may refill its buffer while a block is in use.
                x = x.copy() if rows.arrays is None else x
                yield jax.device_put(x) if on_device else x

        if row_count <= max_whole and not on_device:
            return cls([np.concatenate(list(read()))], row_count, row_count)
        size = min(rows.block_size, row_count)
        stream = Stream(read, -(-row_count // size), on_device)
        is_cached = not (rows.streamed or on_device or _is_large(rows, row_count))
        return cls(list(stream) if is_cached else stream, row_count, size)

    @property
    def is_stacked(self) -> bool:
        """Whether the features are one JAX array."""
        return lazy.is_array(self.features)

    @property
    def is_parallel(self) -> bool:
        """Whether NumPy works on several blocks at once."""
        return not self.is_stacked and is_parallel(self.features)

    def scan(self, function: Callable[..., tuple], *parameters: Any, per_row: tuple = ()) -> tuple:
        """`scan_batches` of `function(features, *per_row, *parameters)`, as one compiled step.

        Each item of `per_row` has an entry for each block, as `split` and this method give them.
        """
        if self.is_stacked:
            return _scan(self.features, per_row, parameters, function=function)
        step = _compile(function)
        return scan_batches(lambda *item: step(*item, *parameters), self.features, *per_row)

    def map(self, function: Callable[..., Array], *parameters: Any) -> Self:
        """With `function(features, *parameters)` as the features; lazily for a `Stream`."""
        if not isinstance(source := self.features, Stream):
            return dataclasses.replace(
                self, features=self.scan(_drop_sums(function), *parameters)[0]
            )

        def read() -> Iterator[Array]:
            return (_compile(function)(x, *parameters) for x in source)

        return dataclasses.replace(self, features=dataclasses.replace(source, read=read))

    def split(self, values: np.ndarray) -> Any:
        """Host values [..., n] as [..., m] for each block."""
        if not self.is_stacked:
            starts = range(0, self.row_count, self.size)
            return [values[..., start : start + self.size] for start in starts]
        if padding := -self.row_count % self.size:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])
        stacked = np.moveaxis(values.reshape(*values.shape[:-1], -1, self.size), -2, 0)
        if self.sharding is None:
            return jax.device_put(stacked)
        spec = jax.P(*[None] * values.ndim, *self.sharding.spec)
        return shards.shard_array(stacked, jax.NamedSharding(self.sharding.mesh, spec))

    def join(self, pieces: Any) -> Any:
        """The inverse of `split`, on the host. Each block's piece may be a tuple of arrays."""
        if not self.is_stacked:
            return backend.map_tree(lambda *arrays: np.concatenate(arrays, axis=-1), *pieces)

        def join_array(stacked: Array) -> np.ndarray:
            values = np.moveaxis(shards.to_host(stacked), 0, -2)
            return values.reshape(*values.shape[:-2], -1)[..., : self.row_count]

        return backend.map_tree(join_array, pieces)

    def sum_products(self, values: np.ndarray) -> np.ndarray:
        """Returns host values [c, n] @ [features, 1], shape [c, d + 1], on the host."""
        return shards.to_host(self.scan(_sum_products, per_row=(self.split(values),))[1])

    def take(self, indices: np.ndarray) -> Array:
        """The features [k, d] of some rows. They stay on a single device, and are else fetched."""
        if self.sharding:
            return shards.gather_rows(_unstack_block(self.features), indices)
        if self.is_stacked:
            return _take_rows(self.features, indices)
        block, offset, taken = *np.divmod(indices, self.size), None
        for number, x in enumerate(map(np.asarray, self.features)):
            taken = np.empty((len(indices), x.shape[1]), x.dtype) if taken is None else taken
            taken[block == number] = x[offset[block == number]]
        return np.asarray(taken)


def _sum_products(x: Array, values: Array) -> tuple[None, Array]:
    return None, sum_cross_products(x, values)


def _is_large(rows: Rows, row_count: int) -> bool:
    return row_count * rows.width * rows.dtype.itemsize > MAX_CACHE_BYTES


_compile = functools.cache(backend.jit_if_jax)


@functools.cache
def _drop_sums(function: Callable[..., Array]) -> Callable[..., tuple]:
    return lambda *arguments: (function(*arguments), None)


@backend.jit_if_jax
def _scan(features: Array, per_row: tuple, parameters: tuple, function: Callable) -> tuple:
    return scan_batches(lambda *item: function(*item, *parameters), features, *per_row)


@backend.jit_if_jax
def _stack_blocks(x: Array, count: int) -> Array:
    padded = jnp.pad(x, [(0, -len(x) % count), (0, 0)], mode="edge") if len(x) % count else x
    return padded.reshape(count, -1, x.shape[1])


@backend.jit_if_jax
def _unstack_block(stacked: Array) -> Array:
    return stacked[0]


@backend.jit_if_jax
def _take_rows(stacked: Array, indices: Array) -> Array:
    return stacked.reshape(-1, stacked.shape[2])[indices]
