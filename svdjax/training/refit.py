"""LIP with the head's own loss in place of the squared error."""

import functools

import jax
import jax.numpy as jnp
import optax

from svdjax import losses
from svdjax.arrays import checks
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.linalg import divide, mask_invalid, matmul, svd
from svdjax.arrays.types import ArrayLike


def refit_singular_values(
    weights: ArrayLike,
    features: ArrayLike,
    labels: ArrayLike,
    *,
    rank: ArrayLike,
    loss: losses.Loss = losses.partial_label_cross_entropy,
    bias: ArrayLike | None = None,
    num_steps: int = 20,
) -> jax.Array:
    """Minimises mean loss(X W* + b, labels) over the s_j in W* = W_k + sum_(j>k) s_j u_j v_j^T.

    With the squared error this is `svdjax.lip` (arXiv 2505.16159), whose values are on the scale of
    0/1 targets and not of a softmax head's logits. L-BFGS starts from s_j = 0. If the head can fit
    every label, no minimum exists and `num_steps` limits the values. It has no gradient.

    Args:
        weights: W [d, c].
        features: X [n, d].
        labels: Class indices [n] or a matrix [n, c], as `loss` takes them.
        rank: k, from 0 to min(d, c). It may be traced, so `jax.vmap` sweeps it.
        loss: Of logits [n, c] and `labels`. For class indices the default is the cross-entropy.
        bias: b [c], which is held fixed.
        num_steps: Of L-BFGS. Static.

    Returns:
        W* [d, c].

    Examples:
        >>> x, labels = jnp.tile(jnp.array([[0.0, 1.0]]), (4, 1)), jnp.array([1, 1, 1, 0])
        >>> refitted = refit_singular_values(jnp.diag(jnp.array([3.0, 2.0])), x, labels, rank=1)
        >>> round(float(jnp.exp(refitted[1, 1])), 2)  # The labels' odds.
        3.0
    """
    matrix = checks.validate_matrix(weights, "weights")
    x = checks.validate_matrix(features, "features", "[n, d]")
    width, class_count = matrix.shape
    if x.shape[1] != width:
        raise ValueError(f"features must have shape [n, {width}] for weights, got {x.shape}.")
    y, _ = validate_labels(labels, num_classes=class_count, rows=len(x))
    offset = jnp.zeros(class_count, x.dtype) if bias is None else jnp.asarray(bias)
    if offset.shape != (class_count,):
        raise ValueError(f"bias must have shape ({class_count},), got {offset.shape}.")
    checked_rank = checks.validate_range(rank, "rank", 0, min(matrix.shape))
    arrays = jax.lax.stop_gradient((matrix, x, y, offset, checked_rank))
    return _refit_tail(*arrays, loss, checks.validate_integer(num_steps, "num_steps", 1))


@functools.partial(jax.jit, static_argnums=(5, 6))
def _refit_tail(
    weights: jax.Array,
    x: jax.Array,
    labels: jax.Array,
    bias: jax.Array,
    rank: jax.Array,
    loss: losses.Loss,
    num_steps: int,
) -> jax.Array:
    left, values, right = svd(weights)
    projected, is_kept = matmul(x, left), jnp.arange(len(values)) < rank
    # Measuring s_j in units of 1 / rms(X u_j) makes the squared error's Hessian the identity.
    rms = jnp.sqrt(jnp.square(projected).mean(axis=0))
    unit = divide(1, rms, rms > 32 * jnp.finfo(rms.dtype).eps * rms.max())

    def build_right_factor(tail: jax.Array) -> jax.Array:
        return jnp.where(is_kept, values, tail * unit)[:, None] * right.T

    def compute_objective(tail: jax.Array) -> jax.Array:
        return loss(matmul(projected, build_right_factor(tail)) + bias[None], labels).mean()

    linesearch = optax.scale_by_backtracking_linesearch(8, decrease_factor=0.4, store_grad=False)
    optimizer = optax.lbfgs(linesearch=linesearch)

    def run_step(_: int, carry: tuple[jax.Array, optax.OptState]) -> tuple:
        tail, state = carry
        value, gradient = jax.value_and_grad(compute_objective)(tail)
        updates, state = optimizer.update(
            gradient, state, tail, value=value, grad=gradient, value_fn=compute_objective
        )
        return optax.apply_updates(tail, updates), state

    start = jnp.zeros_like(unit)
    tail, _ = jax.lax.fori_loop(0, num_steps, run_step, (start, optimizer.init(start)))
    is_valid = (rank >= 0) & (rank <= len(values)) & jnp.isfinite(compute_objective(tail))
    return mask_invalid(matmul(left, build_right_factor(tail)), is_valid)
