"""Stratified random sampling with unequal probabilities."""

from collections.abc import Sequence

import numpy as np

RANK_OFFSET = 0.1


def weigh_by_rank(quality: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Returns 1 / (the quantile of `quality` [n] + `RANK_OFFSET`) where `is_open`, and else 0."""
    ranked = np.sort(quality[is_open & (quality > 0)])
    quantiles = np.where(quality > 0, ranked.searchsorted(quality) / max(len(ranked), 1), 0.5)
    return is_open / (quantiles + RANK_OFFSET)


def draw_systematic_sample(
    weights: np.ndarray, keys: Sequence[np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws up to `count` distinct indices with probabilities proportional to `weights` [n].

    The rows are sorted by `keys`, and taken at even steps of their cumulative weight (Madow, 1949),
    so every range of the keys gets its proportion. The result is in a random order.
    """
    order = np.lexsort(keys[::-1])
    order = order[weights[order] > 0]
    if count >= len(order):
        return rng.permutation(order)
    # The k heaviest rows are certain, for the least k that leaves no probability above 1.
    descending = np.sort(weights[order].astype(float))[::-1]
    scales = (count - np.arange(count)) / descending[::-1].cumsum()[::-1][:count]
    scale = scales[np.argmax(scales * descending[:count] <= 1)] if count else 0
    bounds = np.minimum(scale * weights[order], 1).cumsum()
    steps = np.searchsorted(bounds, np.arange(count) + rng.uniform(1e-6, 1 - 1e-6))
    return rng.permutation(order[steps])
