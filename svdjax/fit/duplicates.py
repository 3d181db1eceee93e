"""Exact and near duplicates, and groups: rows that must not be evidence for each other's label."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from svdjax.arrays import backend, shards
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array, ArrayLike

SKETCH_WIDTH = 48
"""Random directions that keep distances to within a tenth or so."""
LEAF_SIZE = 128
"""Rows are compared within leaves of random trees, of between half this and this many rows."""
TREE_COUNT = 4
"""Each gives a pair another chance to share a leaf. The rest run only if the first finds any."""
NEIGHBOR_RANK = 32
"""The neighbour whose distance counts as typical. Larger groups are found only if exact."""
FALSE_POSITIVE_RATE = 1e-3
MAX_CATEGORY_VALUES = 32
"""A column with no more than this many values may be a category."""
MISSING_NAMES = ("", "None", "nan", "<NA>")
MIN_AGREEMENT = 0.8
"""If fewer of the duplicates than this share their label, each was labelled independently."""


def draw_projection(width: int, seed: int) -> np.ndarray:
    """The random directions [SKETCH_WIDTH, d] of a sketch."""
    return np.random.default_rng(seed).standard_normal((SKETCH_WIDTH, width), np.float32)


def has_chance_repeats(sample: np.ndarray, row_count: int) -> bool:
    """Whether the columns of a sample take so few values that unrelated rows are often equal."""
    log_probability = np.log(row_count)
    for column in sample.T:
        runs = np.unique(column, return_counts=True)[1]
        log_probability += np.log(max(runs @ (runs - 1.0), 1e-9) / len(column) ** 2)
        if log_probability < np.log(10 * FALSE_POSITIVE_RATE):
            return False
    return True


def has_shared_patterns(sample: np.ndarray, value_counts: np.ndarray) -> bool:
    """Whether most columns are categories, on which a tenth of the distinct rows repeat another.

    Such rows are far nearer to each other than to the rest, without being duplicates.
    """
    is_category = value_counts <= MAX_CATEGORY_VALUES
    if not len(is_category) <= 2 * is_category.sum() < 2 * len(is_category):
        return False
    pattern_count, row_count = (len(np.unique(x, axis=0)) for x in (sample[:, is_category], sample))
    return pattern_count < 0.9 * row_count


def find_duplicates(
    sketch: Array, labels: np.ndarray, *, distance: float, min_distinct: int = 0, seed: int = 0
) -> np.ndarray:
    """A group number [n] for each row, from 0, shared with its duplicates.

    Args:
        sketch: [SKETCH_WIDTH, n], `draw_projection` times the scaled features.
        labels: [n], equal for rows with the same labels.
        distance: `Settings.duplicate_distance`, or 0 for exact duplicates alone.
        min_distinct: If there are fewer distinct rows than this, none counts as a duplicate.
        seed: Of the trees.
    """
    count, rng, links = len(labels), np.random.default_rng(seed), []
    if count < 4:
        return np.arange(count)
    depth = max(int(np.ceil(np.log2(count / LEAF_SIZE))), 0)
    for tree in range(TREE_COUNT if depth else 1):
        order = rng.permutation(count).astype(np.int32)
        # A negative index is padding. It moves with a real row, so that no leaf is left with few.
        order = np.r_[order, order[: -count % 2**depth] - count]
        axes = (tree * depth + np.arange(depth)) % SKETCH_WIDTH
        pairs = np.asarray(_link_rows(sketch, order, axes, distance))
        links.append(pairs[:, pairs[0] != pairs[1]])
        if links[0].shape[1] <= FALSE_POSITIVE_RATE * count / 2:
            break
    if not links[0].size:
        return np.arange(count)
    first, second = np.hstack(links)
    group = _label_components(first, second, count)
    if group.max() + 1 < min_distinct:
        return np.arange(count)

    # A group that holds most of a label's rows is a tight class, and not one example.
    is_similar = _number_pairs(group, labels)[1]
    is_class = (
        np.bincount(group, (is_similar > 1) & (2 * is_similar > np.bincount(labels)[labels])) > 0
    )
    numbers = np.where(is_class[group], count + np.arange(count), group)
    return np.unique(numbers, return_inverse=True)[1]


def number_examples(group: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A number [n] for each row, shared by the duplicates whose label was copied with them."""
    others = np.bincount(group)[group] - 1
    if others.any():
        numbers, is_similar = _number_pairs(group, labels)
        if np.mean((is_similar - 1)[others > 0] / others[others > 0]) >= MIN_AGREEMENT:
            return numbers
    return np.arange(len(group))


