"""The heads of multi-label classification and of regression, and what their fits share."""

import dataclasses
import sys
from typing import Any, ClassVar

import numpy as np
import scipy.special

from svdjax.arrays import backend, checks, lazy
from svdjax.arrays.types import Array
from svdjax.fit.head import Head
from svdjax.fit.review.sampling import draw_systematic_sample, weigh_by_rank


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class MultilabelHead(Head):
    """A logistic model for each tag. `classes` lists the tags."""

    task: ClassVar[str] = "multilabel"

    def predict(self, features: Array) -> Array:
        """Returns whether each row has each tag, [n, c]."""
        return self._map_logits(features, lambda logits: logits > 0)

    def predict_proba(self, features: Array) -> Array:
        """Returns the probability [n, c] of each tag."""
        is_host = backend.get_namespace(features, self.kernel) is np
        return self._map_logits(features, scipy.special.expit if is_host else lazy.jax.nn.sigmoid)


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class RegressionHead(Head):
    """A linear model for each target. `classes` lists the targets."""

    task: ClassVar[str] = "regression"

    def predict(self, features: Array) -> Array:
        """Returns the targets [n, c], or [n] if there is one."""
        outputs = self.logits(features)
        return outputs[..., 0] if len(self.bias) == 1 else outputs

    def predict_proba(self, features: Array) -> Array:
        """Raises, since there are no classes."""
        raise ValueError("A regression head has no probabilities. Call predict.")


HEAD_TYPES = {head_type.task: head_type for head_type in (MultilabelHead, RegressionHead)}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TaskFit(Head):
    """A head, and what was learnt about each row's labels.

    Attributes:
        label_quality: [n], a ranking of the rows by how likely all their labels are correct.
        is_issue: [n], whether the noise model finds them more likely wrong than right.
        is_suspect: [n], those and the other rows that are worth a review.
        is_verified: [n].
        given_label: [n, c], the labels as given, with NaN for a row that has none.
        alternative_label: [n, c], the leave-one-out prediction.
        suggested_label: [n, c], the verified labels; else the given ones, with issues corrected.
    """

    label_quality: np.ndarray
    is_issue: np.ndarray
    is_suspect: np.ndarray
    is_verified: np.ndarray
    given_label: np.ndarray
    alternative_label: np.ndarray
    suggested_label: np.ndarray

    @property
    def head(self) -> Head:
        """Only what predicts, with nothing about the training rows."""
        return HEAD_TYPES[self.task](self.kernel, self.bias, None, self.names, self.encoding)

    def rank_rows(self, top: int | None = None) -> np.ndarray:
        """Returns the indices of the suspect rows, or of the `top` worst, with the worst first."""
        order = np.lexsort((self.label_quality, ~self.is_suspect))
        return order[: self.is_suspect.sum() if top is None else top]

    def to_review(self, k: int, *, seed: int = 0) -> np.ndarray:
        """Selects k rows to verify next: a random sample that favours suspect ones."""
        k = checks.validate_integer(k, "k", 0, sys.maxsize)
        rng = np.random.default_rng([seed, int(self.is_verified.sum())])
        weights = weigh_by_rank(self.label_quality, ~self.is_verified)
        return draw_systematic_sample(weights, [self.label_quality], k, rng)

    def to_dict(self) -> dict[str, Any]:
        """Returns the summary as plain data."""
        masks = {"issues": self.is_issue, "suspects": self.is_suspect, "verified": self.is_verified}
        sizes = {"task": self.task, "rows": len(self.is_issue), "outputs_per_row": len(self.bias)}
        return sizes | {name: int(mask.sum()) for name, mask in masks.items()}

    def __str__(self) -> str:
        return (
            "A {task} head, fitted to {rows:,} rows. {suspects:,} are suspect, {issues:,} of them "
            "strongly. Errors that similar rows share do not show."
        ).format(**self.to_dict())
