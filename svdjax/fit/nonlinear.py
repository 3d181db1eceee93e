"""Choosing the feature maps of the non-linear learners: splines and RBF prototypes."""

from typing import Any, NamedTuple

import numpy as np
import scipy.special

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.sums import sum_cross_products
from svdjax.arrays.types import Array
from svdjax.estimator import spaces
from svdjax.estimator.discriminant import fit_discriminant
from svdjax.fit import prototypes
from svdjax.fit.feature_maps import Prototypes, Ramps
from svdjax.fit.neighbors import build_projection, project_to_sphere
from svdjax.fit.training_set import TrainingSet

SHARPNESS = 4.0
"""An RBF feature is exp(-SHARPNESS) at the mean squared distance between rows."""
SHARPER_BELOW = 6.0
"""In fewer dimensions than this the centres lie closer together, and the features are narrower."""
MAX_GRAM_WORK = 2.5e12
"""Bounds rows times columns times the square of the prototypes, unless `lift` is set."""
CENTRES_PER_COLUMN = 192
"""In few dimensions, more RBF features would be linearly dependent."""
RBF_PENALTIES = ((0.001, 1.0),)
"""As `LINEAR_PENALTIES`."""
MAX_TABLE_WIDTH = 128
"""Wider features, such as embeddings, gain too little from RBF features for their cost."""
PILOT_SIZE, PILOT_ROWS = 512, 4096
PILOT_Z_SCORE = 3.0
PRIOR_ROWS = 20
"""Shrinks the mean of a small class, which would else explain away the directions of its rows."""
MAX_UNSCREENED_WIDTH = 4
"""So few columns cannot swamp the distances, and a score test could miss one that matters."""
MAX_SCREENED_CLASSES = 20
MAX_SPLINES, MIN_KNOTS = 512, 4
"""With room for fewer knots on each column, the features are not treated as a table."""


class FeatureMap(NamedTuple):
    """A non-linear learner: its name in `HeadFit.experts`, and its discriminants' penalties."""

    name: str
    term: Ramps | Prototypes
    penalties: np.ndarray


def build_feature_maps(data: TrainingSet, *, lift: bool = False) -> list[FeatureMap]:
    """Those that suit the shape of the data. With `lift`, an RBF map at any width and cost."""
    maps = []
    if ramps := build_ramps(data):
        maps.append(FeatureMap("ramps", ramps, np.zeros((0, 2), data.dtype)))
    width = data.rows.width
    affordable = max(np.sqrt(MAX_GRAM_WORK / (data.row_count * width)), 256)
    affordable *= width <= MAX_TABLE_WIDTH
    count = (
        data.settings.prototypes
        if lift
        else int(min(data.settings.prototypes, affordable, CENTRES_PER_COLUMN * width))
    )
    if radial := build_prototypes(data, count, lift):
        maps.append(FeatureMap("radial", radial, np.array(RBF_PENALTIES, data.dtype)))
    return maps


def can_vote_gain(data: TrainingSet, maps: list[FeatureMap]) -> bool:
    """Whether subspaces or a vote could gain. In a table they cannot unless RBF features could."""
    is_radial = any(isinstance(item.term, Prototypes) for item in maps)
    return is_radial or bool(data.settings.prototypes and data.rows.width > MAX_TABLE_WIDTH)


