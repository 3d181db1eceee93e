"""A pass of a network over rows, which gathers an array for each hook in memory or on disk."""

import collections
import io
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import jax
import numpy as np

from svdjax.adapters.base import HookSpec, ModelAdapter
from svdjax.arrays import threads
from svdjax.arrays.types import PyTree

MAX_MEMORY_BYTES = 2**30
"""Past this many bytes in all, activations go to temporary files."""


def count_rows(inputs: PyTree) -> int:
    """The number of rows in an array, or in a tuple or dictionary of arrays."""
    return len(jax.tree.leaves(inputs)[0])


def take_rows(inputs: PyTree, rows: Any) -> Any:
    """Those rows of each array."""
    return jax.tree.map(lambda array: array[rows], inputs)


def run(
    network: ModelAdapter, params: PyTree, batches: Iterable[Any], hooks: Sequence[HookSpec]
) -> Iterator[list[np.ndarray]]:
    """Each batch's arrays in turn. Only a few batches are read ahead."""
    build_step, remainder = network.build_step(params, hooks), iter(batches)
    yield from map(build_step, itertools.islice(remainder, 1))  # The first one compiles.
    if network.threads > 1:  # A source may refill its buffers while a batch waits.
        remainder = (jax.tree.map(np.array, inputs) for inputs in remainder)
    yield from threads.map_with_prefetch(build_step, remainder, network.threads)


def collect(
    network: ModelAdapter,
    params: PyTree,
    batches: Iterable[Any],
    hooks: Sequence[HookSpec],
    advance: Callable[[int], object],
    memory: float = MAX_MEMORY_BYTES,
) -> list[np.ndarray]:
    """An array [n, ...] for each hook, memory-mapped if all together are larger than `memory`."""
    counts = collections.deque[int]()

    def iterate_padded() -> Iterator[Any]:
        size = 0
        for inputs in batches:
            counts.append(count := count_rows(inputs))
            size = max(size, count) if network.compiles else count
            yield (
                inputs if count == size else take_rows(inputs, np.arange(size).clip(max=count - 1))
            )

    columns, byte_count = [_ActivationBuffer(hook_spec.path) for hook_spec in hooks], 0
    for arrays in run(network, params, iterate_padded(), hooks):
        count = counts.popleft()
        byte_count += sum(array[:count].nbytes for array in arrays)
        for column, array in zip(columns, arrays, strict=True):
            column.append(array[:count], spill=byte_count > memory)
        advance(count)
    return [column.to_array() for column in columns]


class _ActivationBuffer:
    """Rows as they arrive. A temporary file has no name, so it cannot outlive its array."""

    def __init__(self, path: str) -> None:
        self._path, self._row_count, self._last_batch = path, 0, np.zeros(0)
        self._file: IO[bytes] = io.BytesIO()

    def append(self, rows: np.ndarray, spill: bool) -> None:
        if self._row_count and rows.shape[1:] != self._last_batch.shape[1:]:
            raise ValueError(
                f"At {self._path!r}, row {self._row_count} has the shape {rows.shape[1:]}, but "
                f"earlier ones {self._last_batch.shape[1:]}. Give inputs of one size, or choose "
                "other layers."
            )
        try:
            if spill and isinstance(byte_count := self._file, io.BytesIO):
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  `to_array` closes it.
                self._file.write(byte_count.getbuffer())
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"The activations cannot be kept in {tempfile.gettempdir()} ({error}). Set TMPDIR "
                "to a directory with room."
            ) from error
        self._row_count, self._last_batch = self._row_count + len(rows), rows

    def to_array(self) -> np.ndarray:
        shape, dtype = (self._row_count, *self._last_batch.shape[1:]), self._last_batch.dtype
        if isinstance(self._file, io.BytesIO):
            return np.frombuffer(self._file.getbuffer(), dtype).reshape(shape)
        with self._file:
            return np.memmap(self._file, dtype, "r", shape=shape)
