"""The rule of Entezari et al. (WSDM 2020) for the rank, from a power law fitted to the degrees."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import zeta
from jax.typing import ArrayLike

from svdjax.arrays.checks import is_traced, validate_integer
from svdjax.graph.edges import Matrix, simple_graph
from svdjax.graph.truncation import low_rank


def power_law_exponent(degrees: ArrayLike, *, d_min: int = 2) -> jax.Array:
    """Fits Pr(degree = d) ~ d^-a by a = 1 + |D| / sum_(d in D) log(d / (d_min - 1/2)).

    Args:
        degrees: Shape [n]. D holds those of at least `d_min`.
        d_min: Where the power law begins, which need not be the smallest degree.

    Returns:
        The scalar a > 1. Under a trace it is NaN if D is empty.

    Examples:
        >>> round(float(power_law_exponent(jnp.array([1, 3, 3]))), 3)  # 1 + 1 / log 2
        2.443
    """
    return _estimate_exponent(_validate_degrees(degrees, d_min), d_min)


def degree_tail_probability(
    degrees: ArrayLike, threshold: ArrayLike, *, d_min: int = 2
) -> jax.Array:
    """The fitted power law's probability of a degree of at least t, with zeta the Hurwitz function:

        (zeta(a, t) - zeta(a, d_max + 1)) / (zeta(a, d_min) - zeta(a, d_max + 1)), within [0, 1].

    This is a model of the degrees, and can be far from the fraction of nodes that reach t.

    Args:
        degrees: Shape [n]; they give a (`power_law_exponent`) and d_max.
        threshold: t, of any shape. The rule for the rank uses s_r^2.
        d_min: Where the power law begins.

    Returns:
        Probabilities in the shape of `threshold`.

    Examples:
        >>> degree_tail_probability(jnp.array([2, 3, 9]), jnp.array([1.0, 10.0])).tolist()
        [1.0, 0.0]
    """
    return _compute_tail_probability(
        _validate_degrees(degrees, d_min), jnp.asarray(threshold, float), d_min
    )


def protected_degree(values: ArrayLike) -> jax.Array:
    """s_r^2 - 2: an attack on a node of lower degree is expected to fall below a cut at rank r.

    This is an estimate from a star-shaped model of the attack, not a guarantee.

    Args:
        values: The r kept eigenvalues or singular values, shape [r], in any order.

    Examples:
        >>> float(protected_degree(jnp.array([5.0, -3.0])))
        7.0
    """
    return jnp.square(jnp.asarray(values)).min() - 2


def rank_by_degree_tail(
    adjacency: Matrix, *, tau: float, d_min: int = 2, max_rank: int = 1024
) -> int:
    """The largest rank r with `degree_tail_probability(degrees, s_r^2)` below `tau`.

    The spectrum is computed in doubling lengths, until it passes the answer.

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        tau: The accepted probability of a degree too high to be protected, between 0 and 1.
        d_min: Where the power law begins.
        max_rank: The most eigenvalues to compute. An answer that large is an error.

    Examples:
        >>> star = np.zeros((9, 9))
        >>> star[0] = 1  # The singular values are sqrt(8), sqrt(8), 0, ...
        >>> rank_by_degree_tail(star, tau=0.5)
        2
    """
    if not 0 < tau < 1:
        raise ValueError(f"tau must lie strictly between 0 and 1, got {tau}.")
    validate_integer(max_rank, "max_rank", 1)
    graph = simple_graph(adjacency)
    degrees = np.diff(graph.indptr)

    def compute_tail(squares: ArrayLike) -> np.ndarray:
        return np.asarray(degree_tail_probability(degrees, squares, d_min=d_min))

    # A hub of degree d brings singular values near sqrt(d), so the hubs suggest where to begin.
    hubs = int((compute_tail(degrees) < tau).sum())
    limit = min(max_rank, len(degrees) - 1)
    length = min(max(16, (1 << hubs.bit_length()) // 4), limit)
    while True:
        probabilities = compute_tail(low_rank(graph, rank=length).values ** 2)
        rank = int((probabilities < tau).sum())
        if rank == 0:
            raise ValueError(
                f"No rank meets tau={tau}: rank 1 has the tail probability {probabilities[0]:.3g}."
            )
        if rank < length or length == len(degrees) - 1:
            return rank
        if length == limit:
            raise ValueError(
                f"tau={tau} allows a rank of max_rank={max_rank} or more. "
                "Lower tau or raise max_rank."
            )
        length = min(2 * length, limit)


def _validate_degrees(degrees: ArrayLike, d_min: int) -> jax.Array:
    if np.ndim(degrees) != 1:
        raise ValueError(f"degrees must have shape [n], got {np.shape(degrees)}.")
    if not is_traced(degrees) and not is_traced(d_min):
        validate_integer(d_min, "d_min", 1)
        given = np.asarray(degrees)
        if not (np.isfinite(given) & (given >= 0)).all():
            raise ValueError("degrees contains NaN, infinite or negative values.")
        if not (given >= d_min).any():
            raise ValueError(
                f"No node has a degree of d_min={d_min} or more to fit a power law to."
            )
    return jnp.asarray(degrees, float)


@jax.jit
def _estimate_exponent(degrees: jax.Array, d_min: int) -> jax.Array:
    return 1 + 1 / jnp.log(degrees / (d_min - 0.5)).mean(where=~(degrees < d_min))


@jax.jit
def _compute_tail_probability(degrees: jax.Array, threshold: jax.Array, d_min: int) -> jax.Array:
    beyond = degrees.max() + 1
    points = jnp.append(threshold, jnp.array([d_min, beyond]))
    sums = zeta(_estimate_exponent(degrees, d_min), jnp.clip(points, d_min, beyond))
    return jnp.clip((sums[:-2] - sums[-1]) / (sums[-2] - sums[-1]), 0, 1).reshape(threshold.shape)
