"""The time of each loss beside Optax's cross-entropy, and of `svdjax.dynamics` in a ResNet step.

    python -m experiments.loss_speed cpu

The jitted calls take turns, and each figure is the median ratio within a turn. docs/training.md has
the results.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.common import harness, timing
from svdjax import dynamics, losses, training


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int = 4096
    classes: int = 1000
    """The shape of the logits of the losses."""
    depth: int = 18
    width: int = 16
    batch_size: int = 64
    """Of the ResNet's step, on 32-pixel images of 100 classes."""
    num_examples: int = 50_000
    """The rows of the dynamics' state."""
    repeats: int = 15


PRESETS = {
    "quick": Config(64, 10, depth=10, width=4, batch_size=4, repeats=2),
    "cpu": Config(),
    "gpu": Config(depth=34, width=64, batch_size=256, repeats=200),
}


def _measure_ratios(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Returns each call's time over the first call's."""
    times = np.zeros((repeats, len(calls)))
    for turn in times:
        for index, call in enumerate(calls.values()):
            jax.block_until_ready(call())  # Restores the caches that the previous call evicted.
            with timing.Timer() as timer:
                jax.block_until_ready(call())
            turn[index] = timer.seconds
    return dict(zip(calls, np.median(times / times[:, :1], axis=0).tolist(), strict=True))


def _time_losses(config: Config, with_gradient: bool) -> dict[str, float]:
    rng, shape = np.random.default_rng(0), (config.rows, config.classes)
    logits = jnp.asarray(rng.standard_normal(shape, np.float32))
    labels = jnp.asarray(rng.integers(config.classes, size=config.rows))
    candidates = jnp.maximum(jax.nn.one_hot(labels, config.classes), rng.random(shape) < 0.1)
    transition = jax.nn.softmax(rng.standard_normal((config.classes,) * 2, np.float32))
    cases: dict[str, tuple[Any, ...]] = {
        "Optax, class indices": (optax.softmax_cross_entropy_with_integer_labels, labels),
        "Optax, label matrix": (optax.softmax_cross_entropy, candidates),
        "generalized_cross_entropy": (losses.generalized_cross_entropy, labels),
        "symmetric_cross_entropy": (losses.symmetric_cross_entropy, labels),
        "forward_corrected_cross_entropy": (
            losses.forward_corrected_cross_entropy,
            labels,
            transition,
        ),
        "partial_label_cross_entropy": (losses.partial_label_cross_entropy, candidates),
        "leveraged_weighted_cross_entropy": (losses.leveraged_weighted_cross_entropy, candidates),
        "early_learning_regularization": (
            losses.early_learning_regularization,
            jax.nn.softmax(logits),
        ),
    }

    def build_call(loss: Callable[..., jax.Array], *arguments: jax.Array) -> Callable[[], Any]:
        gradient = jax.value_and_grad(lambda *arrays: loss(*arrays).mean())
        return functools.partial(jax.jit(gradient if with_gradient else loss), logits, *arguments)

    return _measure_ratios(
        {name: build_call(*case) for name, case in cases.items()}, config.repeats
    )


def _time_dynamics(config: Config) -> dict[str, float]:
    model, rng = training.ResNet(100, config.depth, width=config.width), np.random.default_rng(0)
    images = jnp.asarray(rng.integers(0, 256, (config.batch_size, 32, 32, 3), np.uint8))
    labels, rows = (
        jnp.asarray(rng.integers(high, size=config.batch_size))
        for high in (100, config.num_examples)
    )
    variables = jax.jit(model.init)(jax.random.key(0), images)

    def compute_loss(params: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, _ = model.apply(
            {**variables, "params": params}, images, True, mutable="batch_stats"
        )
        return losses.cross_entropy(logits, labels).mean(), logits

    @functools.partial(jax.jit, donate_argnums=0)
    def run_step(state: Any, params: Any, images: jax.Array) -> Any:
        gradient, logits = jax.grad(compute_loss, has_aux=True)(params, images)
        return state and dynamics.update_state(state, rows, logits, labels), gradient

    @functools.partial(jax.jit, donate_argnums=0)
    def run_update(state: Any, logits: jax.Array) -> Any:
        return dynamics.update_state(state, rows, logits, labels), None

    def build_call(step: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        state = dynamics.init_state(config.num_examples, 100)

        def call_step() -> Any:
            nonlocal state
            state, outputs = step(state, *arguments)
            return state, outputs

        return call_step

    calls = {
        "ResNet step": lambda: run_step(None, variables["params"], images),
        "with the update": build_call(run_step, variables["params"], images),
        "the update alone": build_call(run_update, jnp.ones((config.batch_size, 100))),
    }
    return _measure_ratios(calls, config.repeats)


def run(config: Config, out: Path) -> dict[str, Any]:
    return {
        "value": _time_losses(config, with_gradient=False),
        "gradient": _time_losses(config, with_gradient=True),
        "dynamics": _time_dynamics(config),
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    rows = [
        [name, f"{ratio:.2f}", f"{results['gradient'][name]:.2f}"]
        for name, ratio in results["value"].items()
    ]
    steps = [[name, f"{ratio:.4f}"] for name, ratio in results["dynamics"].items()]
    tables = (["relative time", "value", "with gradient"], rows), (["", "relative time"], steps)
    return "\n".join(harness.format_table(*table) for table in tables)


if __name__ == "__main__":
    harness.main("loss_speed", PRESETS, run, render_results)
