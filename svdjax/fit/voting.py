"""Adding class subspaces and a vote of neighbours to a head, if cross-validation favours them.

The voters are prototypes that each average several rows of one class, or else the rows themselves.
"""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend, threads
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.estimator import result, stacking
from svdjax.estimator.spaces import Space
from svdjax.estimator.transition import NoiseModel
from svdjax.fit import prototypes, subspaces
from svdjax.fit.label_issues import LabelDiagnostics
from svdjax.fit.neighbors import QUERY_BATCH_SIZE, Voters, build_projection, project_to_sphere
from svdjax.fit.program import Program
from svdjax.fit.subspaces import Subspaces
from svdjax.fit.training_set import FOLD_COUNT

MAX_ROWS = 65_536
PROTOTYPES_PER_COLUMN, MAX_PROTOTYPES = 256, 8192
"""Fewer dimensions need fewer prototypes. Both bound the size of a saved head."""
BLOCK_SIZE = 640
"""Rows are sorted by class and clustered this many at a time."""
MIN_VALIDATION_ROWS = 2048
"""Folds are used until they hold this many rows, which is plenty for six weights."""
MAX_UNUSED_FRACTION = 0.05
"""If validation held out no more of the rows than this, its terms are final."""
NEIGHBOR_COUNT, VOTE_VARIANCE = 24, 0.03


class References(NamedTuple):
    """N distinct rows: unit vectors [N, r], and for each [N] its class, confidence and weight."""

    points: Array
    classes: Array
    confidence: Array
    weights: Array


class Vote(NamedTuple):
    """The new logits are `scale` times the head's, plus those of the terms, which are by name."""

    scale: float
    terms: dict[str, Subspaces | Voters]


