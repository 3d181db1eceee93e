"""End-to-end methods on a network that memorises its labels, and what its dynamics reveal.

    python -m experiments.robust_training cpu --data /usr/share/datasets/fashion-mnist

Each seed draws new noise and new weights. Every method is scored after its last epoch, with no
early stopping. `--plugin FILE` adds your own methods. docs/training.md has the results.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

import svdjax
from experiments.common import end_to_end, harness, models, noises
from experiments.common.end_to_end import Method, Task
from svdjax import dynamics, training
from svdjax.training.checkpoints import compute_digest


@dataclasses.dataclass(frozen=True)
class Config:
    setup: models.Setup
    noises: tuple[str, ...] = ("pair40", "symmetric40", "partial70")
    """Any of `experiments.common.noises`."""
    seeds: tuple[int, ...] = (0, 1, 2)
    plugin: Path | None = None
    """A Python file that defines METHODS, as `experiments.common.end_to_end` does."""
    methods: tuple[str, ...] = ()
    """The names of the methods to run; by default all."""
    detection: bool = True
    """Whether to compare the scores of `svdjax.dynamics` with `fit_head` at finding errors."""


PRESETS = {
    "quick": Config(models.QUICK, noises=("pair40",), seeds=(0,)),
    "cpu": Config(
        models.Setup(
            "fashion-mnist",
            rows=10_000,
            validation_share=0,
            hidden=(256, 256),
            recipe=training.Recipe(batch_size=128),
        )
    ),
}


def _compute_auroc(is_wrong: np.ndarray, quality: Any) -> float:
    return float(roc_auc_score(is_wrong, -rankdata(quality)))  # Ranks allow infinite scores.


def _measure_method(data: models.Study, method: Method, task: Task) -> dict[str, float]:
    trained = method(task)
    if trained is None:
        return {}
    train, test = (
        training.activations(task.model, trained.variables, inputs)["logits"]
        for inputs in (task.inputs, data.inputs[2])
    )
    result = {"test accuracy": float(data.accuracy(test))}
    is_wrong = task.labels.ndim == 1 and task.labels != data.true_labels[data.train_rows]
    if np.any(is_wrong):
        is_fitted = train.argmax(axis=1) == task.labels
        result["wrong labels fitted"] = 100 * float(is_fitted[is_wrong].mean())
        if trained.dynamics is not None:
            margins = dynamics.compute_area_under_margin(trained.dynamics)
            result["AUROC of the margin"] = _compute_auroc(np.asarray(is_wrong), margins)
    return result


def _measure_detection(data: models.Study, task: Task) -> dict[str, float]:
    """The AUROC of each score, from a full and from a brief run with the cross-entropy."""

    def score_with_fit_head(probabilities: Any) -> np.ndarray:
        x = task.inputs.reshape(len(task.inputs), -1)
        return svdjax.fit_head(
            x, task.labels, probabilities=probabilities, linear=True
        ).label_quality

    scores = {"fit_head on the inputs": score_with_fit_head(None)}
    for epochs in (end_to_end.WARMUP_EPOCHS, task.recipe.epochs):
        recipe = dataclasses.replace(task.recipe, epochs=epochs)
        state = task._replace(recipe=recipe).train("cross_entropy").dynamics
        assert state is not None
        probabilities = np.asarray(dynamics.compute_mean_probabilities(state))
        by_name = {
            "area under the margin": dynamics.compute_area_under_margin(state),
            "mean confidence": dynamics.compute_mean_confidence(state),
            "forgetting events": -dynamics.count_forgetting_events(state),
            "fit_head with the mean probabilities": score_with_fit_head(probabilities),
        }
        scores |= {f"{name}, {epochs} epochs": score for name, score in by_name.items()}
    is_wrong = task.labels != data.true_labels[data.train_rows]
    return {name: _compute_auroc(is_wrong, score) for name, score in scores.items()}


def _select_methods(config: Config) -> dict[str, Method]:
    methods = end_to_end.METHODS | (end_to_end.load_methods(config.plugin) if config.plugin else {})
    if unknown := set(config.methods) - set(methods):
        raise SystemExit(f"unknown methods {sorted(unknown)}; choose from {list(methods)}")
    return {name: methods[name] for name in config.methods or methods}


def run(config: Config, out: Path) -> dict[str, Any]:
    """Returns {column: {metric: {row: a value for each seed}}}."""
    methods, data = _select_methods(config), models.Study(config.setup, out)
    plugin_source = config.plugin.read_text("utf-8") if config.plugin else None
    results: dict[str, Any] = {}

    def measure_cached(name: str, measure: Any, task: Task) -> dict[str, float]:
        source = None if methods.get(name) is end_to_end.METHODS.get(name) else plugin_source
        inputs = [name, source, config.setup, task.seed, compute_digest([data.inputs, task.labels])]
        return harness.load_or_compute(out, inputs, lambda: measure(task))

    def append_value(noise: str, metric: str, row: str, value: float) -> None:
        results.setdefault(noise, {}).setdefault(metric, {}).setdefault(row, []).append(value)

    for seed in config.seeds:
        truth = data.true_labels[data.train_rows]
        clean = Task(data.model, data.inputs[0], truth, data.num_classes, config.setup.recipe, seed)
        measure = functools.partial(_measure_method, data, end_to_end.build_method("cross_entropy"))
        reference = measure_cached("clean labels", measure, clean)["test accuracy"]
        for noise in config.noises:
            labels = data.draw_noisy_labels(*noises.parse_name(noise), seed)[data.train_rows]
            task = clean._replace(labels=labels)
            append_value(noise, "test accuracy", "clean labels", reference)
            for name, method in methods.items():
                measure = functools.partial(_measure_method, data, method)
                for metric, value in measure_cached(name, measure, task).items():
                    append_value(noise, metric, name, value)
            if config.detection and labels.ndim == 1 and (labels != truth).any():
                measure = functools.partial(_measure_detection, data)
                for name, value in measure_cached("detection", measure, task).items():
                    append_value(noise, "AUROC of each score", name, value)
    return results


def _collect_metric(results: dict[str, Any], metric: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the columns that have `metric`, and the names of their rows."""
    columns = {noise: metrics[metric] for noise, metrics in results.items() if metric in metrics}
    return columns, list(dict.fromkeys(name for rows in columns.values() for name in rows))


