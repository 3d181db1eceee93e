"""`TrainingSet`: rows from any source, scaled and weighted for the estimator."""

import functools
from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend, checks, lazy, shards
from svdjax.arrays.rows import Rows
from svdjax.arrays.sums import sum_gram
from svdjax.arrays.types import Array, ArrayLike
from svdjax.estimator import scaling, spaces
from svdjax.estimator.linear import LINEAR_PENALTIES
from svdjax.estimator.operations import normalize
from svdjax.estimator.settings import Settings
from svdjax.fit import duplicates
from svdjax.fit.annotations import SideInformation
from svdjax.fit.blocks import Blocks

SAMPLE_LOGITS = 2**19
"""The stack is fitted on as many rows as have this many logits, within `SAMPLE_SIZES`."""
SAMPLE_SIZES = 2048, 8192
FOLD_COUNT = 5
MAX_NEAR_DUPLICATES = 0.5
"""With a greater fraction, cross-validation replaces the leave-one-out formulas."""
MIN_DEVICE_WORK = 2e9
"""Below this n d c, the host has fitted its own rows before an accelerator has compiled."""


class LabelSummary(NamedTuple):
    """The labels of all rows, on the host.

    Attributes:
        labels: Class indices [n], or candidates as a boolean [n, c].
        weights: [n], the sample weights; 0 for a row with no label.
        is_informative: [n], whether the row's labels rule out some class but not all.
        first_label: [n].
    """

    labels: np.ndarray
    weights: np.ndarray
    is_informative: np.ndarray
    first_label: np.ndarray


