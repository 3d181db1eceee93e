"""A model's labelled inputs, from arrays or from a loader, in batches of a bounded size."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from svdjax.adapters import capture
from svdjax.arrays.batches import Batches, PassValidator
from svdjax.arrays.types import PyTree

LABELS = ("labels", "label")


class InputBatches:
    """Rows that can be read many times. Iterating gives the inputs, at most `size` at a time.

    Args:
        rows: One batch, or anything that gives batches. A batch is `(inputs, labels)`, or a
            dictionary that has "labels" or "label" among the inputs. The inputs are an array, or
            a tuple or dictionary of arrays.
        size: The most rows in a batch. Batches are cut and never joined, so their shapes may vary.

    Attributes:
        first: The first inputs, and their labels.
        labels: [n] or [n, c], after a whole pass.
    """

    def __init__(self, rows: Any, size: int) -> None:
        pair = (
            isinstance(rows, tuple) and len(rows) == 2 and not isinstance(rows[1], tuple | Mapping)
        )
        if hasattr(rows, "shape") or rows is None:
            raise ValueError("Pass rows as one tuple (inputs, labels), or as batches of those.")
        if not isinstance(rows, Batches):
            rows = Batches([rows] if pair or isinstance(rows, Mapping) else rows)
        self._batches, self.size, self._passes = rows, size, PassValidator()
        self.first = next(self._passes.check_pass(self._iterate_pieces()))
        self.labels = self.first[1]

    def __iter__(self) -> Iterator[PyTree]:
        labels = []
        for batch in self._passes.check_pass(self._iterate_pieces()):
            labels.append(batch[1])
            yield batch[0]
        self.labels = np.concatenate(labels)

    def gather_rows(self, positions: np.ndarray) -> Iterator[Any]:
        """The inputs of the rows at these positions, in full batches where their shapes allow."""
        is_requested, start = np.bincount(positions, minlength=len(self.labels)) > 0, 0
        pending: list[Any] = []
        for inputs in self:
            rows = np.flatnonzero(
                is_requested[start : (start := start + capture.count_rows(inputs))]
            )
            for row in (jax.tree.map(_to_numpy, capture.take_rows(inputs, int(r))) for r in rows):
                shapes = [jax.tree.map(np.shape, item) for item in (row, *pending[:1])]
                if len(pending) == self.size or shapes[0] != shapes[-1]:
                    yield jax.tree.map(lambda *parts: np.stack(parts), *pending)
                    pending = []
                pending.append(row)
        if pending:
            yield jax.tree.map(lambda *parts: np.stack(parts), *pending)

    def _iterate_pieces(self) -> Iterator[tuple[int, tuple[PyTree, np.ndarray]]]:
        for number, batch in enumerate(self._batches):
            inputs, labels = _split_batch(batch, number)
            for start in range(0, len(labels), self.size):
                rows = slice(start, start + self.size)
                yield number, (capture.take_rows(inputs, rows), labels[rows])


def _to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # A PyTorch tensor, on any device and of any type.
        array = array.detach().cpu()
        array = array.double() if array.element_size() < 4 and array.is_floating_point() else array
    return np.asarray(array).copy()


def _to_arrays(inputs: PyTree) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _to_arrays(value) for key, value in inputs.items()}
    is_multiple = isinstance(inputs, tuple | list) and all(
        hasattr(item, "shape") for item in inputs
    )
    if is_multiple:
        return tuple(map(_to_arrays, inputs))
    return inputs if hasattr(inputs, "detach") else np.asarray(inputs)


def _split_batch(batch: Any, number: int) -> tuple[Any, np.ndarray]:
    if isinstance(batch, Mapping) and (key := next((k for k in LABELS if k in batch), None)):
        remainder = {name: value for name, value in batch.items() if name != key}
        batch = next(iter(remainder.values())) if len(remainder) == 1 else remainder, batch[key]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(
            f'Batch {number} must be (inputs, labels), or a dictionary that has "labels". Pass '
            "all rows at once as a tuple (inputs, labels)."
        )
    inputs, labels = _to_arrays(batch[0]), _to_numpy(batch[1])
    shapes = [tuple(array.shape) for array in jax.tree.leaves(inputs)]
    if not (labels.ndim and shapes) or any(shape[:1] != labels.shape[:1] for shape in shapes):
        raise ValueError(
            f"Batch {number} must have inputs and labels with as many rows, but has the shapes "
            f"{shapes} and {labels.shape}."
        )
    return inputs, labels
