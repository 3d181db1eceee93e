"""`Batches`, the type for data that arrives in pieces, and the checks made on each piece."""

import contextlib
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.types import Array, ArrayLike

HostBatch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Batches:
    """A source of `(features, labels)` or `(features, labels, sample_weights)` batches.

    Pass it in place of `features`, and leave `labels` out. Batches may differ in length. `lip`
    reads the source once, and so does `ridge` if it knows the number of classes. `fit_head` and
    `repair` read it many times and need the same rows in the same order each time.

    Args:
        source: Something that can be iterated again, such as a list or an unshuffled data loader,
            or a function that returns a fresh iterator.
        num_classes: The number of classes. Without it, class indices cost one more pass.

    Examples:
        >>> import svdjax
        >>> x, y = np.eye(4), np.array([0, 1, 1, 0])
        >>> source = Batches(lambda: ((x[i : i + 3], y[i : i + 3]) for i in (0, 3)))
        >>> svdjax.ridge(source, penalty=1.0).shape
        (4, 2)
    """

    def __init__(
        self, source: Iterable[Any] | Callable[[], Iterable[Any]], *, num_classes: int | None = None
    ) -> None:
        if not (isinstance(source, Iterable) or callable(source) or hasattr(source, "__getitem__")):
            raise ValueError(f"Batches needs an iterable or a function, not {type(source)}.")
        self.source = source
        self.num_classes = num_classes
        self._last_iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        source = self.source
        batches = iter(source() if callable(source) else source)
        if batches is self._last_iterator:
            raise ValueError(
                "The source of batches is a one-shot iterator, and another pass from batch 0 is "
                "needed. Pass a list, or a function that returns a fresh iterator."
            )
        self._last_iterator = batches
        return batches

    def map(self, function: Callable[[Any], Any]) -> "Batches":
        """The same batches with `function` applied to the features of each."""

        def map_batches() -> Iterator[Any]:
            for number, batch in enumerate(self):
                features, *remainder = split_batch(batch, number)
                with _describe_batch_errors(number):
                    features = function(features)
                yield features, *remainder

        return Batches(map_batches, num_classes=self.num_classes)

    def with_labels(self, labels: np.ndarray) -> "Batches":
        """For batches of features alone, the same with their rows of these labels."""

        def join_labels() -> Iterator[Any]:
            start = 0
            for features in self:
                yield features, labels[start : (start := start + len(features))]

        return Batches(join_labels, num_classes=self.num_classes)


@contextlib.contextmanager
def _describe_batch_errors(number: int) -> Generator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In batch {number}: {error}") from None


def split_batch(batch: object, number: int) -> tuple[Any, ...]:
    """The two or three arrays of a batch."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError(
            f"Batch {number} must be (features, labels) or (features, labels, sample_weights), "
            f"but is a {type(batch).__name__}."
        )
    return tuple(batch)


class PassValidator:
    """Checks that every pass over a source has the labels of the first, in the same order."""

    def __init__(self) -> None:
        self._digests: list[int] = []
        self.has_full_pass = False

    def check_pass[Batch: tuple](self, batches: Iterable[tuple[int, Batch]]) -> Iterator[Batch]:
        """Yields the `(inputs, labels, ...)` of each `(batch number, batch)` once it is checked."""
        count = 0
        for count, (number, batch) in enumerate(batches, start=1):
            digest = zlib.crc32(batch[1].tobytes())
            if count > len(self._digests) and not self.has_full_pass:
                self._digests.append(digest)
            elif self._digests[count - 1 : count] != [digest]:
                raise ValueError(
                    f"Batch {number} has other labels than on the first pass. The source must give "
                    "the same rows in the same order each time, so turn its shuffling off."
                )
            yield batch
        if count < len(self._digests):
            raise ValueError(
                f"The source ended before batch {count}, but had {len(self._digests)} batches on "
                "the first pass. If it wraps a one-shot iterator, make a new one for each pass."
            )
        if not count:
            raise ValueError("The source of batches is empty: it has no batch 0 with any rows.")
        self.has_full_pass = True


class ValidatedBatches:
    """Iterates over `Batches` as NumPy arrays, naming the batch that any fault is in."""

    def __init__(self, batches: Batches, num_classes: int | None) -> None:
        if batches.num_classes is not None and num_classes not in (None, batches.num_classes):
            raise ValueError(
                f"The batches declare {batches.num_classes} classes, but {num_classes} are needed."
            )
        self._batches = batches
        self._declared = batches.num_classes if num_classes is None else num_classes
        self._class_count = 0
        self._first: HostBatch | None = None
        self._passes = PassValidator()
        self._iterator = self._read()
        self.first = next(self._iterator)
        self._is_first_pass = True
        if self._declared is None and self.first[1].ndim == 1:
            checks.check_width(self.first[0].shape[1])  # At once, and not after this pass.
            for _ in self:
                pass
        self.num_classes = self._declared = self._declared or self._class_count

    def __iter__(self) -> Iterator[HostBatch]:
        if self._is_first_pass:
            self._is_first_pass = False
            yield self.first
            yield from self._iterator
        else:
            yield from self._read()

    def _read(self) -> Iterator[HostBatch]:
        def iterate_batches() -> Iterator[tuple[int, HostBatch]]:
            for number, batch in enumerate(self._batches):
                parts = split_batch(batch, number)
                if not np.shape(parts[0])[:1] == np.shape(parts[1])[:1] == (0,):
                    with _describe_batch_errors(number):
                        validated = self._validate_batch(*parts)
                    yield number, validated

        return self._passes.check_pass(iterate_batches())

    def _validate_batch(
        self, features: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> HostBatch:
        x = np.asarray(checks.validate_matrix_shape(features, "features", "[n, d]"))
        y, classes = validate_labels(labels, num_classes=self._declared, rows=len(x))
        batch = x, np.asarray(y), np.asarray(validate_weights(weights, len(x)))
        first = self._first = self._first or batch
        if x.shape[1] != first[0].shape[1]:
            raise ValueError(f"Its width is {x.shape[1]}, but the first has {first[0].shape[1]}.")
        if y.shape[1:] != first[1].shape[1:]:
            raise ValueError(f"Its labels are {y.shape}, but those of the first {first[1].shape}.")
        if not self._passes.has_full_pass:
            checks.check_finite(x, "features")
        self._class_count = max(self._class_count, classes)
        return batch


def validate_weights(weights: ArrayLike | None, rows: int) -> Array:
    """Sample weights [n], all 1 if none are given."""
    if weights is None:
        return np.broadcast_to(np.float32(1), (rows,))
    array = checks.validate_range(weights, "sample_weights", 0, ndim=1)
    if len(array) != rows:
        raise ValueError(f"features has {rows} rows but sample_weights has {len(array)}.")
    return array
