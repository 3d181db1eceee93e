"""Test accuracy as trained, after truncation and LIP at every rank, and after a repair.

    python -m experiments.accuracy cpu --data data --human-labels CIFAR-100_human.npz --out runs/cpu

Each seed draws new noise and trains a new model with PRODEN. Nothing but the column that says so
looks at a true label to choose. docs/study.md has the times and results.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import svdjax
from experiments.common import harness, methods, models, noises
from svdjax import datasets, plot, training


@dataclasses.dataclass(frozen=True)
class Config:
    setup: models.Setup
    flip_rates: tuple[float, ...] = (0.05, 0.2, 0.3)
    """The paper's noise: each entry of the one-hot labels flips with probability p."""
    partial_rates: tuple[float, ...] = (0.01, 0.05, 0.1)
    """Partial labels: each wrong class joins the true one with probability q."""
    other_noises: tuple[str, ...] = ()
    """Any of `experiments.common.noises`, such as pair40 or feature30."""
    human_labels: Path | None = None
    """CIFAR-100N as an .npz file; see `svdjax.datasets.load_cifar_n`."""
    human_set: str = "noisy_label"
    """Which labels of that file."""
    seeds: tuple[int, ...] = (0, 1, 2)
    clean_seeds: tuple[int, ...] = ()
    """The seeds of further models, trained on the true labels."""
    new_heads: bool = True
    """Whether to fit each of `experiments.common.methods` to the model's features too."""


PRESETS = {
    "quick": Config(models.QUICK, flip_rates=(0.2,), partial_rates=(0.3,), seeds=(0, 1)),
    "cpu": Config(models.CPU),
    "thin": Config(models.THIN, (0.01, 0.05, 0.1, 0.3), (0.05,), seeds=(1,)),
    "h100": Config(
        models.H100,
        flip_rates=(0.01, 0.05, 0.1),
        partial_rates=(),
        human_labels=Path("data/CIFAR-100_human.npz"),
        seeds=(1,),
        clean_seeds=(0, 1),
        new_heads=False,
    ),
    "paper": Config(models.PAPER),
}


@jax.jit
def _predict_classes(heads: jax.Array, bias: jax.Array, features: jax.Array) -> jax.Array:
    """The class [heads, m] that each head gives each row."""

    def predict(head: jax.Array) -> jax.Array:
        return (jnp.dot(features, head, precision="highest") + bias[None]).argmax(axis=1)

    return jax.lax.map(predict, heads)


def measure(
    data: models.Study, trained: models.Run, labels: np.ndarray, new_heads: bool
) -> dict[str, Any]:
    """Every method's test accuracy for one trained model."""
    params, test = trained.variables["params"], trained.test["features"]
    kernel, bias = params["head"]["kernel"], params["head"]["bias"]
    given, held_out = labels[data.train_rows], labels[data.validation_rows]

    def score_ranks(path: svdjax.RankPath) -> np.ndarray:
        predicted = np.asarray(_predict_classes(path.heads(), bias, test))
        return 100 * np.mean(predicted == data.test_labels, axis=1)

    depths = [values for name, values in trained.train.items() if name != "logits"]
    path = svdjax.lip_path(kernel, trained.train["features"], given)
    repaired, report = svdjax.repair(
        params,
        depths[-2:],  # The head's input and, if there is one, the layer or stage before it.
        given,
        validation=(trained.validation["features"], held_out),
        head="head",
        logits=trained.train["logits"],
    )

    def accuracy(kernel: Any, bias: Any) -> np.ndarray:
        return data.accuracy(test @ kernel + bias[None])

    full, rows_seen = {}, (trained.train["features"], given, data.num_classes)
    if data.setup.model == "resnet":
        rows = (data.inputs[0], given), (data.inputs[1], held_out)
        variables, _ = svdjax.repair_model(
            data.model, trained.variables, rows[0], validation=rows[1]
        )
        logits = training.activations(data.model, variables, data.inputs[2])["logits"]
        full["repair_model"] = data.accuracy(logits)
    return full | {
        "methods": methods.measure_cached(*rows_seen, accuracy) if new_heads else {},
        "as trained": data.accuracy(trained.test["logits"]),
        "truncation": score_ranks(path.truncated()),
        "LIP": score_ranks(path),
        "chosen": report.chosen,
        "repair": accuracy(**repaired["head"]),
    }