def fit_vote(
    program: Program,
    found: result.Result,
    diagnostics: LabelDiagnostics,
    is_outlier: np.ndarray,
    *,
    store_rows: bool,
) -> Vote | None:
    """The terms, or None if they gain too little. With `store_rows` every row is a voter."""
    data = program.data
    limit = min(PROTOTYPES_PER_COLUMN * data.rows.width, MAX_PROTOTYPES)
    rows = data.draw_sample(MAX_ROWS if store_rows else 8 * limit, distinct=True)
    if len(rows := rows[~is_outlier[rows]]) < FOLD_COUNT * NEIGHBOR_COUNT:
        return None
    projection, points = _project_rows(data.blocks.take(rows), data.dense_space)
    classes = np.searchsorted(data.classes, diagnostics.consensus[rows]).astype(np.int32)
    weights = data.own_weights if data.folds is None else data.weights
    references = References(points, classes, diagnostics.confidence[rows], weights[rows])
    count = None if store_rows else min(len(rows) // prototypes.ROWS_PER_PROTOTYPE, limit)
    options = {"count": count, "class_count": len(data.classes)}
    members = subspaces.group_rows(classes, len(data.classes))

    def fit_terms(is_used: np.ndarray) -> tuple[Subspaces, Voters]:
        own_weights = references.weights * references.confidence * is_used
        return (
            subspaces.fit_subspaces(points, own_weights, members, projection),
            build_voters(references, is_used, projection, **options),
        )

    # The rows of the sample come first among `rows`, and have out-of-sample probabilities.
    positions = np.full(data.row_count, -1)
    positions[program.sample_rows] = np.arange(len(program.sample_rows))
    candidates = np.flatnonzero(positions[rows] >= 0)
    if data.folds is None:
        size = min(-(-len(rows) // FOLD_COUNT), MIN_VALIDATION_ROWS)
        folds = np.full(len(rows), -1)
        folds[candidates] = np.arange(len(candidates)) // size
    else:
        folds = data.folds[rows]
    validation_folds, channels = [], []
    for fold in np.unique(folds[candidates]):
        if sum(map(len, validation_folds)) < MIN_VALIDATION_ROWS:
            validation_folds.append(candidates[folds[candidates] == fold])
            terms = fit_terms(folds != fold)
            channels.append(_compute_channels(*terms, points, validation_folds[-1]))
    validation_rows = rows[np.concatenate(validation_folds)]
    logits = found.sample_probabilities, found.sample_logits, positions[validation_rows]
    labels, noise = program.labels[..., validation_rows], found.state.noise
    found_weights = _fit_weights(*logits, channels, labels, weights[validation_rows], noise)
    scale, weight, *mix = np.asarray(found_weights)
    if not weight and not any(mix):
        return None
    if store_rows or len(validation_rows) > MAX_UNUSED_FRACTION * len(rows):
        terms = fit_terms(np.ones(len(rows), bool))
    quadratic, voters = backend.map_tree(np.asarray, terms)
    fields = ("vectors", "values", "classes", "given", "weights")
    voters = voters._replace(**{name: getattr(voters, name)[voters.weights > 0] for name in fields})
    ridge, mix_matrix = voters.ridge[: len(voters.weights)], voters.mix * np.array(mix)[:, None]
    named: dict[str, Subspaces | Voters] = {}
    named |= {"subspaces": quadratic._replace(weight=np.asarray(weight))} if weight else {}
    named |= {"neighbours": voters._replace(ridge=ridge, mix=mix_matrix)} if any(mix) else {}
    return Vote(float(scale), named)


@backend.jit_if_jax
def build_voters(
    references: References, is_used: Array, projection: Array, count: int | None, class_count: int
) -> Voters:
    """About `count` prototypes of the rows that are used [N], or with None those rows themselves.

    A voter whose weight is 0 takes no part.
    """
    xp, (points, classes, confidence, weights) = get_namespace(references), references
    dtype, weights = points.dtype, weights * is_used
    if count is None:
        votes, top = confidence[:, None], classes[:, None]
    else:
        block_count = -(-len(points) // BLOCK_SIZE)
        order = xp.lexsort((points[:, 0] ** 2, classes))
        padding = -len(points) % block_count
        is_used = xp.pad(is_used[order], (0, padding)).reshape(block_count, -1)
        order = xp.pad(order, (0, padding), mode="edge").reshape(block_count, -1)
        points, classes = points[order], classes[order]
        members = prototypes.cluster_rows(
            points, xp.where(is_used, classes, -1), max(count // block_count, 1)
        )
        sizes = members.sum(axis=2).ravel()
        points = prototypes.normalize_vectors(members @ points).reshape(len(sizes), -1)
        # A cluster's vote goes to its most confident member's class, at the mean confidence.
        top = xp.take_along_axis(classes, (members * confidence[order][:, None]).argmax(axis=2), 1)
        agrees = members * (classes[:, None, :] == top[:, :, None])
        votes = (agrees @ confidence[order][:, :, None]).reshape(-1, 1) / (sizes[:, None] + 1e-6)
        weights = (members @ weights[order][:, :, None]).ravel()
        top = top.reshape(-1, 1)
    weights = weights * ((weights > 0).sum().astype(dtype) / (weights.sum() + 1e-12))
    top, ridge = top.astype(dtype), xp.full(min(NEIGHBOR_COUNT, len(points)), VOTE_VARIANCE, dtype)
    mix = xp.ones((4, class_count), dtype)
    return Voters(projection, points, votes, top, top[:, 0], weights, ridge, mix)


@backend.jit_if_jax
def _project_rows(x: Array, space: Space) -> tuple[Array, Array]:
    projection = build_projection(space)
    return projection, project_to_sphere(x, projection)


@backend.jit_if_jax
def _compute_channels(quadratic: Subspaces, voters: Voters, points: Array, rows: Array) -> Array:
    """[5, c, m], for some rows [m] of `points`."""
    xp, is_absent = get_namespace(voters, points), voters.weights == 0

    def compute(queries: Array) -> Array:
        votes = voters.compute_channels(queries, is_absent)
        return xp.concatenate([quadratic.compute_scores(queries)[None], votes]).mT

    if xp is not np or len(rows) <= 2 * QUERY_BATCH_SIZE:
        return compute(points[rows])
    pieces = np.array_split(points[rows], -(-len(rows) // QUERY_BATCH_SIZE))
    return np.concatenate(list(threads.map_in_parallel(compute, pieces)), axis=2)


@backend.jit_if_jax
def _fit_weights(
    probabilities: Array,
    uncorrected: Array,
    rows: Array,
    votes: list[Array],
    labels: Array,
    weights: Array,
    noise: NoiseModel,
) -> Array:
    """The weight of the head's logits and of each channel; (1, 0, ...) if those gain little.

    The logits before the geometry's correction are a channel too, so that the terms gain nothing
    by undoing it. Their weight then goes to the corrected logits.
    """
    xp = get_namespace(probabilities, votes, noise)
    logits = xp.stack([xp.log(probabilities[:, rows]), uncorrected[:, rows]])
    channels = xp.concatenate([logits, xp.concatenate(votes, axis=2), 0 * logits[:1]])
    # The prior on a weight suits channels that are as large as logits.
    channels -= channels.mean(axis=1, keepdims=True)
    sizes = channels[2:-1].std(axis=(1, 2)) + 1e-6
    channels /= xp.pad(sizes, (2, 1), constant_values=1)[:, None, None]
    problem, count = stacking.build_problem(channels, labels, weights, noise, 0), len(channels) - 1
    unit, position = xp.eye(count + 1, dtype=logits.dtype)[0], np.arange(count + 5)
    start, before = stacking.fit_weights(problem, xp.append(unit, noise.weights), position < 2, 2)
    point, after = stacking.fit_weights(problem, start, position < count, 4)
    # These logits are cross-validated exactly, so chance gains less than with leave-one-out ones.
    is_better = after > before + result.compute_nonlinear_cost(weights) / 2
    return xp.where(is_better, xp.append(point[:2].sum(), point[2:count] / sizes), unit[:-2])
