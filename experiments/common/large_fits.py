"""Large problems on a device, and the peer for them: PyTorch's L-BFGS, then cleanlab."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from cleanlab.filter import find_label_issues

from experiments.common import problems, timing
from experiments.common.problems import Problem

TEST_ROWS = 10_000
FOLD_COUNT = 5
MAX_CLEANLAB_ENTRIES = 2**27
"""With more probabilities than this, the peer is only its cross-validation and one more fit."""


def load_problems(
    features: Path | None, shapes: Sequence[tuple[int, int, int]]
) -> Iterator[tuple[str, Problem]]:
    """CIFAR-100N if its file is given, then generated rows. The training rows are JAX arrays."""
    if features:
        problem = problems.load(features, "human")
        yield "CIFAR-100N", problem._replace(x=jax.device_put(problem.x))
    for row_count, width, class_count in shapes:
        x, given, truth = _draw_rows(jax.random.key(0), row_count, width, class_count)
        x_test, _, y_test = _draw_rows(jax.random.key(1), TEST_ROWS, width, class_count)
        labels = map(np.asarray, (given, truth, x_test, y_test))
        yield f"{row_count:,} x {width:,} x {class_count:,}", Problem(x, *labels)


def time_peer(problem: Problem, device: str) -> tuple[float, float]:
    """The warm seconds and the test error of cross-validation, `find_label_issues` and a refit."""
    x, y = (torch.as_tensor(np.array(item), device=device) for item in problem[:2])
    class_count, (mean, std) = int(y.max()) + 1, (x.mean(0), x.std(0))
    x, y = x.sub_(mean).div_(std), y.long()

    def run() -> Any:
        fold, is_kept = torch.arange(len(x), device=device) % FOLD_COUNT, torch.ones_like(y).bool()
        p = torch.empty(len(x), class_count, device=device)
        for is_held in (fold == k for k in range(FOLD_COUNT)):
            p[is_held] = _fit_softmax(x[~is_held], y[~is_held], class_count)(x[is_held]).softmax(1)
        if p.numel() <= MAX_CLEANLAB_ENTRIES:
            is_issue = find_label_issues(problem.given, p.cpu().numpy(), n_jobs=1)
            is_kept = ~torch.as_tensor(is_issue, device=device)
        layer = _fit_softmax(x[is_kept], y[is_kept], class_count)
        return layer((torch.as_tensor(np.array(problem.x_test), device=device) - mean) / std).cpu()

    _, warm, logits = timing.time_call(run, 0)
    return warm, float(np.mean(logits.numpy().argmax(axis=1) != problem.y_test))


def _fit_softmax(x: Any, y: Any, class_count: int) -> Any:
    layer = torch.nn.Linear(x.shape[1], class_count, device=x.device)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=30, line_search_fn="strong_wolfe")

    def compute_loss() -> Any:
        optimizer.zero_grad()
        penalty = x.shape[1] / (2 * len(x)) * layer.weight.square().sum()
        loss = torch.nn.functional.cross_entropy(layer(x), y) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return layer.requires_grad_(False)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw_rows(key: jax.Array, row_count: int, width: int, class_count: int) -> tuple:
    """As `timing.generate_rows` with features like embeddings, but drawn on the device."""
    (first, second), keys = jax.random.split(jax.random.key(2)), jax.random.split(key, 4)
    spectrum = jnp.arange(1, width + 1)[None, :] ** -0.5
    centres = jax.random.normal(first, (class_count, width)) * jnp.sqrt(spectrum / spectrum.sum())
    mixing = spectrum.T * jnp.linalg.qr(jax.random.normal(second, (width, width)))[0]
    truth, other = (jax.random.randint(item, (row_count,), 0, class_count) for item in keys[:2])
    offsets = (1.5 + np.sqrt(np.log(class_count))) * centres[truth]
    x = (jax.random.normal(keys[2], (row_count, width)) + offsets) @ mixing
    return x, jnp.where(jax.random.uniform(keys[3], (row_count,)) < 0.3, other, truth), truth
