"""The fraction of wrong labels with an interval, from verified rows that need not be random.

The probability that a label is wrong is a smooth function of two scores: how suspect the row was
before any review, and how suspect it is after. Where no row like it was verified, that function is
free, so checking only the worst rows leaves the interval wide.
"""

import numpy as np
import scipy.special

KNOTS = np.linspace(0, 1, 6)
SPREAD = 1.5
"""How far, in log odds, the truth may stray from the corrected score over each of the two."""
GROUPS = 24
DRAWS = 2000


def estimate_noise_rate(
    before: np.ndarray,
    after: np.ndarray,
    weights: np.ndarray,
    is_verified: np.ndarray,
    wrong: np.ndarray,
    seed: int = 0,
) -> tuple[float, float, float]:
    """The fraction of wrong labels, and its 90% interval.

    Args:
        before: [n], each labelled row's `label_quality` before any review.
        after: [n], the probability that its label is right, from the other verified rows.
        weights: [n].
        is_verified: [n], whether it was verified.
        wrong: [n], whether it was found wrong.
        seed: Of the draws from the posterior.
    """
    odds = -scipy.special.logit(after.astype(float).clip(0.005, 0.995))
    ranks = [_compute_ranks(item) for item in (before, after)]

    def build_basis(odds: np.ndarray, *ranks: np.ndarray) -> np.ndarray:
        basis_functions = [
            np.exp(-(((rank[:, None] - KNOTS) / KNOTS[1]) ** 2) / 2) for rank in ranks
        ]
        basis_functions = [
            SPREAD * item / np.linalg.norm(item, axis=1, keepdims=True) for item in basis_functions
        ]
        return np.column_stack([0.3 * odds, *basis_functions])

    x, y = build_basis(odds[is_verified], *(r[is_verified] for r in ranks)), wrong[is_verified]
    point = np.zeros(x.shape[1])
    for _ in range(25):
        p = scipy.special.expit(odds[is_verified] + x @ point)
        precision = (x.T * p * (1 - p)) @ x + np.eye(len(point))
        step = np.linalg.solve(precision, x.T @ (y - p) - point)
        point += step / max(np.abs(step).max(), 1)

    # The other rows, in groups of like ranks.
    remainder, (first, second) = ~is_verified, ((rank * GROUPS).astype(int) for rank in ranks)
    group = np.unique((first * GROUPS + second)[remainder], return_inverse=True)[1]
    mass, squares = (np.bincount(group, weights[remainder] ** power) for power in (1, 2))
    means = [np.bincount(group, a[remainder]) / np.bincount(group) for a in (odds, *ranks)]
    rng = np.random.default_rng(seed)
    draws = rng.multivariate_normal(point, np.linalg.inv(precision), DRAWS, method="cholesky")
    p = scipy.special.expit(means[0] + draws @ build_basis(*means).T)
    sampling_error = rng.standard_normal(DRAWS) * np.sqrt(p * (1 - p) @ squares)
    rates = (
        (p @ mass + sampling_error).clip(0, mass.sum()) + weights @ (is_verified & wrong)
    ) / weights.sum()
    middle, low, high = np.quantile(rates, [0.5, 0.05, 0.95])
    return float(middle), float(low), float(high)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """With ties counted half. SciPy's ranks would cost every fit a slow import."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2 / len(values)
