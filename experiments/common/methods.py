"""Ways to fit a linear head to noisy labels. The study and the comparison both run `METHODS`.

Each baseline takes the penalty that agrees best with held-out noisy labels, and is then
fitted to all rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import svdjax
from experiments.common import harness
from svdjax import losses

Loss = Callable[..., jax.Array]
"""Of logits [..., c], boolean labels [..., c] and a transition matrix, if the loss needs one."""
Fitted = tuple[np.ndarray, np.ndarray]
"""A kernel [d, c] and a bias [c]."""

PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
"""On features of unit variance, against a mean loss."""
BATCH, EPOCHS, MIN_STEPS = 256, 10, 1000
ANCHORS = 0.1
"""This share of a class's expected rows, its surest, show its confusions."""
KEPT_RANK = 0.8
"""The fraction of the classes at which LIP cuts."""


@functools.partial(jax.jit, static_argnums=0)
def _run_adam(loss: Loss, x: Any, y: Any, order: Any, penalties: Any, *extra: Any) -> Any:
    """Adam for each penalty at once, over the rows [steps, batch] of `order`."""
    rate = optax.cosine_decay_schedule(0.2 / np.sqrt(x.shape[1]), len(order))
    optimizer, shape = optax.adam(rate), (len(penalties), y.shape[1])

    def compute_objective(head: Any, rows: jax.Array) -> jax.Array:
        logits = jnp.tensordot(x[rows], head[0], 1) + head[1][None]
        values = loss(logits, jnp.broadcast_to(y[rows][:, None], logits.shape), *extra)
        return values.mean(axis=0).sum() + penalties @ jnp.square(head[0]).sum(axis=(0, 2)) / 2

    def run_step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        updates, state = optimizer.update(jax.grad(compute_objective)(carry[0], rows), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    head = jnp.zeros((x.shape[1], *shape)), jnp.zeros(shape)
    return jax.lax.scan(run_step, (head, optimizer.init(head)), order)[0][0]


def _tune_penalty(fit: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Fitted:
    """`fit(z, y, rows, penalties)` gives kernels [d, k, c] and biases [k, c] for scaled rows."""
    mean, penalties = x.mean(axis=0), np.array(PENALTIES, np.float32)
    z = (x - mean) / (unit := np.sqrt(x.var(axis=0).mean()))
    agreement = np.zeros(len(penalties))
    for validation, rows in split_rows(len(x)):
        kernels, biases = map(np.asarray, fit(z, y, rows, penalties))
        predicted = (np.tensordot(z[validation], kernels, 1) + biases).argmax(axis=2)
        agreement += np.take_along_axis(y[validation], predicted, 1).mean(axis=0)
    best = agreement.argmax()
    kernels, biases = map(np.asarray, fit(z, y, np.arange(len(x)), penalties[best, None]))
    return kernels[:, 0] / unit, biases[0] - mean @ kernels[:, 0] / unit


def _fit_with_loss(loss: Loss, x: np.ndarray, y: np.ndarray, *extra: np.ndarray) -> Fitted:
    def fit(z: np.ndarray, y: np.ndarray, rows: np.ndarray, penalties: np.ndarray) -> Any:
        steps = max(EPOCHS * len(rows) // BATCH, MIN_STEPS)
        order = np.random.default_rng(0).choice(rows, (steps, BATCH))
        return _run_adam(loss, z, y, order, penalties, *extra)

    return _tune_penalty(fit, x, y)


def fit_forward_correction(x: np.ndarray, y: np.ndarray) -> Fitted:
    """The confusions are the labels of the rows that plain cross-entropy is surest of."""
    kernel, bias = _fit_with_loss(losses.partial_label_cross_entropy, x, y)
    p = np.asarray(jax.nn.softmax(x @ kernel + bias))
    counts = np.maximum(ANCHORS * p.sum(axis=0), 1).astype(int)
    most_confident = (np.argsort(-p[:, k])[:count] for k, count in enumerate(counts))
    observed = np.array([y[rows].sum(axis=0) + p[rows].mean(axis=0) for rows in most_confident])
    return _fit_with_loss(
        losses.forward_corrected_cross_entropy, x, y, observed / observed.sum(axis=1, keepdims=True)
    )


def fit_normalized_ridge(x: np.ndarray, y: np.ndarray) -> Fitted:
    """Ridge on centred features, with each class's direction scaled to length 1."""

    def fit(z: np.ndarray, y: np.ndarray, rows: np.ndarray, penalties: np.ndarray) -> Any:
        path = np.asarray(
            svdjax.ridge_path(z[rows], y[rows], penalties=100 * len(rows) * penalties)
        )
        path = path / (np.linalg.norm(path, axis=1, keepdims=True) + 1e-30)
        return path.transpose(1, 0, 2), np.zeros((len(path), y.shape[1]), np.float32)

    return _tune_penalty(fit, x, y)


def _fit_svdjax(x: np.ndarray, y: np.ndarray) -> Fitted:
    labels = y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else y
    fit = svdjax.fit_head(x, labels, num_classes=y.shape[1], linear=True)
    return fit.kernel, fit.bias


class Method(NamedTuple):
    """A function of features [n, d] and boolean labels [n, c], and which labels it is for."""

    fit: Callable[[np.ndarray, np.ndarray], Fitted]
    single: bool = True
    sets: bool = True


METHODS = {
    "cross-entropy or PRODEN": Method(
        functools.partial(_fit_with_loss, losses.partial_label_cross_entropy)
    ),
    "forward correction": Method(fit_forward_correction, sets=False),
    "generalised cross-entropy": Method(
        functools.partial(_fit_with_loss, losses.generalized_cross_entropy)
    ),
    "leveraged weighted": Method(
        functools.partial(_fit_with_loss, losses.leveraged_weighted_cross_entropy), single=False
    ),
    "normalised ridge": Method(fit_normalized_ridge),
    "fit_head, linear": Method(_fit_svdjax),
}


def measure_cached(
    x: np.ndarray, given: np.ndarray, count: int, accuracy: Callable[..., Any]
) -> dict[str, list[float]]:
    """`accuracy(kernel, bias)` of each method that suits the labels, without LIP and with it."""
    y, result = np.eye(count, dtype=bool)[given] if given.ndim == 1 else given, {}
    for name, method in METHODS.items():
        if method.single if given.ndim == 1 else method.sets:
            kernel, bias = method.fit(x, y)
            rank = max(round(KEPT_RANK * min(kernel.shape)), 1)
            with_lip = np.asarray(svdjax.lip(kernel, x, y, rank=rank))
            result[name] = [float(accuracy(item, bias)) for item in (kernel, with_lip)]
    return result


def format_cell(runs: list[dict[str, list[float]]], name: str) -> str:
    """A method's accuracy over `measure_cached` runs, and in brackets what LIP adds to it."""
    if name not in runs[0]:
        return ""
    alone, with_lip = np.array([run[name] for run in runs]).T
    return f"{harness.format_mean_and_std(alone)} ({np.mean(with_lip - alone):+.1f})"


def split_rows(size: int) -> list[list[np.ndarray]]:
    """Rows to hold out and rows to fit: a tenth, or five folds where that would be under 1,000."""
    order = np.random.default_rng(0).permutation(size)
    validation = [order < size // 10] if size >= 10_000 else [order % 5 == k for k in range(5)]
    return [[np.flatnonzero(rows), np.flatnonzero(~rows)] for rows in validation]