def render_results(results: dict[str, Any], out: Path) -> str:
    columns, names = _collect_metric(results, "test accuracy")
    figure, axes = models.create_panels(len(columns), 3, (3.6, 1 + 0.25 * len(names)))
    for ax, (noise, scores) in zip(axes, columns.items(), strict=True):
        for name, values in scores.items():
            ax.plot(values, [names.index(name)] * len(values), "o", color="C0", alpha=0.6)
        ax.axvline(np.mean(scores["clean labels"]), color="k", linestyle="--", linewidth=0.8)
        ax.set_yticks(range(len(names)), names, parse_math=False)
        ax.set(title=noise, xlabel="test accuracy of each seed, %", ylim=(len(names), -1))
        ax.label_outer()
    harness.save_figure(figure, out / "robust_training")
    tables = []
    for metric in dict.fromkeys(metric for metrics in results.values() for metric in metrics):
        columns, names = _collect_metric(results, metric)
        format_cell = functools.partial(
            harness.format_mean_and_std, digits=3 if "AUROC" in metric else 1
        )
        rows = [
            [name, *(format_cell(c[name]) if name in c else "" for c in columns.values())]
            for name in names
        ]
        tables.append(harness.format_table([metric, *columns], rows))
    return "\n".join(tables)


if __name__ == "__main__":
    harness.main("robust_training", PRESETS, run, render_results)
