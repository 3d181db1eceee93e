"""A bounded sample of labelled rows on the host, on which heads are evaluated."""

import dataclasses
import functools

import numpy as np

from svdjax import fit
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.rows import Rows

MAX_SAMPLE_ELEMENTS = 2**26
MIN_SAMPLE_ROWS = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """m rows whose labels exclude some classes but not all.

    Attributes:
        indices: [m], among all rows.
        features: [m, d], less `origin`.
        is_given: [m, c], whether a class is among a row's labels.
        origin: [d].
    """

    indices: np.ndarray
    features: np.ndarray
    is_given: np.ndarray
    origin: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_count(self) -> int:
        """c."""
        return self.is_given.shape[1]

    @functools.cached_property
    def label_distributions(self) -> np.ndarray:
        """[m, c], uniform over each row's labels."""
        return self.is_given / self.is_given.sum(axis=1, keepdims=True, dtype=np.float32)

    def get_loo_logits(self, artifacts: fit.FitArtifacts) -> np.ndarray:
        """Returns a fit's out-of-sample logits [m, c] for these training rows."""
        return np.log(artifacts.probabilities[:, self.indices]).T

    def compute_logits(self, weights: fit.HeadWeights) -> np.ndarray:
        """Returns a head's logits [m, c]."""
        (kernel, bias), x = weights, self.features
        return x @ kernel.astype(x.dtype) + (bias + self.origin @ kernel).astype(x.dtype)

    def is_correct(self, predicted: np.ndarray) -> np.ndarray:
        """Returns whether the classes [..., m] are among the rows' labels."""
        return self.is_given[np.arange(len(self)), predicted]

    def compute_chance_level(self, predicted: np.ndarray) -> float:
        """Returns the expected mean of `is_correct` if the classes [m] were shuffled."""
        return float(self.is_given.mean(axis=0)[predicted].mean())

    def is_above_chance(self, predicted: np.ndarray, z_score: float = 3) -> bool:
        """Returns whether the agreement exceeds the chance level by `z_score` standard errors."""
        level = self.compute_chance_level(predicted)
        standard_error = np.sqrt(level * (1 - level) / len(self))
        return bool(self.is_correct(predicted).mean() > level + z_score * standard_error)


def draw_sample(rows: Rows, max_logits: int) -> Sample:
    """Draws as many rows as have `max_logits` logits, deterministically."""
    size = min(max_logits // rows.num_classes, MAX_SAMPLE_ELEMENTS // rows.width)
    indices, features, labels = fit.sample_rows(rows, max(size, MIN_SAMPLE_ROWS))
    return Sample(indices, features, expand_labels(labels.T, rows.num_classes, bool).T, rows.origin)