def build_prototypes(data: TrainingSet, max_count: int, is_forced: bool) -> Prototypes | None:
    """RBF features at the centres of up to `max_count` clusters, if there are rows enough.

    Unless `is_forced`, there are no more than a pilot regression shows to be useful.
    """
    rows = data.draw_sample(5 * max_count, distinct=True)
    if (count := min(max_count, len(rows) // prototypes.ROWS_PER_PROTOTYPE)) < 2:
        return None
    x, relevant = data.blocks.take(rows), np.ones(data.rows.width, data.dtype)
    labels = expand_labels(data.label_distributions[..., rows], len(data.classes), data.dtype)
    if MAX_UNSCREENED_WIDTH < data.rows.width <= min(MAX_TABLE_WIDTH, len(rows) / 8):
        relevant = _screen_columns(x, labels)
    term = _fit_metric(x, labels, relevant)
    if not (count := count if is_forced else _limit_count(term, x, labels, data, count)):
        return None
    centres = prototypes.find_centres(term.centres, count=count)
    return backend.map_tree(np.asarray, term._replace(centres=centres))


def build_ramps(data: TrainingSet) -> Ramps | None:
    """Splines between quantiles of each column's distinct values, if a pilot regression needs them.

    An equal penalty on their weights makes each column's effect a random walk along its ranks.
    """
    columns = np.flatnonzero(data.value_counts > 2)
    column_count, row_count = max(len(columns), 1), round(float(data.weights.sum()))
    limit = min(data.settings.knots, min(MAX_SPLINES, row_count // 4) // column_count)
    if not len(columns) or limit < MIN_KNOTS or data.rows.width > 2 * MAX_SPLINES:
        return None
    rows = data.draw_sample(data.sample_size)
    x, pieces = np.asarray(data.blocks.take(rows)), []
    for column in columns:
        values = np.unique(x[:, column])
        count = min(limit, len(values) - 1, int(len(x) ** 0.5))
        knots = values[np.linspace(0, len(values) - 1, count + 1).round().astype(int)]
        # From end to end, the prior variance is that of a line across two units.
        heights = np.full(count, 2 / np.sqrt(max(count, 1)))
        pieces.append((np.full(count, column), knots[:-1], heights / np.diff(knots), heights))
    term = Ramps(*(np.concatenate(item).astype(x.dtype) for item in zip(*pieces, strict=True)))
    labels = expand_labels(data.label_distributions[..., rows], len(data.classes), data.dtype)
    squares = np.asarray(_measure_spline_residuals(term, x, labels, data.dense_space))
    # Each column's splines are tested alone, and then those of all columns together.
    ends = np.cumsum([len(piece[0]) for piece in pieces])
    starts, ends = np.r_[0, ends[:-1], 0], np.r_[ends, ends[-1]]
    variance = squares[-1] / max(len(x) - ends[-1], 1)
    gains = squares[starts] - squares[ends]
    return term if _is_significant(gains, variance, ends - starts, len(labels)).any() else None


def _is_significant(gains: Array, variances: Array, sizes: Array, class_count: int) -> np.ndarray:
    """F-tests of the sums of squares that groups of `sizes` features explain."""
    limits = 1 + PILOT_Z_SCORE * np.sqrt(2 / (np.maximum(sizes, 1) * (class_count - 1)))
    return gains > limits * sizes * (variances + 1e-9)


@backend.jit_if_jax
def _fit_metric(x: Array, labels: Array, relevant: Array) -> Prototypes:
    """With a centre at each row [m, d], for label distributions [c, m] and `relevant` columns [d].

    The metric is that of the within-class covariance. Beyond that the clusters ignore the labels,
    so that leave-one-out formulas stay valid for their features.
    """
    xp, offsets = get_namespace(x, relevant), x - x.mean(axis=0, keepdims=True)
    means = labels @ offsets / (labels.sum(axis=1, keepdims=True) + PRIOR_ROWS)
    within = (x - labels.T @ means) * relevant[None, :]
    space = spaces.fit_array_space(within, xp.ones(len(x), x.dtype), xp.zeros((0, 2), x.dtype))
    projection = build_projection(space)
    points = project_to_sphere(x, projection)
    sharpness = SHARPNESS * xp.maximum(SHARPER_BELOW / space.rank, 1)
    gamma = sharpness / xp.maximum(1 - (points.mean(axis=0) ** 2).sum(), 1e-3)
    return Prototypes(projection, points, gamma)


def _limit_count(term: Prototypes, x: Array, labels: Array, data: TrainingSet, count: int) -> int:
    """How many of `count` prototypes are useful, by a pilot regression on some of them.

    None are if no number of them passes an F-test, and all are if generalised cross-validation
    favours more than half of the pilot, allowing for the rows that it leaves out.
    """
    size, row_count = min(count, PILOT_SIZE), min(len(x), PILOT_ROWS)
    options = {"size": size, "row_count": row_count}
    squares = np.asarray(_measure_rbf_residuals(term, x, labels, data.dense_space, **options))
    sizes = np.arange(1, size + 1)
    variances = squares[1:] / (row_count - sizes) + 1e-9
    if not _is_significant(squares[0] - squares[1:], variances, sizes, len(labels)).any():
        return 0
    best = int((variances / (row_count - sizes)).argmin() * np.sqrt(len(x) / row_count))
    return count if 2 * best > size else min(4 * 2 ** max(best.bit_length(), 6), count)


@backend.jit_if_jax
def _measure_rbf_residuals(
    term: Prototypes, x: Array, labels: Array, space: spaces.Space, size: int, row_count: int
) -> Array:
    x, term = x[:row_count], term._replace(centres=term.centres[-size:])
    return _measure_residuals(term.transform(x), x, labels[:, :row_count], space)


@backend.jit_if_jax
def _measure_spline_residuals(term: Ramps, x: Array, labels: Array, space: spaces.Space) -> Array:
    return _measure_residuals(term.transform(x)[:, x.shape[1] :], x, labels, space)


def _measure_residuals(features: Array, x: Array, labels: Array, space: spaces.Space) -> Array:
    """[k + 1], the sum of squares that a discriminant and 0, 1, ... of `features` [m, k] leave."""
    xp, (row_count, size) = get_namespace(features), features.shape
    moments = space.project_moments(sum_cross_products(x, labels)) * (space.count / row_count)
    logits = spaces.compute_logits(x, *space.export_head(fit_discriminant(space, moments).head[0]))
    # Label noise makes the discriminant too uncertain, and caps the probability of each label.
    bases = [softmax(factor * logits)[0] for factor in (0, 1, 4)]
    bases = xp.stack([item.ravel() for item in bases])
    weights = xp.linalg.solve(bases @ bases.T + xp.eye(3, dtype=x.dtype), bases @ labels.ravel())
    residuals = labels - (weights @ bases).reshape(labels.shape)
    features = features - features.mean(axis=0, keepdims=True)
    gram = features.T @ features
    factor = xp.linalg.cholesky(gram + 1e-5 * (xp.trace(gram) + 1) * xp.eye(size, dtype=x.dtype))
    gains = (xp.linalg.solve(factor, features.T @ residuals.T) ** 2).sum(axis=1)
    return (residuals**2).sum() - xp.pad(gains.cumsum(), (1, 0))


def _screen_columns(x: Array, labels: np.ndarray) -> Array:
    """[d], 1 for a column that is tied to the labels alone, squared or in a product with another.

    The others would swamp the distances. About one in a table passes the score tests by chance.
    """
    class_count = len(labels)
    labels = labels[np.argsort(-labels.sum(axis=1), kind="stable")[:MAX_SCREENED_CLASSES]]
    freedom, width = min(class_count - 1, len(labels)), x.shape[1]
    limits = scipy.special.chdtri(freedom, [0.5 / width, 0.5 / width**2]) / freedom
    return _test_columns(x, labels - labels.mean(axis=1, keepdims=True), limits.astype(x.dtype))


@backend.jit_if_jax
def _test_columns(x: Array, residuals: Array, limits: Array) -> Array:
    z = (x - x.mean(axis=0, keepdims=True)) / (x.std(axis=0, keepdims=True) + 1e-12)
    squares = z * z
    alone = ((residuals @ z) ** 2 / (residuals**2 @ squares + 1e-12)).mean(axis=0)
    paired: Any = sum(
        ((z.T * r[None, :]) @ z) ** 2 / ((squares.T * r[None, :] ** 2) @ squares + 1e-12)
        for r in residuals
    )
    is_relevant = (alone > limits[0]) | (paired.max(axis=1) / len(residuals) > limits[1])
    return (is_relevant | ~is_relevant.any()).astype(x.dtype)
