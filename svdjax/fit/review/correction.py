"""P(true class | all that was known of a row), learnt from the verified rows.

It is a Gaussian process on the logits, whose mean is the fit's own posterior. So a few rows change
little, and many can overrule the labels altogether. It conditions on everything by which rows are
chosen for review, so they need not be a random sample.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from svdjax.fit.review.cases import Cases

FOLDS = 5
MAX_RANK = 192
PRIOR_MEAN = np.array([1, 1, 0, 0], np.float32)
"""Of the weights on `Cases.compute_channels`."""
FREEING_ROWS = 100
"""Their prior variance grows to 1 at this many rows. It bears on every row at once, so with fewer,
one surprising answer could turn all the scores around."""
AMPLITUDES = (0.02, 0.05), (0.1, 1.0), (0.3, 5.0), (0.5, 25.0)
"""The variances of the two kernels that are tried. Cross-validation weighs them, and each must gain
a nat over the last, so that sampling error does not decide."""


class LogitCorrection(NamedTuple):
    """The logits of a row are its channels times `weights`, plus its kernels times the duals."""

    verified: Cases
    weights: np.ndarray  # [channels].
    duals: np.ndarray  # [1 + metrics, m, c]: of the confusion kernel, and of each feature kernel.
    out_of_fold: np.ndarray  # [m, c], each verified row's logits when its fold was left out.

    def compute_logits(self, cases: Cases) -> np.ndarray:
        """[k, c]."""
        total = np.tensordot(self.weights, cases.compute_channels(), 1)
        for kernel, dual in zip(_compute_kernels(cases, self.verified), self.duals, strict=True):
            total += kernel @ dual
        return total


def _compute_kernels(cases: Cases, other: Cases) -> list[np.ndarray]:
    metrics = range(len(cases.embeddings))
    return [
        cases.compute_confusion_kernel(other),
        *(cases.compute_feature_kernel(other, metric) for metric in metrics),
    ]


def fit_correction(cases: Cases, truth: np.ndarray) -> LogitCorrection:
    """Learns from verified rows and their true classes [m]."""
    spectra = []
    for kernel in _compute_kernels(cases, cases):
        values, vectors = np.linalg.eigh(kernel)
        retained = np.flatnonzero(values > 1e-3 * max(values[-1], 1) / len(values))[-MAX_RANK:]
        spectra.append((np.sqrt(values[retained]), vectors[:, retained]))
    channels, result, scores = cases.compute_channels(), [], []
    for metric in range(1, len(spectra)):
        for complexity, amplitudes in enumerate(AMPLITUDES):
            blocks = dict(zip((0, metric), np.sqrt(amplitudes, dtype=np.float32), strict=True))
            basis = [spectra[k][1] * spectra[k][0] * root for k, root in blocks.items()]
            weights, terms, out_of_fold = _fit_folds(channels, np.hstack(basis), truth)
            duals = np.zeros((len(spectra), *out_of_fold.shape), out_of_fold.dtype)
            for (k, root), own in zip(
                blocks.items(), np.split(terms, [basis[0].shape[1]]), strict=True
            ):
                duals[k] = spectra[k][1] * (root / spectra[k][0]) @ own
            result.append((weights, duals, out_of_fold))
            scores.append(
                scipy.special.log_softmax(out_of_fold, 1)[np.arange(len(truth)), truth].sum()
                - complexity
            )
            if complexity and scores[-1] < scores[-2] - 1:  # Larger ones would do worse still.
                break
    fractions = scipy.special.softmax(scores)
    return LogitCorrection(
        cases, *(np.tensordot(fractions, item, 1) for item in zip(*result, strict=True))
    )


def _fit_folds(
    channels: np.ndarray, basis: np.ndarray, truth: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The likeliest weights [e] and terms [k, c] on a basis [m, k], and cross-validated logits.

    Every fold and the whole are one problem, with logits [c, folds + 1, m].
    """
    (count, m, c), dtype, fold = channels.shape, basis.dtype, np.arange(len(truth)) % FOLDS
    counted = (np.arange(FOLDS + 1)[:, None] != fold[None, :]).astype(dtype)
    targets = (np.arange(c)[:, None] == truth[None, :])[:, None, :] * counted
    channels = np.ascontiguousarray(channels.transpose(2, 0, 1), dtype)
    # Steps are scaled by the curvature of uniform probabilities.
    term_scales = (1 + (basis * basis).sum(axis=0) / (2 * c)) ** -0.5
    variance = min(m / FREEING_ROWS, 1)
    weight_scales = (1 / variance + m * channels.var(axis=0).mean(axis=1) * min(c, 10) / 20) ** -0.5

    def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shifts, terms = np.split(point.astype(dtype), [(FOLDS + 1) * count])
        shifts = shifts.reshape(-1, count) * weight_scales
        terms = terms.reshape(c * (FOLDS + 1), -1) * term_scales
        logits = (terms @ basis.T).reshape(c, -1, m) + (PRIOR_MEAN + shifts) @ channels
        return shifts, terms, logits

    def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        shifts, terms, logits = unpack(point)
        logs = scipy.special.log_softmax(logits, axis=0)
        errors = np.exp(np.maximum(logs, -40)) * counted - targets
        value = (shifts**2).sum() / (2 * variance) + (terms**2).sum() / 2
        by_shift = (errors @ channels.transpose(0, 2, 1)).sum(axis=0) + shifts / variance
        by_term = errors.reshape(-1, m) @ basis + terms
        slopes = np.append(by_shift * weight_scales, by_term * term_scales)
        return float(value - np.vdot(logs, targets)), slopes.astype(np.float64)

    start = np.zeros((FOLDS + 1) * (count + c * basis.shape[1]))
    options = {"maxiter": 30, "ftol": 1e-3, "maxcor": 4}
    point = scipy.optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", options=options
    ).x
    shifts, terms, logits = unpack(point)
    full = terms.reshape(c, FOLDS + 1, -1)[:, -1].T
    return PRIOR_MEAN + shifts[-1], full, logits[:, fold, np.arange(m)].T