def encode_groups(groups: ArrayLike) -> np.ndarray:
    """Numbers [n] from 0 for a user's groups, which may be numbers or names."""
    array = shards.to_host(groups)
    if array.ndim != 1:
        raise ValueError(f"groups must have one entry a row, [n], but has shape {array.shape}.")
    names = array.astype("T") if array.dtype == object else array
    missing = array != array if array.dtype.kind not in "OU" else np.isin(names, MISSING_NAMES)
    if missing.any():
        raise ValueError(f"groups has no entry for row {missing.argmax()}; give it one of its own.")
    return np.unique(names, return_inverse=True)[1]


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers [n] from 0, shared by rows that a chain of either grouping [n] connects."""
    offset = first.max() + 1
    components = _label_components(first, offset + second, offset + second.max() + 1)
    return np.unique(components[first], return_inverse=True)[1]


def assign_folds(group: np.ndarray, labels: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """The fold [n] of each row, stratified by label. Each group [n] stays in one of `count` folds.

    `keys` [n] depend only on a row's features, so the order of the rows does not matter.
    """
    by_key = np.argsort(keys, kind="stable")
    first = by_key[np.unique(group[by_key], return_index=True)[1]]
    minimum = np.full(labels.max() + 1, np.inf)
    np.minimum.at(minimum, labels, keys)
    order = np.lexsort((keys[first], labels[first], minimum[labels[first]]))
    return (np.argsort(order) % count)[group]


def _number_pairs(group: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a number for its group and label, and how many rows have that number."""
    _, numbers, counts = np.unique(group * np.int64(labels.max() + 1) + labels, False, True, True)
    return numbers, counts[numbers]


def _label_components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    links = scipy.sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


@backend.jit_if_jax
def _link_rows(sketch: Array, order: Array, axes: Array, distance: float) -> Array:
    """Pairs [2, k] of each row and the first of its leaf that is implausibly close, or itself."""
    xp, sketch = get_namespace(sketch), sketch - sketch.mean(axis=1, keepdims=True)
    for level in range(len(axes)):
        order = order.reshape(2**level, -1)
        order = xp.take_along_axis(order, xp.argsort(sketch[axes[level]][order], axis=1), axis=1)
    leaves, points = order.reshape(2 ** len(axes), -1), sketch.T.copy()
    chunks = xp.array_split(leaves, -(-len(leaves) // (64 if xp is np else 4096)))
    partners = xp.concatenate([_link_leaves(points[chunk], chunk, distance) for chunk in chunks])
    return xp.stack([leaves.ravel(), partners.ravel()])


def _link_leaves(points: Array, leaves: Array, distance: float) -> Array:
    xp, rank = get_namespace(points), min(NEIGHBOR_RANK, leaves.shape[1] // 2)
    points = points - points[:, :1]
    lengths = xp.where(leaves < 0, 1e30, (points**2).sum(axis=2))
    squares = points @ (-2 * points).transpose(0, 2, 1)
    squares += lengths[:, :, None]
    squares += lengths[:, None, :]
    ranked = xp.sort(squares, axis=2)
    inner, outer = (xp.maximum(ranked[:, :, item], 1e-30) for item in (rank // 2, rank))
    # In m dimensions a ball half as wide holds 2^-m as many rows, which gives the chance level.
    growth = xp.median(xp.log(outer) - xp.log(inner)) / float(np.log(rank / (rank // 2)))
    radius = xp.minimum(distance**2, (FALSE_POSITIVE_RATE / rank) ** growth) * outer
    is_close = squares <= xp.maximum(radius, 1e-5 * lengths + 1e-12)[:, :, None]
    partners = xp.take_along_axis(leaves, is_close.argmax(axis=2), axis=1)
    return xp.where((leaves < 0) | (partners < 0) | ~is_close.any(axis=2), leaves, partners)
