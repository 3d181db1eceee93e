"""From a `TrainingSet` and its feature maps to the estimator's `Dataset` and spaces."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.types import Array
from svdjax.estimator.data import Batch, Dataset
from svdjax.estimator.scaling import measure_discreteness
from svdjax.estimator.spaces import Space, compute_leverages
from svdjax.fit.blocks import MAX_CACHE_BYTES, Stream
from svdjax.fit.nonlinear import FeatureMap
from svdjax.fit.training_set import FOLD_COUNT, TrainingSet


class Program(NamedTuple):
    """The estimator's arguments for one training set.

    Attributes:
        data: The training set.
        maps: The non-linear learners, which follow the linear one.
        spaces: One for each learner.
        dataset: The rows.
        sample_rows: The index in `data` of each row of `dataset.get_sample()`.
        labels: Those of `dataset` on the host, [n] or [c, n].
    """

    data: TrainingSet
    maps: Sequence[FeatureMap]
    spaces: tuple[Space, ...]
    dataset: Dataset
    sample_rows: np.ndarray
    labels: np.ndarray

    @property
    def structure(self) -> dict[str, Any]:
        """The static arguments of `init_state`."""
        return {
            "class_count": len(self.data.classes),
            "fold_count": 1 if self.data.folds is None else FOLD_COUNT,
        }

    def replace_fields(self, **fields: Any) -> "Program":
        """With other host values [..., n] for some fields of every `Batch`."""
        blocks, (batches, sample, discreteness) = self.data.blocks, self.dataset
        self = self._replace(labels=fields.get("labels", self.labels))
        pieces = {name: blocks.split(values) for name, values in fields.items()}
        sample = sample and sample._replace(
            **{name: values[..., self.sample_rows] for name, values in fields.items()}
        )
        if blocks.is_stacked:
            return self._replace(dataset=Dataset(batches._replace(**pieces), sample, discreteness))

        def read() -> Any:
            for number, batch in enumerate(batches):
                yield batch._replace(**{name: item[number] for name, item in pieces.items()})

        is_stream = isinstance(batches, Stream)
        replaced = dataclasses.replace(batches, read=read) if is_stream else list(read())
        return self._replace(dataset=Dataset(replaced, sample, discreteness))


def build_program(data: TrainingSet, maps: Sequence[FeatureMap] = ()) -> Program:
    """Computes each learner's features, space and leverages."""
    blocks, sparse, terms = data.blocks, data.side.sparse, [item.term for item in maps]
    size = sum(len(term[1]) for term in terms) * data.row_count * data.dtype.itemsize
    if isinstance(cached := blocks.features, list) and size > MAX_CACHE_BYTES:
        blocks = dataclasses.replace(blocks, features=Stream(cached.copy, len(cached)))
    if sparse:
        starts = range(0, data.row_count, blocks.size)
        pieces = [sparse.matrix[start : start + blocks.size] for start in starts]
        blocks = dataclasses.replace(blocks, features=pieces)
    views = [blocks, *(blocks.map(_transform, term) for term in terms)]
    pairs = zip(views[1:], maps, strict=True)
    spaces = (data.space, *(data.fit_space(view, item.penalties) for view, item in pairs))
    leverages = [view.scan(_measure, space)[0] for view, space in zip(views, spaces, strict=True)]

    def read() -> Iterator[Batch]:
        for number, x in enumerate(blocks.features):
            others = (_transform(x, term) for term in terms)
            yield Batch((x, *others), tuple(item[number] for item in leverages))

    if isinstance(blocks.features, Stream):
        batches: Any = dataclasses.replace(blocks.features, read=read)
    elif blocks.is_stacked:
        batches = Batch(tuple(view.features for view in views), tuple(leverages))
    else:
        features = zip(*(view.features for view in views), strict=True)
        batches = list(map(Batch, features, zip(*leverages, strict=True)))

    rows, sample = np.arange(data.row_count), None
    if data.row_count > min(data.sample_size, blocks.size) or isinstance(batches, Stream):
        rows = data.draw_sample(data.sample_size)
        x = sparse.matrix[rows] if sparse else blocks.take(rows)
        features = x, *(_transform(x, term) for term in terms)
        sample = Batch(features, tuple(map(compute_leverages, spaces, features)))
    fields = {"weights": data.weights, "own_weights": data.own_weights}
    fields |= {} if data.folds is None else {"folds": data.folds}
    dataset = Dataset(batches, sample, measure_discreteness(data.value_counts).astype(data.dtype))
    program = Program(data, maps, spaces, dataset, rows, data.label_distributions)
    return program.replace_fields(labels=program.labels, **fields)


@backend.jit_if_jax
def _transform(x: Array, term: Any) -> Array:
    return term.transform(x)


def _measure(x: Array, space: Space) -> tuple[Array, None]:
    return compute_leverages(space, x), None
