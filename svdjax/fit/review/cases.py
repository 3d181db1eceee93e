"""What is known of a row before anyone verifies it, and how alike two rows are in that."""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import Array
from svdjax.estimator import spaces, transition
from svdjax.estimator.operations import normalize
from svdjax.estimator.result import Result
from svdjax.fit.program import Program
from svdjax.fit.training_set import TrainingSet

EMBEDDING_WIDTH = 128
"""The leading directions of the features that verified rows can learn from."""
HIDDEN_NOISE = 0.1
"""The fraction of labels that are first taken to be wrong beyond what they show themselves."""
MAX_UNIT_RATIO = 2.0
"""Columns whose units differ by less than this factor look the same scaled or not."""
MAX_CASES, MAX_LOGITS = 2048, 2**21


class Cases(NamedTuple):
    """m rows.

    Attributes:
        p: [m, c], the probabilities of the classes from features alone.
        likelihood: [m, c], of the row's labels, scaled to sum to 1.
        labels: [m, c], spread evenly over those given.
        embeddings: [m, r] of length 1, for each metric on the features.
    """

    p: np.ndarray
    likelihood: np.ndarray
    labels: np.ndarray
    embeddings: tuple[np.ndarray, ...]

    def compute_channels(self) -> np.ndarray:
        """[4, m, c]. The sum of the first two is the log posterior before any row is verified."""
        c, support = self.p.shape[1], (self.p * (self.labels > 0)).sum(axis=1, keepdims=True)
        logs = np.log((1 - HIDDEN_NOISE) * self.likelihood + HIDDEN_NOISE / c)
        return np.stack([np.log(self.p + 1e-3 / c), logs, self.labels * (support - 0.5), self.p])

    def compute_confusion_kernel(self, other: "Cases") -> np.ndarray:
        """[m, k], for errors that follow the given label or the predicted class."""
        return 1 + self.labels @ other.labels.T + self.p @ other.p.T

    def compute_feature_kernel(self, other: "Cases", metric: int) -> np.ndarray:
        """[m, k], for instance-dependent errors, which differ somewhat for each label."""
        similarities = self.embeddings[metric] @ other.embeddings[metric].T
        return similarities * (1 + self.labels @ other.labels.T / 2)


def get_max_cases(data: TrainingSet) -> int:
    """How many rows may be described at once."""
    return int(np.clip(MAX_LOGITS // len(data.classes), 256, MAX_CASES))


def build_cases(
    program: Program, found: Result, rows: np.ndarray, p: np.ndarray, embeddings: tuple
) -> Cases:
    """For rows [m] with out-of-sample probabilities [c, m] and `embed_rows`."""
    data, noise = program.data, backend.map_tree(np.asarray, found.state.noise)
    matrix, labels = transition.build_transition(noise), program.labels[..., rows]
    likelihood = np.asarray(transition.compute_likelihood(labels, matrix, noise.frequencies))
    given = expand_labels(data.labels[..., rows], len(p), p.dtype).astype(p.dtype)
    embeddings = tuple(np.asarray(item).T for item in embeddings)
    return Cases(p.T, normalize(likelihood).T, normalize(given).T, embeddings)


def build_metrics(data: TrainingSet) -> tuple[tuple[spaces.Space, np.ndarray], ...]:
    """A space and column units [d] for the scaled features, and perhaps for their own units.

    The units of a reduced embedding say which directions are strong, and a table's do not.
    Verified rows can tell, so the second metric is built only beside them.
    """
    units = np.nan_to_num(np.asarray(data.scaling.unit), posinf=0)
    units, metrics = units / np.median(data.scaling.unit), [(data.dense_space, 1 + 0 * units)]
    if data.side.verified is not None and units.max() > MAX_UNIT_RATIO * np.median(units) > 0:
        x = np.asarray(data.blocks.take(data.draw_sample(MAX_CASES))) * units
        space = spaces.fit_array_space(x, np.ones(len(x), x.dtype), np.zeros((0, 2), x.dtype))
        metrics.append((space, units))
    return tuple(metrics)


@backend.jit_if_jax
def embed_rows(x: Array, metrics: tuple) -> tuple[Array, ...]:
    """[r, m] of length 1 for scaled features [m, d]. Directions count by their variance."""
    xp, embeddings = get_namespace(x, metrics), []
    for space, units in metrics:
        spreads = xp.sqrt(space.variances[:EMBEDDING_WIDTH])
        basis = space.basis[:, : len(spreads)].T * spreads[:, None]
        z = spaces.compute_logits(x, basis * units[None, :], -basis @ space.mean)
        embeddings.append(z / (xp.linalg.norm(z, axis=0, keepdims=True) + 1e-12))
    return tuple(embeddings)
