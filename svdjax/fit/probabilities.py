"""Other models' out-of-sample probabilities. They join the stack for the training rows only."""

from collections.abc import Sequence

import numpy as np

from svdjax.fit.training_set import TrainingSet

MAX_AGREEMENT = 0.995
IN_SAMPLE = (
    "The probabilities look in-sample: they agree with {agreement:.1%} of the labels{though}. A "
    "model hides the wrong labels that it trained on, so {outcome}. Use cross-validation."
)


def compute_log_probabilities(data: TrainingSet, models: Sequence[np.ndarray]) -> np.ndarray:
    """[p, c, n] from p matrices [n, c]. A 0 becomes half of the least value above 0."""
    floors = (np.clip(p.min(where=p > 0, initial=1) / 2, 1e-12, 0.01) for p in models)
    retained = [
        np.maximum(p.T[data.classes], floor) for p, floor in zip(models, floors, strict=True)
    ]
    return np.log(np.stack(retained), dtype=data.dtype)


def describe_leakage(data: TrainingSet, p: np.ndarray, noise_rate: float | None) -> str | None:
    """A warning if probabilities [n, c] agree with more labels than can be right, or nearly all.

    `noise_rate` is what the features show, if there are features.
    """
    best, labels, total = p[:, data.classes].argmax(axis=1), data.labels, data.weights.sum()
    hits = best == labels if labels.ndim == 1 else labels[best, np.arange(len(best))]
    agreement = data.weights @ hits / total
    outcome = "few can be found" if noise_rate is None else "they were left out"
    if noise_rate is not None and agreement > 1 - noise_rate + 1 / np.sqrt(total):
        though = f", though the features show {noise_rate:.1%} of those to be wrong"
        return IN_SAMPLE.format(agreement=agreement, though=though, outcome=outcome)
    if agreement > MAX_AGREEMENT and total * (1 - MAX_AGREEMENT) >= 1:
        return IN_SAMPLE.format(agreement=agreement, though="", outcome=outcome)
    return None