class TrainingSet:
    """Rows that are prepared for many passes.

    Args:
        rows: The features, labels and sample weights.
        settings: The estimator's.
        groups: [n], as `fit_head` takes them.
        side: What else is known about the rows.
        seed: Of the samples and random projections.

    Attributes:
        blocks: The scaled features.
        classes: The classes that occur. The others take no part, and labels index these.
        labels: Class indices [n], or candidates as a boolean [c, n].
        first_label: [n], a row's label or its first candidate, among all classes.
        given_weights: [n], in proportion to those given, for every row that has a label.
        weights: [n], 0 for a row that is not informative. They sum to the distinct examples.
        own_weights: [n], each row's weight together with that of its duplicates.
        counted: The indices of the rows whose weight is above 0.
        duplicate_of: [n], the first row that each one duplicates, or -1.
        folds: [n], if rows are grouped in a way that no leave-one-out formula allows for; or None.
        scaling: Of the features less `rows.origin`.
        centre: [d], in float64: the features as given that are scaled to 0.
        column_sample: Some rows, not scaled, on the host.
        value_counts: [d], of each column among those.
        is_discrete: Whether unrelated rows are often equal.
    """

    def __init__(
        self,
        rows: Rows,
        settings: Settings | None = None,
        *,
        groups: ArrayLike | None = None,
        side: SideInformation | None = None,
        seed: int = 0,
    ) -> None:
        check_limits(rows)
        self.rows, self.dtype, self.seed = rows, rows.dtype, seed
        self.settings, self.side = settings or Settings(), side or SideInformation()
        group_numbers = None if groups is None else duplicates.encode_groups(groups)
        summary = summarize_labels(rows)
        self.row_count, self.first_label = len(summary.weights), summary.first_label
        if group_numbers is not None and len(group_numbers) != self.row_count:
            raise ValueError(
                f"features has {self.row_count} rows but groups has {len(group_numbers)}."
            )
        self.side.check_shapes(self.row_count, rows.num_classes)
        self.is_informative, weights = summary.is_informative, summary.weights
        self.counted = np.flatnonzero(weights * self.is_informative)
        self.given_weights = (weights / weights.max()).astype(self.dtype)
        self.classes, self.labels = _drop_absent_classes(summary, self.side, rows.num_classes)
        self.sample_size = int(np.clip(SAMPLE_LOGITS // len(self.classes), *SAMPLE_SIZES))

        on_device = _should_use_device(rows, self.row_count, self.settings.on_device)
        raw = Blocks.from_rows(
            rows, self.row_count, on_device=on_device, max_whole=self.sample_size
        )
        self.scaling, self.value_counts, self.column_sample = self._fit_scaling(raw)
        self.centre = rows.origin + self.scaling.centre
        self.blocks = raw.map(scaling.scale_features, self.scaling)
        self.is_discrete = duplicates.has_chance_repeats(self.column_sample, len(self.counted))
        self._weigh_duplicates(weights * self.is_informative, group_numbers)

    @property
    def head_dtype(self) -> np.dtype:
        """With as many digits as the features that a head will meet."""
        return np.dtype(np.float64) if self.rows.origin.any() else self.dtype

    @functools.cached_property
    def label_distributions(self) -> np.ndarray:
        """The labels as the estimator takes them: indices [n], or distributions [c, n]."""
        if self.labels.ndim == 1:
            return self.labels
        return normalize((self.labels & self.is_informative[None, :]).astype(self.dtype))

    @functools.cached_property
    def space(self) -> spaces.Space:
        """That of the linear learner."""
        if self.side.sparse:
            return spaces.fit_sparse_space(self.side.sparse.matrix, self.weights)
        return self.dense_space

    @functools.cached_property
    def dense_space(self) -> spaces.Space:
        """That of the scaled features."""
        penalties = np.array(LINEAR_PENALTIES, self.dtype)
        if len(self.counted) >= self.rows.width:
            return self.fit_space(self.blocks, penalties)
        x, weights = self.blocks.take(self.counted), self.weights[self.counted]
        return spaces.fit_array_space(x, weights, penalties)

    def fit_space(self, blocks: Blocks, penalties: np.ndarray) -> spaces.Space:
        """The space of any features of these rows."""
        gram = blocks.scan(_sum_gram, per_row=(blocks.split(self.weights),))[1]
        return spaces.fit_space(gram, penalties)

    def draw_sample(self, size: int, *, distinct: bool = False) -> np.ndarray:
        """The indices of up to `size` counted rows. Their order among the rows does not matter."""
        rows = self._rows_by_key
        rows = rows[self.duplicate_of[rows] < 0] if distinct else rows
        return np.random.default_rng(self.seed).choice(rows, min(size, len(rows)), replace=False)

    def group_with(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Group numbers [n + m] that duplicates share, for these rows and then m others.

        Their features [m, d] are less `rows.origin`, and `labels` [m] has one for each.
        """
        projection = duplicates.draw_projection(self.rows.width, self.seed)
        others = projection @ scaling.scale_features(features, self.scaling).T
        sketch = np.hstack([np.asarray(self._compute_sketch()), others])
        return self._find_duplicates(sketch, np.append(self.first_label, labels))

    def _compute_sketch(self) -> Array:
        """[SKETCH_WIDTH, n], a random projection of the scaled features."""
        if sparse := self.side.sparse:
            return duplicates.draw_projection(sparse.matrix.shape[1], self.seed) @ sparse.matrix.T
        projection = duplicates.draw_projection(self.rows.width, self.seed)
        pieces = self.blocks.scan(_project_rows, projection)[0]
        if self.blocks.is_stacked and not self.blocks.sharding:
            return _join_sketch(pieces, count=self.row_count)
        return self.blocks.join(pieces)

    def _find_duplicates(self, sketch: Array, labels: np.ndarray) -> np.ndarray:
        """`duplicates.find_duplicates` for rows like these."""
        if not (distance := self.settings.duplicate_distance):
            return np.arange(len(labels))
        # New rows will repeat a discrete table's few patterns too, so those are no duplicates.
        min_distinct = 3 * self.rows.width * self.is_discrete
        if min_distinct or duplicates.has_shared_patterns(self.column_sample, self.value_counts):
            distance = 0
        options = {"distance": distance, "min_distinct": min_distinct, "seed": self.seed}
        return duplicates.find_duplicates(sketch, labels, **options)

    def _fit_scaling(self, raw: Blocks) -> tuple[scaling.Scaling, np.ndarray, np.ndarray]:
        extremes = np.asarray(backend.map_tree(shards.to_host, raw.scan(_find_extremes)[0]))
        with np.errstate(over="ignore", invalid="ignore"):
            extent = (extremes[:, 1].max(axis=0) - extremes[:, 0].min(axis=0)).astype(self.dtype)
        self.rows.check_result(extent)
        size = min(scaling.SAMPLE_SIZE, len(self.counted))
        sample = raw.take(np.random.default_rng(self.seed).choice(self.counted, size, False))
        result = scaling.fit_scaling(sample.astype(self.dtype), extent, self.settings.clip)
        return *backend.map_tree(np.asarray, result), np.asarray(sample, self.dtype)

    def _weigh_duplicates(self, weights: np.ndarray, groups: np.ndarray | None) -> None:
        counted, sketch = self.counted, self._compute_sketch()
        is_whole, labels = len(counted) == self.row_count, self.first_label[counted]
        keys = np.asarray(sketch[-1])[counted]
        replicated = self._find_duplicates(sketch, self.first_label)
        # Rows without a label change no weight, but may be duplicates all the same.
        group = replicated if is_whole else self._find_duplicates(sketch[:, counted], labels)
        first = np.empty(self.row_count, np.intp)
        first[replicated[::-1]] = np.arange(self.row_count)[::-1]
        first = first[replicated]
        self.duplicate_of = np.where(first < np.arange(self.row_count), first, -1)
        self._rows_by_key = counted[np.argsort(keys)]

        examples = duplicates.number_examples(group, labels)
        self.weights = (weights * ((examples.max() + 1) / weights.sum())).astype(self.dtype)
        self.own_weights, self.folds = np.zeros_like(self.weights), None
        offsets = keys - (np.bincount(group, keys) / np.bincount(group))[group]
        if groups is None and np.mean(abs(offsets) > 1e-4 * keys.std()) <= MAX_NEAR_DUPLICATES:
            self.own_weights[counted] = np.bincount(examples, self.weights[counted])[examples]
            return
        group = group if groups is None else duplicates.merge_groups(groups[counted], group)
        if group.max() == 0:
            raise ValueError(
                "groups, with the duplicates among them, puts every row in one group, so none can "
                "be held out."
            )
        self.folds = np.zeros(self.row_count, np.int32)
        self.folds[counted] = duplicates.assign_folds(group, labels, keys, FOLD_COUNT)


def check_limits(rows: Rows) -> None:
    """Refuses rows that are too wide to fit, or have too many classes, without reading them."""
    size = len(rows.arrays[0]) if rows.arrays else 0
    if not (rows.in_memory and size < min(rows.width, checks.MAX_FEATURES)):
        checks.check_width(rows.width)
    checks.check_class_count(rows.num_classes)


def summarize_labels(rows: Rows) -> LabelSummary:
    """Reads the labels and weights, and refuses rows of which none can be fitted."""
    labels, weights = rows.read_labels()
    if labels.ndim == 1:
        summary = LabelSummary(labels, weights, np.ones(len(labels), bool), labels)
    else:
        checks.check_candidates(labels)
        labels = labels != 0
        has_label, first_label = labels.any(axis=1), labels.argmax(axis=1).astype(np.int32)
        is_informative = has_label & ~labels.all(axis=1)
        summary = LabelSummary(labels, weights * has_label, is_informative, first_label)
    if not weights[summary.is_informative].any():
        raise ValueError("No row has both a label that rules out some class and a weight above 0.")
    return summary


def sample_rows(rows: Rows, size: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices, features less the origin, and labels of up to `size` informative rows."""
    labels, weights, is_informative, _ = summarize_labels(rows)
    counted = np.flatnonzero(weights * is_informative)
    indices = np.sort(np.random.default_rng(seed).choice(counted, min(size, len(counted)), False))
    on_device = rows.sharded or not (rows.on_host or lazy.is_cpu_backend())
    features = Blocks.from_rows(rows, len(labels), on_device=on_device, max_whole=0).take(indices)
    features = np.asarray(features, rows.dtype)
    rows.check_result(features)
    return indices, features, labels[indices]


def _drop_absent_classes(
    summary: LabelSummary, side: SideInformation, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    labels = summary.labels
    if labels.ndim == 1:
        occurs = np.bincount(labels, minlength=class_count) > 0
    else:
        occurs = labels[summary.is_informative].any(axis=0)
    occurs[side.classes] = True
    classes = np.sort(np.argsort(~occurs, kind="stable")[: max(occurs.sum(), 2)])
    if labels.ndim == 2:
        return classes, np.ascontiguousarray(labels.T[classes])
    indices = np.zeros(class_count, np.int32)
    indices[classes] = np.arange(len(classes))
    return classes, indices[labels]


def _should_use_device(rows: Rows, row_count: int, requested: bool | None) -> bool:
    if rows.sharded or requested is not None:
        return rows.sharded or bool(requested)
    is_small = rows.on_host and row_count * rows.width * rows.num_classes < MIN_DEVICE_WORK
    return not (is_small or lazy.is_cpu_backend())


def _find_extremes(x: Array) -> tuple[Array, None]:
    # A device's minimum over shards may drop a NaN, which a sum keeps.
    invalid = 0 if isinstance(x, np.ndarray) else (0 * x).sum(axis=0)
    return backend.get_namespace(x).stack([x.min(axis=0) + invalid, x.max(axis=0)]), None


def _sum_gram(x: Array, weights: Array) -> tuple[None, tuple]:
    return None, sum_gram(x, weights)


def _project_rows(x: Array, projection: Array) -> tuple[Array, None]:
    return projection @ x.T, None


@backend.jit_if_jax
def _join_sketch(pieces: Array, count: int) -> Array:
    return pieces.transpose(1, 0, 2).reshape(pieces.shape[1], -1)[:, :count]
