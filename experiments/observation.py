"""The paper's observation: what noise does to the singular values and subspaces of a trained head.

    python -m experiments.observation cpu --data data --out runs/cpu

Trains with PRODEN on clean labels, and then from another seed at p = 0 and at each flip probability
p, so that no likeness is owed to a shared start. A clean model from the same start, with
another order of the rows, is a second control. docs/study.md has the times and results.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import svdjax
from experiments.common import harness, models
from svdjax import plot


@dataclasses.dataclass(frozen=True)
class Config:
    setup: models.Setup
    rates: tuple[float, ...] = (0.01, 0.05, 0.1, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5)
    """The probabilities p with which each entry of the one-hot labels flips."""
    leading: int = 10
    """How many singular directions count as the leading ones."""
    seed: int = 0
    same_start: bool = True
    """Whether to train a second control, from the first clean model's initial weights."""


PRESETS = {
    "quick": Config(models.QUICK, rates=(0.05, 0.3, 0.5), leading=3),
    "cpu": Config(models.CPU, same_start=False),
    "thin": Config(models.THIN, rates=(0.01, 0.05, 0.1, 0.3)),
    "h100": Config(models.H100, rates=(0.01, 0.05, 0.1), same_start=False),
    "paper": Config(models.PAPER),
}


def run(config: Config, out: Path) -> dict[str, Any]:
    data = models.Study(config.setup, out)
    if not 1 <= config.leading <= data.num_classes:
        raise SystemExit(f"--leading must be between 1 and the {data.num_classes} classes")

    def head(rate: float, seed: int, start: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        trained = data.train(data.draw_noisy_labels("flip", rate, seed), seed, start)
        return trained.variables["params"]["head"]["kernel"], data.accuracy(trained.test["logits"])

    clean, clean_accuracy = head(0, config.seed)
    rows = []
    runs = [(0.0, config.seed)] * config.same_start
    for rate, start in [*runs, *((rate, None) for rate in (0, *sorted(config.rates)))]:
        kernel, accuracy = head(rate, config.seed + 1, start)
        spectrum, other, grid, chance = svdjax.compare_weights(clean, kernel)
        result = {"accuracy": accuracy, "spectrum": other, "grid": grid}
        rows.append({"p": rate, "same start": start is not None, **result})
    reference = {"accuracy": clean_accuracy, "spectrum": spectrum}
    return {"leading": config.leading, "clean": reference, "chance": chance, "heads": rows}


def _format_name(head: dict[str, Any]) -> str:
    start = "the same start" if head["same start"] else "another start"
    return f"p = {head['p']:g}" if head["p"] else f"clean, {start}"


def _draw(results: dict[str, Any], out: Path) -> None:
    heads, k = results["heads"], results["leading"]
    figure, (by_index, by_rate) = models.create_panels(2, 2, (5.5, 4.2))
    noisy = {_format_name(head): head["spectrum"] for head in heads if head["p"]}
    plot.spectra({"clean": results["clean"]["spectrum"], **noisy}, ax=by_index)
    values = np.array([head["spectrum"] for head in heads])
    for index in sorted({1, k, max(1, values.shape[1] // 2)}):
        by_rate.plot([h["p"] for h in heads], values[:, index - 1], ".-", label=f"value {index}")
    by_rate.set(xlabel="flip probability p", ylabel="singular value", ylim=(0, None))
    by_rate.legend(fontsize="small")
    harness.save_figure(figure, out / "spectra")

    figure, axes = models.create_panels(len(heads), min(5, -(-len(heads) // 2)), (2.5, 2.5))
    for ax, head in zip(axes, heads, strict=True):
        plot.similarity(head["grid"], results["chance"], colorbar=False, ax=ax)
        ax.set(title=_format_name(head), xlabel="j (this head)", ylabel="i (clean head)")
        ax.label_outer()
    figure.colorbar(axes[0].images[0], ax=axes, label="subspace similarity phi")
    harness.save_figure(figure, out / "similarity")


def render_results(results: dict[str, Any], out: Path) -> str:
    _draw(results, out)
    k, clean, heads = results["leading"], results["clean"], results["heads"]
    fractions = [sum(head["spectrum"][:k]) / sum(clean["spectrum"][:k]) for head in heads]
    cells = ((0, 0), (0, k - 1), (k - 1, k - 1))
    rows = [
        [
            _format_name(head),
            f"{head['accuracy']:.1f}",
            f"{fraction:.2f}",
            *(f"{head['grid'][i][j]:.2f}" for i, j in cells),
        ]
        for head, fraction in zip(heads, fractions, strict=True)
    ]
    phis = [f"phi({i + 1}, {j + 1}); chance {results['chance'][i][j]:.2f}" for i, j in cells]
    header = ["labels", "test accuracy", f"top {k} singular values / clean", *phis]
    table = harness.format_table(header, [["clean", f"{clean['accuracy']:.1f}", *4 * [1]], *rows])
    below_half = [
        head["p"] for head, fraction in zip(heads, fractions, strict=True) if fraction < 0.5
    ]
    where = f"first at p = {below_half[0]:g}" if below_half else "at none of these p"
    return f"{table}\nThe top {k} singular values fall below half their clean size {where}.\n"


if __name__ == "__main__":
    harness.main("observation", PRESETS, run, render_results)
