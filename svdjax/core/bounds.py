"""Perturbation bounds on a ridge head under label noise, and on its leading singular subspace."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.linalg import divide, mask_invalid, norm, round_to_power_of_two, svd
from svdjax.arrays.types import Array, ArrayLike
from svdjax.core import normal_equations
from svdjax.core.moments import Features
from svdjax.core.normal_equations import System
from svdjax.core.ridge import Penalty, solve_from_spectrum, validate_penalty
from svdjax.core.subspace import compute_singular_values, principal_angles


class PerturbationBounds(NamedTuple):
    """Sizes of dW = K^-1 X^T M in the Frobenius norm, with K = X^T X + lambda I.

    Attributes:
        paper: s_max(X) ||M|| / (eig_min(X^T X) + lambda).
        sharp: max_i s_i / (s_i^2 + lambda) ||M||, the least bound that knows only ||M||.
        rms: The root of the expected ||dW||^2 if entries flip independently. It is not a bound.
        weight_norm: ||W|| on the true labels.
        paper_informative: Whether `paper` is below `weight_norm`. If not, it is vacuous.
        sharp_informative: The same for `sharp`.
    """

    paper: jax.Array
    sharp: jax.Array
    rms: jax.Array
    weight_norm: jax.Array
    paper_informative: jax.Array
    sharp_informative: jax.Array


def perturbation_bounds(
    features: Features,
    labels: ArrayLike | None = None,
    *,
    penalty: ArrayLike,
    rate: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    num_classes: int | None = None,
) -> PerturbationBounds:
    """Bounds the change in `ridge` when the true labels G become Y = G + M.

    Given `noise`, the two bounds are guarantees. Given only `rate`, they use sqrt(p n c) for
    ||M||, which is the root of its expected square, so a particular draw may exceed them.
    A `vmap` over `penalty`, `rate` or `noise` shares one factorisation. It has first derivatives.

    Args:
        features: X [n, d], in memory, memory-mapped or row-sharded; or `Batches` or `Moments`.
        labels: The true labels, as class indices [n] or G [n, c].
        penalty: lambda >= 0.
        rate: p, the probability that an entry of G flips. By default ||M||^2 / (n c).
        noise: M [n, c], or just its Frobenius norm.
        num_classes: c, if it is not the largest index plus one. Traced indices need it.

    Examples:
        >>> bounds = perturbation_bounds(jnp.eye(2), jnp.array([0, 1]), penalty=1.0, rate=0.25)
        >>> round(float(bounds.sharp), 3), bool(bounds.sharp_informative)
        (0.5, True)
    """
    if rate is None and noise is None:
        raise ValueError("Give the flip probability as rate, or the label errors M as noise.")
    checked = validate_penalty(penalty, "penalty")
    rate = None if rate is None else checks.validate_range(rate, "rate", 0, 1)
    system = normal_equations.as_system(features, labels, num_classes)
    if noise is not None and np.ndim(noise) == 0:
        noise = checks.validate_range(noise, "noise", 0)
    elif noise is not None:
        matrix = checks.validate_matrix(noise, "noise", "[n, c]")
        shape = (np.shape(matrix if labels is None else labels)[0], len(system.label_mean))
        if matrix.shape != shape:
            raise ValueError(f"noise must have shape [n, c] = {shape}, but has {matrix.shape}.")
        noise = norm(matrix)
    return _compute_bounds(system, checked, rate, noise)


@jax.jit
def _compute_bounds(
    system: System, penalty: Penalty, rate: Array | None, noise: Array | None
) -> PerturbationBounds:
    n, (d, c), dtype = system.total, (len(system.mean), len(system.label_mean)), system.mean.dtype
    is_valid = (True if rate is None else (rate >= 0) & (rate <= 1)) & (noise is None or noise >= 0)
    if rate is None and noise is not None:
        rate = jnp.minimum(noise**2 / (n * c), 1)
    p = jnp.asarray(rate, dtype)
    size = jnp.asarray(jnp.sqrt(p * n * c) if noise is None else noise, dtype)
    spectrum = normal_equations.compute_spectrum(system)
    weights = solve_from_spectrum(spectrum, system, penalty)

    # The mean of M is p (1 - 2G), so the mean of dW is p (K^-1 X^T 1 - 2W).
    ones = system._replace(cross=0 * system.cross[:, :1], label_mean=jnp.ones(1, dtype))
    damping, unit = penalty.damping(system), round_to_power_of_two(spectrum.values[0])
    mean_shift = solve_from_spectrum(spectrum._replace(targets=spectrum.ones), ones, penalty)

    # The singular values take their gradient from v^T X^T X v. Each gain s / (s^2 + lambda) is
    # worked out in a unit of its own, since the squares may be out of range.
    zero_target = system._replace(cross=0 * system.cross[:, :1], label_mean=jnp.zeros(1, dtype))
    energy = -(
        spectrum.basis * normal_equations.compute_residual(zero_target, spectrum.basis, unit)
    ).sum(axis=0)
    change = divide(energy - jax.lax.stop_gradient(energy), 2 * spectrum.values / unit)
    values = spectrum.values + unit * change

    def compute_gain(top: jax.Array, bottom: jax.Array) -> jax.Array:
        gain_unit = round_to_power_of_two(jnp.maximum(bottom, damping))
        square = jnp.square(bottom / gain_unit) + penalty.compute_scaled_value(system, gain_unit)
        return jax.lax.optimization_barrier(top / gain_unit / square) / gain_unit / jnp.sqrt(n)

    gains = jnp.where(values > 0, compute_gain(values, jnp.where(values > 0, values, unit)), 0)
    paper = size * compute_gain(values[0], values[-1] if len(values) == d else 0 * values[0])
    parts = p * norm(mean_shift - 2 * weights), jnp.sqrt(p * (1 - p) * c) * norm(gains)
    sizes = jnp.stack([paper, size * gains.max(), norm(jnp.stack(parts)), norm(weights)])
    paper, sharp, rms, reference = mask_invalid(sizes, is_valid & jnp.isfinite(weights).all())
    return PerturbationBounds(paper, sharp, rms, reference, paper < reference, sharp < reference)


class AngleBound(NamedTuple):
    """Wedin's bound on the largest angle theta between two leading right singular subspaces.

    Attributes:
        bound: ||dW||_2 / gap, or inf if the gap is not positive.
        gap: s_k(W') - s_(k+1)(W).
        informative: Whether `bound` is below 1. If not, it is vacuous.
        actual: The measured sin(theta).
    """

    bound: jax.Array
    gap: jax.Array
    informative: jax.Array
    actual: jax.Array


def sin_theta_bound(
    weights: ArrayLike, other: ArrayLike, *, rank: int, perturbation: ArrayLike | None = None
) -> AngleBound:
    """Bounds and measures how far the leading `rank` right singular vectors turn from W to W'.

    The bound is sin(theta) <= ||W' - W||_2 / (s_k(W') - s_(k+1)(W)), by Wedin (1972).

    Args:
        weights: W [d, c], the head on true labels.
        other: W' [d, c], the head on noisy labels.
        rank: k, from 1 to min(d, c). Static.
        perturbation: A bound on ||W' - W||, such as `PerturbationBounds.paper`, to use in place
            of the measured spectral norm.

    Examples:
        >>> w = jnp.diag(jnp.array([3.0, 1.0]))
        >>> result = sin_theta_bound(w, w + 0.1, rank=1)
        >>> bool(result.informative), bool(result.actual <= result.bound)
        (True, True)
    """
    a, b = checks.validate_matrix(weights, "weights"), checks.validate_matrix(other, "other")
    if a.shape != b.shape:
        raise ValueError(f"weights {a.shape} and other {b.shape} must have the same shape.")
    if perturbation is not None:
        perturbation = checks.validate_range(perturbation, "perturbation", 0)
    return _compute_sin_theta(
        a, b, checks.validate_integer(rank, "rank", 1, min(a.shape)), perturbation
    )


@functools.partial(jax.jit, static_argnums=2)
def _compute_sin_theta(
    weights: jax.Array, other: jax.Array, rank: int, size: Array | None
) -> AngleBound:
    a, b = svd(weights, subspace=rank), svd(other, subspace=rank)
    size = compute_singular_values(other - weights)[0] if size is None else size
    gap = b.values[rank - 1] - jnp.append(a.values, 0 * a.values[0])[rank]
    bound = jnp.where(gap > 0, divide(size, gap), jnp.inf)
    bound = mask_invalid(bound, jnp.isfinite(gap) & (size >= 0))
    actual = jnp.sin(principal_angles(a.right[:, :rank], b.right[:, :rank])[0])
    return AngleBound(bound, gap, bound < 1, actual)


def paper_angle_bound(
    features: Features,
    labels: ArrayLike | None = None,
    *,
    penalty: ArrayLike,
    rate: ArrayLike,
    gap: ArrayLike,
    num_classes: int | None = None,
) -> jax.Array:
    """sin(theta) <= s_max(X) sqrt(n c p) / (gap (eig_min(X^T X) + lambda)), as the paper has it.

    It needs no noisy head. It puts the expected size of the label errors for their real one, so a
    particular draw may exceed it. At 1 or more it is vacuous.

    Args:
        features: X [n, d], as for `perturbation_bounds`.
        labels: The true labels, which give c.
        penalty: lambda >= 0.
        rate: p, the probability that an entry of the one-hot labels flips.
        gap: Between the singular values that are kept and the rest. At 0 the bound is inf.
        num_classes: c, if it is not the largest index plus one.

    Examples:
        >>> float(paper_angle_bound(jnp.eye(2), jnp.array([0, 1]), penalty=1.0, rate=0.25, gap=2.0))
        0.25
    """
    gap = checks.validate_range(gap, "gap", 0)
    options: dict[str, Any] = {"penalty": penalty, "rate": rate, "num_classes": num_classes}
    size = perturbation_bounds(features, labels, **options).paper
    return mask_invalid(
        jnp.where(gap > 0, divide(size, jnp.asarray(gap)), jnp.inf), (gap >= 0) & (size >= 0)
    )
