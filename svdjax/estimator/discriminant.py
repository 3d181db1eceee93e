"""Regularised linear discriminant analysis, as ridge regression followed by a [c, c] map."""

from typing import NamedTuple

from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.estimator.spaces import Space

BETWEEN_FRACTION = 0.9
"""How much of the between-class covariance is taken out of the total. All of it would leave a
singular within-class covariance wherever the classes are separable."""
MAX_LEVERAGE = 0.995
"""Bounds the leverage of a row with near duplicates, which is only estimated."""


class Discriminant(NamedTuple):
    """For each of k penalties, logits = mixing @ u + bias, where u is the ridge prediction.

    Attributes:
        head: [k, c, r + 1], the logits as a function of the coordinates.
        mixing: [k, c, c].
        prior: [c], the mean soft label.
    """

    head: Array
    mixing: Array
    prior: Array


def fit_discriminant(space: Space, moments: Array) -> Discriminant:
    """Solves for every penalty from the soft labels' moments [c, r + 1].

    With C the covariance of labels and coordinates, D the class prior as a diagonal matrix and
    R = C / (variances + penalty), Woodbury's identity gives the kernel (D - 0.9 R C^T)^-1 R.
    """
    xp, sizes = get_namespace(moments), get_namespace(moments).maximum(moments[:, -1], 0)
    count = sizes.sum()
    prior, smoothed = sizes / count, (sizes + 1) / count
    covariance = (moments[:, :-1] - prior[:, None] * moments[:, :-1].sum(axis=0)[None, :]) / count
    # A fold's classes can spread further than the covariance of all rows allows, unless scaled.
    covariance *= xp.sqrt(count / space.count)
    ridge = covariance[None] / (space.variances[None, None, :] + space.penalties[:, None, None])
    mixing = xp.linalg.inv(xp.diag(smoothed)[None] - BETWEEN_FRACTION * ridge @ covariance.T)
    kernel = mixing @ ridge
    bias = xp.log(smoothed)[None] - (kernel * covariance[None]).sum(axis=2) / (2 * smoothed[None])
    return Discriminant(xp.concatenate([kernel, bias[:, :, None]], axis=2), mixing, prior)


def compute_loo_logits(
    model: Discriminant, logits: Array, targets: Array, leverages: Array
) -> Array:
    """Logits [k, c, m] with each row's own target [c, m] removed from the ridge regression.

    The ridge prediction without row i is (u_i - h_i (t_i - prior)) / (1 - h_i), for leverages h.
    """
    h = leverages[:, None, :]
    own = model.mixing @ (targets - model.prior[:, None])
    own += model.head[:, :, -1:]
    own *= -h
    own += logits
    own *= 1 / (1 - h)
    return own
