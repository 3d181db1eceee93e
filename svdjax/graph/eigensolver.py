"""The largest eigenpairs of a symmetric matrix, by Chebyshev-filtered subspace iteration.

A block of b > r vectors follows the recurrence Y' = (2 / cut) A Y - Y_previous, which keeps
eigenvalues inside [-cut, cut] bounded and lets the others grow exponentially. Between passes the
block is replaced by its Ritz vectors. Y_previous gets the same change of basis, so the recurrence
never restarts and a pass may be as short as rounding demands. A block, unlike a Lanczos vector,
finds every copy of a repeated eigenvalue, and its work is all matrix-matrix products.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_PASS = 40  # Products between two Rayleigh-Ritz steps.
TIE_CHECK_PRODUCTS = 100  # Products after which ties of opposite sign are looked for.
STAGE_ROWS = 32768  # Rows in one stage of an inner product.
MAX_IDLE = 30  # Passes close to the tolerance without progress, after which rounding limits it.
MIN_GAP = 2e-4  # How far `cut` stays below the r-th value, should a tie fill the block.


class LowRank(NamedTuple):
    """A_r = vectors diag(values) vectors^T, kept in factors.

    Attributes:
        values: The eigenvalues with their signs, by descending magnitude, shape [r].
        vectors: Orthonormal eigenvectors as columns, shape [n, r].
        residuals: ||A v - value v|| of each pair, shape [r]. A has an eigenvalue that close.
        converged: Whether every residual met the tolerance.
    """

    values: jax.Array
    vectors: jax.Array
    residuals: jax.Array
    converged: jax.Array


class _Block(NamedTuple):
    vectors: jax.Array  # V, [n, b]
    image: jax.Array  # A V
    previous: jax.Array  # The recurrence's term before V.
    values: jax.Array
    residuals: jax.Array
    mixed: jax.Array  # Columns that blend the eigenvectors of some +s and -s.
    orthonormal: jax.Array
    products: jax.Array
    best: jax.Array  # The lowest excess of a residual over its tolerance so far.
    idle: jax.Array  # Passes since it fell.


@functools.partial(jax.jit, static_argnames="rank")
def compute_top_eigenpairs(matrix: Any, rank: int, tolerance: float, max_products: int) -> LowRank:
    """The `rank` eigenpairs of largest magnitude of a symmetric `matrix` that supports `@`."""
    n = matrix.shape[0]
    # Extra columns speed up convergence, but on a huge graph memory matters more.
    extra_columns = rank // 4 + 12 if n < 1 << 18 else max(rank // 4, 8)
    width = (rank + extra_columns + 7) // 8 * 8
    with jax.default_matmul_precision("highest"):
        if n <= 3 * width:  # The three blocks of the iteration would be larger than the matrix.
            return _compute_dense_eigenpairs(matrix @ jnp.eye(n, dtype=matrix.dtype), rank)
        return _iterate(matrix, rank, width, tolerance, max_products)


def compute_residual_tolerances(values: Any, tolerance: float) -> Any:
    """The largest residual with which each of these eigenvalues counts as found."""
    return tolerance * abs(values).clip(0.2 * abs(values).max())


def _compute_dense_eigenpairs(matrix: jax.Array, rank: int) -> LowRank:
    values, vectors = jnp.linalg.eigh(matrix)
    top = jnp.argsort(-jnp.abs(values))[:rank]
    values, vectors = values[top], vectors[:, top]
    residuals = _compute_column_norms(matrix @ vectors - vectors * values[None])
    return LowRank(values, vectors, residuals, jnp.isfinite(residuals).all())


def _iterate(matrix: Any, rank: int, width: int, tolerance: float, max_products: int) -> LowRank:
    allowed = functools.partial(compute_residual_tolerances, tolerance=tolerance)

    def measure_excess(block: _Block) -> jax.Array:
        """The worst ratio of a requested residual to its tolerance."""
        ratios = block.residuals / jnp.maximum(allowed(block.values), 1e-30)
        return ratios[_sort_by_magnitude(block)[:rank]].max()

    def should_continue(block: _Block) -> jax.Array:
        pending = ((measure_excess(block) > 1) | ~block.orthonormal) & (block.idle < MAX_IDLE)
        return pending & (block.products < max_products) & jnp.isfinite(block.values).all()

    def run_pass(block: _Block) -> _Block:
        current_excess = measure_excess(block)
        cut, pairs = _choose_filter(block, rank, current_excess)
        scale = 2 / cut

        def run_two_steps(
            _: int, terms: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            current, previous = terms
            previous = scale * (matrix @ current) - previous
            return scale * (matrix @ previous) - current, previous

        first = (scale * block.image - block.previous, block.vectors)
        current, previous = lax.fori_loop(0, pairs, run_two_steps, first)
        vectors, image, previous, values, orthonormal = _run_rayleigh_ritz(
            matrix, current, previous
        )

        # Where +s and -s tie across the block's edge, a column settles on a blend v of both.
        # Then A v + s v is an eigenvector, with residual ||A^2 v - s^2 v|| / ||A v + s v||.
        residuals = _compute_column_norms(image - vectors * values[None])
        sizes = jnp.hypot(values, residuals)
        unmixed = lax.cond(
            block.products > TIE_CHECK_PRODUCTS,
            lambda: _compute_column_norms(matrix @ image - vectors * sizes[None] ** 2),
            lambda: jnp.full_like(sizes, jnp.inf),
        )
        unmixed /= jnp.sqrt(2 * sizes * (sizes + jnp.abs(values)))
        mixed = (residuals > allowed(values)) & (unmixed < allowed(sizes))
        values = jnp.where(mixed, jnp.copysign(sizes, values), values)
        residuals = jnp.where(mixed, unmixed, residuals)
        products = block.products + 2 * pairs + 2
        idle = (block.idle + 1) * (block.best <= current_excess) * (current_excess < 30)
        progress = products, jnp.minimum(block.best, current_excess), idle
        return _Block(vectors, image, previous, values, residuals, mixed, orthonormal, *progress)

    key = jax.random.key(0, impl="rbg")  # Needs less scratch memory than the default generator.
    start = jax.random.uniform(key, (matrix.shape[0], width), matrix.dtype, -1, 1)
    start *= (3 / matrix.shape[0]) ** 0.5
    image = matrix @ start
    sizes = _compute_column_norms(image)
    guess = _Block(
        vectors=start,
        image=image,
        previous=jnp.zeros_like(start),
        values=sizes,
        residuals=sizes,
        mixed=jnp.zeros(width, bool),
        orthonormal=jnp.array(False),
        products=jnp.array(1),
        best=jnp.array(jnp.inf, sizes.dtype),
        idle=jnp.array(0),
    )
    block = lax.while_loop(should_continue, run_pass, guess)

    top = _sort_by_magnitude(block)[:rank]
    top = top[jnp.argsort(-jnp.abs(block.values[top]))]
    unmixed = block.image + block.vectors * block.values[None]
    vectors = jnp.where(block.mixed[None], unmixed, block.vectors)[:, top]
    converged = (measure_excess(block) <= 1) & block.orthonormal & jnp.isfinite(block.values).all()
    vectors /= _compute_column_norms(vectors)[None]
    return LowRank(block.values[top], vectors, block.residuals[top], converged)


def _choose_filter(block: _Block, rank: int, excess: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Chooses the next pass: the edge of the damped interval, and m for 2 m + 1 products."""
    eps = jnp.finfo(block.values.dtype).eps
    sizes = jnp.hypot(block.values, block.residuals)
    ordered = jnp.sort(sizes, descending=True)
    cut = jnp.minimum(ordered[-1], (1 - MIN_GAP) * ordered[rank - 1])
    cut = jnp.maximum(cut, 1e-4 * jnp.maximum(ordered[0], 1))
    growth = jnp.arccosh(jnp.maximum(sizes / cut, 1 + 1e-6))
    # A column's error shows in the others, and must not grow until it swamps them.
    errors = jnp.maximum(1e-3 * block.residuals / jnp.maximum(sizes, cut), eps)
    safe = (-jnp.log(errors) / growth).min()
    needed = jnp.log(2 * jnp.maximum(excess, 1)) / jnp.sort(growth, descending=True)[rank - 1]
    # Early estimates of the spectrum are too low, so passes lengthen gradually.
    steps = jnp.minimum(jnp.minimum(safe, needed + 2), jnp.minimum(block.products + 4, MAX_PASS))
    return cut, jnp.maximum((steps - 1) // 2, 0).astype(block.products.dtype)


def _run_rayleigh_ritz(matrix: Any, basis: jax.Array, previous: jax.Array) -> tuple[jax.Array, ...]:
    """Ritz vectors V of span(basis), A V, `previous` in their basis, values, and V^T V ~ I."""
    whiten, magnification = _compute_whitening(basis)
    usable = (magnification < 100).all()  # Not `max`, which may skip the NaN of a failed Cholesky.

    def factorize_householder(
        _: int, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        columns = jnp.linalg.qr(carry[0].reshape(basis.shape))[0]
        return columns.ravel(), _compute_whitening(columns)[0]

    # Householder QR copes with any basis but is slow. Skipping it is free in a loop of no or one
    # turn over a flat array; `lax.cond` would copy the block, and a matrix would be transposed.
    flat, whiten = lax.fori_loop(0, 1 - usable, factorize_householder, (basis.ravel(), whiten))
    basis = flat.reshape(basis.shape)
    image = matrix @ basis
    values, rotation = jnp.linalg.eigh(whiten.T @ _multiply_transposed(basis, image) @ whiten)
    change = whiten @ rotation
    orthonormal = ~usable | (magnification < 3).all()
    return basis @ change, image @ change, previous @ (usable * change), values, orthonormal


def _compute_whitening(basis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """W with basis @ W orthonormal, and entries whose square says how it magnifies rounding."""
    gram = _multiply_transposed(basis, basis)
    scales = lax.rsqrt(jnp.diag(gram))
    factor = jnp.linalg.cholesky(gram * jnp.outer(scales, scales))
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    inverse = jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T
    return scales[:, None] * inverse, jnp.abs(inverse)


def _multiply_transposed(left: jax.Array, right: jax.Array) -> jax.Array:
    """left^T right in stages, as one running sum of n like terms would lose too many digits."""
    stages = len(left) // STAGE_ROWS

    def add_stage(stage: jax.Array, total: jax.Array) -> jax.Array:
        one, other = (
            lax.dynamic_slice_in_dim(x, stage * STAGE_ROWS, STAGE_ROWS) for x in (left, right)
        )
        return total + one.T @ other

    remainder = left[stages * STAGE_ROWS :].T @ right[stages * STAGE_ROWS :]
    return lax.fori_loop(0, stages, add_stage, remainder) if stages else remainder


def _sort_by_magnitude(block: _Block) -> jax.Array:
    """Orders the columns by ||A v||, which a blend of +s and -s does not hide."""
    return jnp.argsort(-jnp.hypot(block.values, block.residuals))


def _compute_column_norms(columns: jax.Array) -> jax.Array:
    return jnp.linalg.norm(columns, axis=0)