def run(config: Config, out: Path) -> dict[str, list[Any]]:
    if config.setup.validation_share == 0:
        raise SystemExit("repair needs validation rows: --validation-share must be above 0")
    kinds = {f"flips, p = {p:g}": ("flip", p) for p in config.flip_rates}
    kinds |= {f"partial, q = {q:g}": ("partial", q) for q in config.partial_rates}
    kinds |= {name: noises.parse_name(name) for name in config.other_noises}
    if not config.seeds or not (kinds or config.human_labels):
        raise SystemExit("give at least one seed and one kind of noisy labels")
    images = models.load(config.setup.dataset, config.setup.data)
    human = None
    if config.human_labels is not None:  # Read first, so that a wrong path fails at once.
        human = datasets.load_cifar_n(config.human_labels, images.y_train, name=config.human_set)
    data = models.Study(config.setup, out, images)
    score = functools.partial(data.measure_cached, measure, new_heads=config.new_heads)
    results = {}
    if config.clean_seeds:
        results["clean"] = [score(data.true_labels, s) for s in config.clean_seeds]
    for name, noise in kinds.items():
        results[name] = [score(data.draw_noisy_labels(*noise, s), s) for s in config.seeds]
    if human is not None:
        results["human (CIFAR-N)"] = [score(human, s) for s in config.seeds]
    return results


def render_results(results: dict[str, list[Any]], out: Path) -> str:
    """The trained heads and their repairs, then new heads on the same features."""
    figure, axes = models.create_panels(len(results), 4 if len(results) > 6 else 3, (4.0, 3.6))
    first = next(iter(results.values()))[0]
    rows, repairs = [], [r for r in ("repair", "repair_model") if r in first]
    for ax, (name, runs) in zip(axes, results.items(), strict=True):
        scores = {method: np.array([item[method] for item in runs]) for method in runs[0]}
        curves = {method: scores[method] for method in ("truncation", "LIP")}
        levels = {method: scores[method] for method in ("as trained", *repairs)}
        for method in runs[0]["methods"]:
            levels[method] = np.array([item["methods"][method][0] for item in runs])
        ranks = np.arange(curves["LIP"].shape[1])
        plot.rank_scores(curves, ranks=ranks, levels=levels, ylabel="test accuracy, %", ax=ax)
        ax.set(title=name, ylim=(0.7 * min(map(np.min, levels.values())), None))
        k = round(methods.KEPT_RANK * ranks[-1])
        columns = [scores["truncation"][:, k], scores["LIP"][:, k], scores["LIP"].max(axis=1)]
        columns = [scores["as trained"], *columns, *(scores[repair] for repair in repairs)]
        rows.append([name, *map(harness.format_mean_and_std, columns)])
    harness.save_figure(figure, out / "accuracy")
    header = [f"truncation, k = {k}", f"LIP, k = {k}", "LIP, best k on the test labels", *repairs]
    heads = {name: [run["methods"] for run in runs] for name, runs in results.items()}
    used = [method for method in methods.METHODS if any(method in r[0] for r in heads.values())]
    others = [[name, *(methods.format_cell(runs, m) for m in used)] for name, runs in heads.items()]
    tables = (["labels", "as trained", *header], rows), (["new head (with LIP)", *used], others)
    return "\n".join(harness.format_table(*table) for table in tables if table[0][1:])


if __name__ == "__main__":
    harness.main("accuracy", PRESETS, run, render_results)
