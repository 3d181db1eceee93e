"""Ridge regression of any targets on a training set, with leave-one-out predictions."""

import os
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from svdjax.arrays import backend, checks
from svdjax.arrays.batches import validate_weights
from svdjax.arrays.rows import Rows
from svdjax.arrays.types import Array, ArrayLike
from svdjax.estimator import scaling, spaces
from svdjax.fit.blocks import Blocks
from svdjax.fit.sparse import validate_sparse
from svdjax.fit.training_set import TrainingSet
from svdjax.inputs import forms

PENALTIES = np.logspace(-4, 3, 15)
"""In units of the summed variance of the scaled features."""
SELECTION_ROWS, HASH_COUNT = 4096, 251
MAX_DENSE_CELLS = 2**28
"""A sparse matrix is made dense, since the factorisation needs its Gram matrix."""


class RidgeFit(NamedTuple):
    """A kernel [c, d] and bias [c] on the scaled features, and leave-one-out predictions [c, n]."""

    kernel: Array
    bias: Array
    predictions: np.ndarray


class RidgeProblem(NamedTuple):
    """What does not depend on the targets.

    Attributes:
        data: The training set, with its sample weights.
        blocks: Its scaled features.
        space: Their eigenbasis, with the k `PENALTIES`.
        leverages: [k, n], of each row together with its duplicates.
        sample_rows: [m], on which the penalties are selected.
        sample: [m, r + 1], their coordinates in `space`, and 1.
        encoding: The `Schema` of a table, texts or images.
        is_blank: [n], whether a row is an empty text or an unreadable image.
    """

    data: TrainingSet
    blocks: Blocks
    space: spaces.Space
    leverages: Array
    sample_rows: np.ndarray
    sample: np.ndarray
    encoding: Any
    is_blank: np.ndarray


def build_problem(
    features: Any,
    targets: np.ndarray,
    sample_weights: ArrayLike | None,
    embed: bool | str | os.PathLike[str],
) -> RidgeProblem:
    """Encodes, scales and factorises the features. A row of NaN in targets [n, c] has weight 0."""
    encoding, is_blank = None, np.zeros(len(targets), bool)
    if scipy.sparse.issparse(features):
        features = validate_sparse(features, "features", "[n, d]")
        checks.check_width(features.shape[1])
        if features.shape[0] * features.shape[1] > MAX_DENSE_CELLS:
            raise ValueError(
                f"The sparse features of shape {features.shape} are above the limit of "
                f"{MAX_DENSE_CELLS:,} cells for this task. Reduce them, such as with TruncatedSVD."
            )
        features = features.astype(np.float32).toarray()
    if not forms.is_numeric(features):
        from svdjax.inputs import leakage, schema, tables  # Arrays need not wait for Arrow.

        leakage.check_targets(table := tables.to_table(features), targets)
        encoding = schema.infer_schema(
            table, embed if isinstance(embed, bool) else os.fspath(embed)
        )
        features, is_blank = encoding.encode(table)
    elif embed:
        raise ValueError("embed is for texts or images, but features holds neither.")
    weights = np.asarray(validate_weights(sample_weights, len(targets)))
    weights = weights * ~(is_blank | np.isnan(targets).any(axis=1))
    rows = Rows(features, _hash_targets(targets), num_classes=HASH_COUNT, sample_weights=weights)
    data = TrainingSet(rows)

    return RidgeProblem(data, *_factorize(data, data.blocks, data.dense_space), encoding, is_blank)


def square_features(problem: RidgeProblem) -> RidgeProblem:
    """Returns the same problem on the squares of the scaled features."""
    data, blocks = problem.data, problem.blocks.map(_square)
    space = data.fit_space(blocks, np.zeros((1, 2), data.dtype))
    return RidgeProblem(data, *_factorize(data, blocks, space), problem.encoding, problem.is_blank)


def _factorize(
    data: TrainingSet, blocks: Blocks, space: spaces.Space
) -> tuple[Blocks, spaces.Space, Array, np.ndarray, np.ndarray]:
    space = backend.map_tree(np.asarray, space)
    space = space._replace(penalties=(PENALTIES * space.rank / space.count).astype(data.dtype))
    leverages = blocks.join(blocks.scan(_compute_leverages, space)[0])
    weighted = spaces.weigh_leverages(space, leverages, np.maximum(data.own_weights, data.weights))
    sample_rows = data.draw_sample(SELECTION_ROWS)
    sample = (np.asarray(blocks.take(sample_rows)) - space.mean) @ space.basis
    sample = np.pad(sample, [(0, 0), (0, 1)], constant_values=1)
    leverages = weighted[:-1].clip(max=0.9999)
    return blocks, space, leverages, sample_rows, sample


def solve_ridge(problem: RidgeProblem, targets: np.ndarray) -> RidgeFit:
    """Fits targets [c, n], each output at the penalty of least leave-one-out error."""
    data, blocks, space, rows = problem.data, problem.blocks, problem.space, problem.sample_rows
    moments = space.project_moments(blocks.sum_products(targets * data.weights))
    variances = np.pad(
        space.variances + space.penalties[:, None], [(0, 0), (0, 1)], constant_values=1
    )
    sampled, gains = targets[:, rows], 1 / (space.count * variances)
    errors = [
        np.square((sampled - (moments * gain) @ problem.sample.T) / (1 - h)) @ data.weights[rows]
        for gain, h in zip(gains, problem.leverages[:, rows], strict=True)
    ]
    best = np.argmin(errors, axis=0)
    kernel, bias = space.export_head(moments * gains[best])
    fitted = blocks.join(blocks.scan(_compute_outputs, kernel, bias)[0])
    return RidgeFit(kernel, bias, targets - (targets - fitted) / (1 - problem.leverages[best]))


def export_head(
    problem: RidgeProblem, fit: RidgeFit, slope: np.ndarray, intercept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns slope [c] * fit + intercept [c] as a kernel [d, c] and bias on the given features."""
    data = problem.data
    kernel, bias = fit.kernel * slope[:, None], fit.bias * slope + intercept
    kernel, bias = scaling.unscale_head(data.scaling._replace(centre=data.centre), kernel, bias)
    return np.asarray(kernel), np.asarray(bias, kernel.dtype)


def _hash_targets(targets: np.ndarray) -> np.ndarray:
    """Labels [n] that equal targets share, by which copied rows are recognised."""
    keys = np.nan_to_num(targets) @ np.random.default_rng(0).random(targets.shape[1], np.float32)
    return (np.unique(keys, return_inverse=True)[1] % HASH_COUNT).astype(np.int32)


def _square(x: Array) -> Array:
    return x * x


def _compute_leverages(x: Array, space: spaces.Space) -> tuple[Array, None]:
    return spaces.compute_leverages(space, x), None


def _compute_outputs(x: Array, kernel: Array, bias: Array) -> tuple[Array, None]:
    return spaces.compute_logits(x, kernel, bias), None
