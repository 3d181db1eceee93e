"""The activations that `repair` is given: one layer or several, as arrays or as batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend, checks
from svdjax.arrays.batches import Batches
from svdjax.arrays.labels import count_classes
from svdjax.arrays.rows import Rows
from svdjax.arrays.types import Array, ArrayLike
from svdjax.repairs.samples import Sample, draw_sample

type LayerFeatures = ArrayLike | Sequence[ArrayLike] | Batches

MAX_VALIDATION_LOGITS = 2**23
NEEDS_VALIDATION = (
    "repair needs validation=({}, labels) for rows that the network never trained on. Their "
    "labels may be as noisy as the rest. Training rows cannot show whether a change helps, because "
    "the network has fitted their wrong labels. Hold out a few hundred rows or more before "
    "training; or pass validation=False for an untested repair; or use fit_head if the features "
    "come from a network that never saw these labels."
)


class Activations(NamedTuple):
    """Each layer's features or `Batches`, ending with the head's inputs, and the labels."""

    layers: list[Any]
    labels: ArrayLike | None
    width: int  # Of the last layer.
    class_count: int | None  # As far as the labels show without a pass.
    batches: Batches | None = None
    names: Sequence[str] = ()

    def get_rows(self, layer: int, class_count: int, like: Rows | None = None) -> Rows:
        """Returns one layer's rows, with the origin and dtype of `like` if that is given."""
        return _build_rows(self.layers[layer], self.labels, class_count, like)

    def concatenate_layers(self, class_count: int, like: Rows | None = None) -> Rows:
        """Returns all layers side by side."""
        features = self.batches.map(_concatenate) if self.batches else _concatenate(self.layers)
        return _build_rows(features, self.labels, class_count, like)

    def draw_validation_sample(self, like: Rows) -> Sample:
        """Draws rows of the last layer, to go with the training rows `like`."""
        try:
            return draw_sample(self.get_rows(-1, like.num_classes, like), MAX_VALIDATION_LOGITS)
        except ValueError as error:
            raise ValueError(f"In the validation rows: {error}") from None


def split_activations(features: LayerFeatures, labels: ArrayLike | None) -> Activations:
    """Splits features by layer. A source of batches is opened once to count its layers."""
    if checks.is_traced(features, labels):
        raise ValueError("repair makes decisions on the host, so it cannot run under jit or vmap.")
    if not isinstance(features, Batches):
        arrays = _list_layers(features)
        layers = [checks.validate_matrix_shape(x, "features", "[n, d]") for x in arrays]
        return Activations(layers, labels, layers[-1].shape[1], count_classes(labels))

    layer_count = 0

    def select_layer(index: int) -> Batches:
        def select_array(batch: LayerFeatures) -> ArrayLike:
            nonlocal layer_count
            arrays = _list_layers(batch)
            if len(arrays) != (layer_count := layer_count or len(arrays)):
                raise ValueError(f"It has {len(arrays)} layers, but the first has {layer_count}.")
            return arrays[index]

        return features.map(select_array)

    last = Rows(select_layer(-1), labels)
    sources = [select_layer(index) for index in range(layer_count)]
    return Activations(sources, None, last.width, last.num_classes, features)


def split_validation_activations(validation: object) -> Activations | None:
    """Splits a `(features, labels)` pair or `Batches` by layer. Returns None for False."""
    if validation is False:
        return None
    if isinstance(validation, Batches):
        return split_activations(validation, None)
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError(NEEDS_VALIDATION.format("features"))
    return split_activations(*validation)


def _list_layers(features: LayerFeatures) -> list[Any]:
    if isinstance(features, list | tuple) and len(features) and np.ndim(features[0]) >= 2:
        return list(features)
    return [features]


def _concatenate(features: LayerFeatures) -> Array:
    layers = _list_layers(features)
    return backend.get_namespace(layers[-1]).concatenate(layers, axis=1)


def _build_rows(
    features: Array | Batches, labels: ArrayLike | None, class_count: int, like: Rows | None
) -> Rows:
    rows = Rows(features, labels, num_classes=class_count)
    if like is not None:
        if rows.width != like.width:
            raise ValueError(
                f"The features have {rows.width} columns, but those for training have {like.width}."
            )
        rows.origin, rows.dtype = like.origin, like.dtype
    return rows
