"""Truncation and LIP (arXiv 2505.16159): keep a head's leading singular terms, refit the rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks, threads
from svdjax.arrays.batches import Batches
from svdjax.arrays.labels import is_in_range, multiply_labels
from svdjax.arrays.linalg import (
    SVD,
    add_with_error,
    divide,
    mask_invalid,
    matmul,
    multiply_transposed,
    round_to_power_of_two,
    svd,
)
from svdjax.arrays.rows import Block, Rows
from svdjax.arrays.types import ArrayLike
from svdjax.core.moments import Features, Moments

Sums = tuple[Any, ...]


def truncate(weights: ArrayLike, *, rank: int) -> jax.Array:
    """Keeps the `rank` largest terms of W = U S V^T, the closest such matrix (Eckart-Young).

    Args:
        weights: W [d, c].
        rank: k, from 0 to min(d, c). Static.

    Returns:
        W_k [d, c]. Its gradient exists unless s_k = s_(k+1).

    Examples:
        >>> truncate(jnp.diag(jnp.array([3.0, 1.0])), rank=1).tolist()
        [[3.0, 0.0], [0.0, 0.0]]
    """
    matrix = checks.validate_matrix(weights, "weights")
    return _split_terms(matrix, checks.validate_integer(rank, "rank", 0, min(matrix.shape)))[0]


def lip(
    weights: ArrayLike, features: Features, labels: ArrayLike | None = None, *, rank: int
) -> jax.Array:
    """The paper's LIP: W* = W_k + sum_(j>k) s_j* u_j v_j^T, s_j* = (X u_j).(Y v_j) / ||X u_j||^2.

    Each s_j* is the least-squares value for its term. It may be negative, and is taken as 0 where
    X u_j = 0. There is no bias term. The refitted values are on the scale of 0/1 targets, so this
    can harm a softmax head; `repair` checks before it changes anything.

    Args:
        weights: W [d, c].
        features: X [n, d], in memory, memory-mapped or row-sharded; or `Batches` or `Moments`.
        labels: Class indices [n], which are never expanded, or Y [n, c].
        rank: k, from 0 to min(d, c). Static.

    Returns:
        W* [d, c]. Its gradient in W exists unless s_k or a later value is tied with the next.

    Examples:
        >>> w = jnp.diag(jnp.array([3.0, 2.0]))
        >>> lip(w, jnp.eye(2), jnp.array([0, 1]), rank=1).diagonal().round().tolist()
        [3.0, 1.0]
    """
    matrix = checks.validate_matrix(weights, "weights")
    rank = checks.validate_integer(rank, "rank", 0, min(matrix.shape))
    data = _validate_data(matrix, features, labels)
    retained, tail = threads.run_with_blas_limit(
        matrix.size * min(matrix.shape), _split_terms, matrix, rank
    )
    return _combine_terms(retained, tail, _refit_singular_values(weights, tail, data))


class RankPath(NamedTuple):
    """Truncation and LIP at every rank, in factors. Entry k of each result belongs to rank k.

    Attributes:
        left: U [d, r], with r = min(d, c).
        values: The singular values [r].
        right: V [c, r].
        refitted: s* [r], which does not depend on the rank.
    """

    left: jax.Array
    values: jax.Array
    right: jax.Array
    refitted: jax.Array

    def truncated(self) -> "RankPath":
        """The path of plain truncation, whose tail is 0."""
        return self._replace(refitted=jnp.zeros_like(self.refitted))

    def head(self, rank: ArrayLike) -> jax.Array:
        """The head [d, c] at one rank, which may be traced."""
        return _compute_head(self, checks.validate_range(rank, "rank", 0, len(self.values)))

    def heads(self) -> jax.Array:
        """The heads of ranks 0 to r, [r + 1, d, c]."""
        return _accumulate_ranks(self.left, self)

    def scores(self, features: ArrayLike) -> jax.Array:
        """X W at ranks 0 to r, [r + 1, m, c], for features [m, d]."""
        x = checks.validate_matrix(features, "features", "[n, d]")
        _check_width(x.shape[1], (len(self.left), len(self.right)))
        return _accumulate_ranks(matmul(x, self.left), self)


def lip_path(weights: ArrayLike, features: Features, labels: ArrayLike | None = None) -> RankPath:
    """`lip` for every rank from one pass over the rows.

    Examples:
        >>> path = lip_path(jnp.diag(jnp.array([3.0, 2.0])), jnp.eye(2), jnp.array([0, 1]))
        >>> path.heads()[:, 0, 0].round().tolist()
        [1.0, 3.0, 3.0]
    """
    matrix = checks.validate_matrix(weights, "weights")
    return compute_rank_path(weights, _validate_data(matrix, features, labels))


def compute_rank_path(weights: ArrayLike, data: Rows | Moments) -> RankPath:
    """`lip_path` on rows that are already checked."""
    matrix = checks.validate_matrix(weights, "weights")
    factors = threads.run_with_blas_limit(matrix.size * min(matrix.shape), _split_terms, matrix, 0)[
        1
    ]
    return RankPath._make((*factors, _refit_singular_values(weights, factors, data)[:-1]))


def _check_width(width: int, shape: tuple[int, ...]) -> None:
    if width != shape[0]:
        raise ValueError(
            f"features has {width} columns but weights has shape {shape}. They must be [n, d] and "
            "[d, c]; is one of them transposed?"
        )


def _validate_data(weights: jax.Array, features: Features, given: Any) -> Rows | Moments:
    if isinstance(features, Moments):
        if given is not None or features.cross.shape != weights.shape:
            raise ValueError(
                f"Pass moments without labels and for the shape of weights, {weights.shape}; "
                f"these are for {features.cross.shape}."
            )
        return features
    if not isinstance(features, Batches) and np.ndim(features) == 2:
        _check_width(np.shape(features)[1], weights.shape)
    rows = Rows(features, given, num_classes=weights.shape[1])
    _check_width(rows.width, weights.shape)
    return rows


@functools.partial(jax.jit, static_argnums=1)
def _split_terms(weights: jax.Array, rank: int) -> tuple[jax.Array, SVD]:
    u, s, v = svd(weights, subspace=rank)
    tail = SVD(u[:, rank:], s[rank:], v[:, rank:])
    if rank == len(s):
        return mask_invalid(weights, jnp.isfinite(s).all()), tail
    # As a projection, W_k depends on the leading span alone and not on a basis for it.
    retained = matmul(matmul(weights, v[:, :rank]), v[:, :rank].T)
    return mask_invalid(retained, jnp.isfinite(s).all()), tail


def _refit_singular_values(weights: ArrayLike, tail: SVD, data: Rows | Moments) -> jax.Array:
    """s* for the terms of `tail`, then a last entry that is NaN if any input was bad."""
    if isinstance(data, Moments):
        return _refit_from_moments(tail, data)
    dtype = checks.get_working_dtype(tail.values.dtype, data.dtype)
    shift = np.zeros(len(tail.right))
    if data.origin.any() and not checks.is_traced(weights):
        shift = data.origin @ np.asarray(weights, np.float64)
    directions = _augment_directions(tail, data.origin.astype(dtype), shift.astype(dtype))
    zeros = np.zeros((2, len(tail.values) + 1), dtype)
    start = zeros[0], zeros, zeros
    is_large = data.arrays and data.in_memory and len(data.arrays[0]) * zeros.shape[1] > 2**22
    on_cpu = jax.default_backend() == "cpu" and not checks.is_traced(directions, data.arrays)
    if on_cpu and (data.on_host or is_large):
        # NumPy makes this thin product in pieces, with no copy of the rows and no large scratch.
        projected = data.project_rows(np.asarray(directions[0]))
        sums = projected.reduce_blocks(_add_projected_block, start, directions[1:])
    else:
        sums = data.reduce_blocks(_add_block, start, directions, split_blocks=False)
    data.check_result(sums[1])
    return _refit_from_sums(sums)


@jax.jit
def _augment_directions(tail: SVD, origin: jax.Array, scores: jax.Array) -> tuple[jax.Array, ...]:
    """U and V with one more column, and where the origin lies along U.

    The extra column of U is a fixed generic direction. It shows the size of X, against which
    X u_j counts as 0, and it meets any NaN, all without a pass of its own.
    """
    probe = np.random.default_rng(0).normal(size=(len(tail.left), 1))
    left = jnp.hstack([tail.left, (probe / np.linalg.norm(probe)).astype(origin.dtype)])
    right = jnp.pad(tail.right.astype(origin.dtype), ((0, 0), (0, 1)))
    # origin.u_j may cancel in float32. It equals (origin^T W) v_j / s_j, from the host's float64.
    values = jnp.pad(tail.values, (0, 1))
    has_cancellation = jnp.abs(scores).max() < 1e-2 * values * jnp.abs(origin).max()
    exact = divide(matmul(scores, right), values)
    shift = jnp.where(has_cancellation & scores.any(), exact, matmul(origin, left))
    return left, right, shift.at[-1].set(0)


@jax.jit
def _add_block(sums: Sums, block: Block, directions: tuple[jax.Array, ...]) -> Sums:
    z = matmul(block.features.astype(directions[0].dtype), directions[0])
    return _add_projected_block(sums, block._replace(features=z), directions[1:])


@jax.jit
def _add_projected_block(sums: Sums, block: Block, rest: tuple[jax.Array, ...]) -> Sums:
    """Adds a block of X U to the sums of (X u)(Y v) and (X u)^2, each in a unit of its own."""
    (old, total, compensation), (right, shift) = sums, rest
    z = block.features + shift[None, :]
    unit = jnp.maximum(old, round_to_power_of_two(jnp.abs(z).max(axis=0)))
    z /= unit[None, :]
    weighted = z * block.weights[:, None]
    with jax.default_matmul_precision("highest"):
        targets = multiply_labels(right.T, block.labels.T).T.astype(z.dtype)
    terms = jnp.stack([(weighted * targets).sum(0), (weighted * z).sum(0)])
    terms = mask_invalid(terms, is_in_range(block.labels, len(right)))
    ratio = jnp.stack([old / unit, jnp.square(old / unit)])
    return unit, *add_with_error(total * ratio, terms + compensation * ratio)


@jax.jit
def _refit_from_sums(sums: tuple[jax.Array, ...]) -> jax.Array:
    unit, (product, energy), _ = sums
    length = jnp.sqrt(energy) * unit
    is_nonzero = length > 32 * jnp.finfo(length.dtype).eps * length[-1]
    values = jax.lax.optimization_barrier(divide(product, energy, is_nonzero)) / unit
    return mask_invalid(values, jnp.isfinite(energy).all())


@jax.jit
def _refit_from_moments(tail: SVD, m: Moments) -> jax.Array:
    unit = round_to_power_of_two(jnp.maximum(m.scale, jnp.abs(m.mean)).max())
    u, mean = tail.left * (m.scale / unit)[:, None], matmul(m.mean / unit, tail.left)
    energy = (u * matmul(m.covariance, u)).sum(axis=0) + mean**2
    product = (multiply_transposed(u, m.cross) * tail.right.T).sum(1) + mean * matmul(
        m.label_mean, tail.right
    )
    eps, variance = jnp.finfo(energy.dtype).eps, jnp.diag(m.covariance)
    size = (variance * jnp.square(m.scale / unit) + jnp.square(m.mean / unit)).mean()
    floor = 8 * eps * matmul(variance, u * u) + (32 * eps) ** 2 * size
    values = jax.lax.optimization_barrier(divide(product, energy, energy > floor)) / unit
    return mask_invalid(jnp.pad(values, (0, 1)), jnp.isfinite(m.mean).all())


@jax.jit
def _combine_terms(retained: jax.Array, tail: SVD, refitted: jax.Array) -> jax.Array:
    return retained + matmul(tail.left * refitted[None, :-1], tail.right.T) + 0 * refitted[-1]


@jax.jit
def _compute_head(path: RankPath, rank: jax.Array) -> jax.Array:
    values = jnp.where(jnp.arange(len(path.values)) < rank, path.values, path.refitted)
    head = matmul(path.left * values[None, :], path.right.T)
    return mask_invalid(
        head, (rank >= 0) & (rank <= len(values)) & jnp.isfinite(path.refitted).all()
    )


def scan_ranks(
    left: jax.Array, path: RankPath, read: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """`read` of left diag(values at rank k) V^T, for k from 0 to r, each one outer product on."""

    def add_term(total: jax.Array, term: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        total += jnp.outer(term[0], term[1])
        return total, read(total)

    start = matmul(left * path.refitted[None, :], path.right.T)
    changes = left * (path.values - path.refitted)[None, :]
    terms = tuple(jnp.pad(factor.T, ((1, 0), (0, 0))) for factor in (changes, path.right))
    return jax.lax.scan(add_term, start, terms)[1]


_accumulate_ranks = jax.jit(functools.partial(scan_ranks, read=jnp.asarray))
