"""P-values for many candidates at once, with a family-wise correction."""

import numpy as np

PERMUTATION_COUNT = 4000


def compute_p_values(gains: np.ndarray) -> np.ndarray:
    """Tests the sum of each column of gains [rows, tests] by a sign-flip permutation test.

    All columns get the same signs (the maximum statistic of Westfall and Young, 1993), so
    correlated tests, such as adjacent penalties, are not corrected for twice.

    Examples:
        >>> better = np.where(np.arange(200) < 150, 1.0, -1.0)
        >>> [bool(p < 0.01) for p in compute_p_values(np.stack([better, -better], 1))]
        [True, False]
    """
    gains = gains[gains.any(axis=1)].astype(np.float32)
    gains /= np.linalg.norm(gains, axis=0) + np.float32(1e-30)
    rng, sums = np.random.default_rng(0), np.zeros((PERMUTATION_COUNT, gains.shape[1]))
    for start in range(0, len(gains), 2048):
        block = gains[start : start + 2048]
        packed = rng.integers(256, size=(PERMUTATION_COUNT // 8, len(block)), dtype=np.uint8)
        sums += 2 * (np.unpackbits(packed, axis=0).astype(np.float32) @ block) - block.sum(axis=0)
    ranks = np.searchsorted(np.sort(sums.max(axis=1)), gains.sum(axis=0) - 1e-4)
    return 1 - ranks / (1 + PERMUTATION_COUNT)


def compute_ratio_p_values(gains: np.ndarray) -> np.ndarray:
    """Tests each candidate's gain [tests] in the log-likelihood of all rows.

    Under the baseline's probabilities a likelihood ratio has the mean 1, as has the mean of
    several. By Markov's inequality it reaches 1 / p with a probability of at most p. Where a few
    rows decide, this has more power than their signs.

    Examples:
        >>> compute_ratio_p_values(np.log([100.0, 100.0, 1e-9, 1e-9])).round(2).tolist()
        [0.02, 0.02, 1.0, 1.0]
    """
    ratios = np.exp(gains.clip(-50, 50))
    return (1 / np.minimum.outer(ratios, ratios).mean(axis=1)).clip(1 / (1 + PERMUTATION_COUNT), 1)
