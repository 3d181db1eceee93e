"""Labelled rows from any source, cut into blocks of one shape so that each step compiles once.

Everything that sums over rows is a jitted step folded over these blocks. That is all that
streaming and sharding need: a block from a file is read when it is needed, and a block of a
row-sharded array takes its rows from every device's own shard.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import checks, lazy, shards
from svdjax.arrays.batches import Batches, ValidatedBatches, validate_weights
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array, ArrayLike


class Block(NamedTuple):
    """m rows. Padding repeats a real row, with weight 0 and index -1."""

    features: Any  # [m, d], less `Rows.origin`.
    labels: Any  # [m] or [m, c].
    weights: Any  # [m].
    index: Any  # [m], each row's position in the source.


def choose_block_size(width: int) -> int:
    """Rows per block: enough for the matmul's full rate, few enough to stay in a CPU's cache."""
    elements = 2**20 if lazy.is_cpu_backend() else 2**25
    return int(np.clip(2 ** int(np.log2(max(elements // width, 1))), 2048, 16_384))


class Rows:
    """Checked rows that can be iterated as `Block`s.

    Attributes:
        width: d.
        num_classes: c.
        matrix: Whether the labels are a matrix, and not indices.
        dtype: What the rows are computed in.
        origin: [d] in float64, subtracted from every row on the host if the features have more
            digits than `dtype`, so that a large offset costs none of them. Otherwise zeros.
        arrays: The features and labels, unless they come as batches.
        block_size: The rows of each block.
        is_weighted: Whether `sample_weights` were given with arrays.
        on_host: Whether the blocks are NumPy arrays.
        streamed: Whether the rows come from batches or a file, and so may not fit in memory.
    """

    def __init__(
        self,
        features: ArrayLike | Batches,
        labels: ArrayLike | None = None,
        *,
        num_classes: int | None = None,
        sample_weights: ArrayLike | None = None,
    ) -> None:
        self.arrays: tuple[Any, Any] | None = None
        self.is_weighted = sample_weights is not None
        self._source: Iterable[Any]
        if isinstance(features, Batches):
            if labels is not None or sample_weights is not None:
                raise ValueError("Batches carry their own labels and weights; leave those out.")
            self._source = source = ValidatedBatches(features, num_classes)
            x: Any = source.first[0]
            y: Any = source.first[1]
            self.num_classes = source.num_classes
        else:
            if labels is None:
                raise ValueError(
                    "labels is missing. If features is a source of (features, labels) batches, "
                    "wrap it in svdjax.Batches."
                )
            x = checks.validate_matrix_shape(features, "features", "[n, d]")
            y, self.num_classes = validate_labels(labels, num_classes=num_classes, rows=len(x))
            self.arrays = x, y
            self._source = [(x, y, validate_weights(sample_weights, len(x)))]
        self.width, self.matrix = x.shape[1], y.ndim == 2
        self.dtype = checks.get_working_dtype(x.dtype)
        self.origin = np.zeros(self.width)
        self.on_host = not (lazy.is_array(x) or checks.is_traced(y, sample_weights))
        self._single_block: Block | None = None
        self.streamed = self.arrays is None or isinstance(x, np.memmap)
        self.block_size = self._choose_block_size(self.width)
        if isinstance(x, np.ndarray) and not np.can_cast(x.dtype, self.dtype):
            with np.errstate(invalid="ignore", over="ignore"):
                median = np.median(x[:63].astype(np.float64), axis=0)  # No one cell can move it.
                self.origin = np.where(np.isfinite(median.astype(self.dtype)), median, 0)

    @property
    def sharded(self) -> bool:
        """Whether the rows are an array that is split over several devices."""
        return shards.get_row_sharding(self.arrays and self.arrays[0]) is not None

    @property
    def in_memory(self) -> bool:
        """Whether the rows are arrays held in this process's memory or on its one device."""
        return not (self.streamed or self.sharded)

    def as_single_block(self) -> Block:
        """All rows of an array as one block, on the devices that hold the features."""
        if self._single_block is None:
            ((x, y, weights),) = self._source
            x = self._cast_block(x) if isinstance(x, np.ndarray) else x
            parts: Any = x, y, weights, np.arange(len(x), dtype=np.int32)
            sharding = shards.get_row_sharding(x)
            parts = tuple(shards.shard_array(part, sharding) for part in parts)
            if sharding is None and lazy.is_array(x) and not checks.is_traced(parts):
                # Host arrays would be sent again, whole, for every block.
                parts = jax.device_put(parts, x.sharding if x.committed else None)
            self._single_block = Block(*parts)
        return self._single_block

    def __iter__(self) -> Iterator[Block]:
        if self.on_host:
            yield from self._iterate_host_blocks()
            return
        block = self.as_single_block()
        if checks.is_traced(block):
            yield block
            return
        sharding = shards.get_row_sharding(block.features)
        local = len(block.index) // (sharding.mesh.size if sharding else 1)
        size = min(self.block_size, local)
        for start in range(0, local, size):
            yield (_slice_block(block, start, size, sharding) if size < local else block)

    def reduce_blocks[State](
        self, step: Callable[..., State], start: Any, *others: Any, split_blocks: bool = True
    ) -> State:
        """Folds `step(state, block, *others)` over these rows. The result is tied to no mesh.

        Without `split_blocks`, for a step that needs little scratch memory, device arrays stay
        whole.
        """

        def fold_blocks(others: Any) -> State:
            blocks = self if self.on_host or split_blocks else [self.as_single_block()]
            return fold(
                lambda s, block: shards.call_in_any_mesh(step, s, block, *others), start, blocks
            )

        if not self.sharded or checks.is_traced(others):
            return fold_blocks(others)
        with shards.disable_mesh():
            result = jax.tree.map(shards.to_host, fold_blocks(jax.device_get(others)))
        return jax.tree.map(jnp.asarray, result)

    def read_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """All labels and sample weights on the host. For batches that takes a pass."""
        parts = [[np.array(shards.to_host(part)) for part in batch[1:]] for batch in self._source]
        labels, weights = map(np.concatenate, zip(*parts, strict=True))
        return labels, weights.astype(np.float64)

    def to_host(self) -> Rows:
        """The same rows with NumPy's blocks, for arrays that a CPU holds."""
        rows = copy.copy(self)
        rows.on_host = True
        return rows

    def project_rows(self, matrix: np.ndarray) -> Rows:
        """Rows in host memory, less the origin, times `matrix` [d, k]. They can be read once."""

        def iterate_products() -> Iterator[tuple[np.ndarray, ...]]:
            size = max(2**25 // self.width, 1)
            for batch in self._source:
                for start in range(0, len(batch[0]), size):
                    x, *remainder = (np.asarray(part)[start : start + size] for part in batch)
                    with np.errstate(invalid="ignore", over="ignore"):
                        product = self._cast_block(x) @ matrix
                    yield product, *remainder

        rows = self.to_host()
        rows.width, rows.dtype, rows.origin = matrix.shape[1], matrix.dtype, np.zeros(1)
        rows._source, rows.block_size = iterate_products(), self._choose_block_size(rows.width)
        return rows

    def check_result(self, result: Array, name: str = "features") -> None:
        """Looks for the cause if `result`, which NaN or inf in any row would reach, is not finite.

        Valid features then need no separate pass.
        """
        if checks.is_traced(result) or np.isfinite(np.asarray(result)).all():
            return
        if self.arrays:
            checks.check_finite(self.arrays[0], name)
        raise ValueError(f"The result overflows {self.dtype}. Rescale the features.")

    def _choose_block_size(self, width: int) -> int:
        """Fixed for a stream; for a short array, its length rounded up to a power of two."""
        max_size = choose_block_size(max(width, self.num_classes))
        if self.streamed or self.arrays is None:
            return max_size
        return min(max_size, max(64, 1 << (len(self.arrays[0]) - 1).bit_length()))

    def _cast_block(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            if self.origin.any():
                return np.subtract(x, self.origin, out=np.empty(x.shape, self.dtype))
            return np.asarray(x, self.dtype)

    def _iterate_host_blocks(self) -> Iterator[Block]:
        start = 0
        for x, y, weights in split_into_blocks(self._source, self.block_size):
            y = y if y.ndim == 1 or y.dtype == bool else y.astype(self.dtype)
            index = np.arange(start, start + len(x), dtype=np.int32)
            block = Block(self._cast_block(x), y, np.asarray(weights, self.dtype), index)
            start += len(x)
            if len(x) < self.block_size:
                is_real = np.arange(self.block_size) < len(x)
                x, y, weights, index = (
                    a.take(np.arange(self.block_size), 0, mode="clip") for a in block
                )
                block = Block(x, y, weights * is_real, np.where(is_real, index, -1))
            yield block


def split_into_blocks(
    batches: Iterable[Iterable[Any]], size: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """The same rows in groups of `size`; only the last may be shorter."""
    pieces: list[list[np.ndarray]] = []
    pending_count = 0
    for batch in batches:
        arrays, start = [np.asarray(part) for part in batch], 0
        while start < len(arrays[0]):
            piece = [array[start : start + size - pending_count] for array in arrays]
            start += len(piece[0])
            pending_count += len(piece[0])
            # A source may refill its buffers, so rows that wait for the next batch are copied.
            pieces.append(piece if pending_count == size else [part.copy() for part in piece])
            if pending_count == size:
                yield _concatenate_pieces(pieces)
                pieces, pending_count = [], 0
    if pieces:
        yield _concatenate_pieces(pieces)


def _concatenate_pieces(pieces: list[list[np.ndarray]]) -> tuple[np.ndarray, ...]:
    return tuple(pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True)))


def _slice_block(block: Block, start: int, size: int, sharding: jax.NamedSharding | None) -> Block:
    return jax.jit(_slice_shards, static_argnums=(2, 3))(block, start, size, sharding)


def _slice_shards(block: Block, start: int, size: int, sharding: jax.NamedSharding | None) -> Block:
    def slice_shard(shard: Block, start: Any) -> Block:
        first = jnp.minimum(start, len(shard.index) - size)
        x, y, weights, index = (jax.lax.dynamic_slice_in_dim(a, first, size) for a in shard)
        is_new = first + jnp.arange(size) >= start
        return Block(x, y, weights * is_new, jnp.where(is_new, index, -1))

    if sharding is None:
        return slice_shard(block, jnp.asarray(start))
    specs = (sharding.spec, jax.P())
    return jax.shard_map(slice_shard, mesh=sharding.mesh, in_specs=specs, out_specs=specs[0])(
        block, start
    )


def fold[State](step: Callable[[State, Any], State], state: State, blocks: Iterable[Any]) -> State:
    """Applies `step` to each block in turn. An accelerator gets one while it works on the last."""
    is_overlapped = not lazy.is_cpu_backend()
    for block in blocks:
        if is_overlapped:  # Once it has arrived, the source may refill its buffers.
            block = jax.block_until_ready(jax.device_put(block))
        state = step(jax.block_until_ready(state), block)
        if not is_overlapped:  # A CPU reads those buffers in place.
            jax.block_until_ready(state)
    return state
