"""The paper's theory: the real change of a ridge head under label noise, against every bound.

    python -m experiments.bounds cpu --data data --out runs/cpu

The features are the head's inputs in the model trained on clean labels. The bounds are given the
real norm of the label errors, so they are guarantees. docs/study.md has the times and results.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import svdjax
from experiments.common import harness, models
from svdjax import plot


@dataclasses.dataclass(frozen=True)
class Config:
    setup: models.Setup
    rates: tuple[float, ...] = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.2, 0.4)
    """The probabilities p with which each entry of the one-hot labels flips."""
    penalties: tuple[float, ...] = (0.01, 1.0, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7)
    rate: float = 0.01
    """The p at which the figures and tables sweep the penalty."""
    penalty: float = 1.0
    """The penalty at which they sweep p."""
    ranks: tuple[int, ...] = (1, 10)
    """The dimensions of the leading subspaces whose angle is measured."""
    seed: int = 0


PRESETS = {
    "quick": Config(models.QUICK, rates=(0.01, 0.1), penalties=(1.0, 1e3), ranks=(1,)),
    "cpu": Config(models.CPU),
    "thin": Config(models.THIN),
    "h100": Config(models.H100),
    "paper": Config(models.PAPER),
}


def _measure_angles(clean: Any, noisy: Any, rank: int, sizes: dict[str, Any]) -> dict[str, Any]:
    """sin(theta), and Wedin's bound on it with each of `sizes` standing for ||dW||."""
    result = {
        name: svdjax.sin_theta_bound(clean, noisy, rank=rank, perturbation=size)
        for name, size in sizes.items()
    }
    # JSON has no infinity, which is the bound where the gap is not positive.
    limits = {
        name: None if np.isposinf(angle.bound) else angle.bound for name, angle in result.items()
    }
    return {"actual": result["paper"].actual, "gap": result["paper"].gap, **limits}


def run(config: Config, out: Path) -> dict[str, Any]:
    data = models.Study(config.setup, out)
    features = data.train(data.true_labels, config.seed).train["features"]
    truth = np.eye(data.num_classes, dtype=np.float32)[data.true_labels[data.train_rows]]
    sums = svdjax.moments(features, truth)
    penalties = np.unique([config.penalty, *config.penalties])
    clean = svdjax.ridge_path(sums, penalties=penalties)

    @jax.jit
    def compute_bounds(sums: svdjax.Moments, rate: float, size: float) -> svdjax.PerturbationBounds:
        def compute_bound(penalty: Any) -> svdjax.PerturbationBounds:
            return svdjax.perturbation_bounds(sums, penalty=penalty, rate=rate, noise=size)

        return jax.vmap(compute_bound)(penalties)

    cases = []
    for rate in sorted({config.rate, *config.rates}):
        if not 0 < rate <= 1:
            raise SystemExit(f"rates must be above 0 and at most 1, got {rate}")
        given = data.draw_noisy_labels("flip", rate, config.seed)[data.train_rows]
        noisy = svdjax.ridge_path(features, given, penalties=penalties)
        limits = jax.device_get(compute_bounds(sums, rate, np.linalg.norm(given - truth)))
        for i, penalty in enumerate(penalties):
            sizes = {"paper": limits.paper[i], "sharp": limits.sharp[i]}
            change = {"actual": np.linalg.norm(noisy[i] - clean[i]), "rms": limits.rms[i], **sizes}
            angles = {
                rank: _measure_angles(clean[i], noisy[i], rank, {**sizes, "measured": None})
                for rank in config.ranks
            }
            case = {"p": rate, "lambda": penalty, "weight_norm": limits.weight_norm[i]}
            cases.append({**case, "change": change, "angles": angles})
    return {"p": config.rate, "lambda": config.penalty, "cases": cases}


_CHANGES = {"paper": "the paper's bound", "sharp": "sharp bound", "rms": "root mean square"}
_ANGLES = {
    "paper": "from the paper's bound",
    "sharp": "from the sharp bound",
    "measured": "from the measured dW",
}


def _plot_panel(
    ax: Any, swept: Any, values: list[Any], names: dict[str, str], **options: Any
) -> None:
    limits = {name: np.array([v[key] for v in values], float) for key, name in names.items()}
    plot.bounds(swept, [value["actual"] for value in values], limits, ax=ax, **options)


def _summarize_bound(name: str, found: list[tuple[float, float | None, float]]) -> list[Any]:
    """How often a bound held and said something, from (actual, bound, a size of no use)."""
    actual, limit, vacuous = np.array(found, float).T
    finite = np.isfinite(limit)
    ratios = limit[finite] / actual[finite]
    span = f"{ratios.min():,.2f} to {ratios.max():,.2f}" if len(ratios) else "no gap"
    return [name, len(found), finite.sum(), (ratios < 1).sum(), (limit < vacuous).sum(), span]


def render_results(results: dict[str, Any], out: Path) -> str:
    cases, ranks = results["cases"], list(results["cases"][0]["angles"])
    figure, axes = models.create_panels(2 * (1 + len(ranks)), 1 + len(ranks), (4.0, 3.6))
    panels = iter(axes)
    for swept, fixed in (("p", "lambda"), ("lambda", "p")):
        line = [case for case in cases if case[fixed] == results[fixed]]
        x = [case[swept] for case in line]
        _plot_panel(ax := next(panels), x, [c["change"] for c in line], _CHANGES, ylabel="‖dW‖")
        ax.set(xlabel=swept, title=f"{fixed} = {results[fixed]:g}")
        for rank in ranks:
            angles = [case["angles"][rank] for case in line]
            _plot_panel(ax := next(panels), x, angles, _ANGLES, ylabel="sin(theta)", vacuous=1)
            ax.set(xlabel=swept, title=f"{fixed} = {results[fixed]:g}, k = {rank}")
    for above, below in zip(axes[: len(axes) // 2], axes[len(axes) // 2 :], strict=True):
        above.get_legend().remove()
        below.get_legend().set(loc="upper center", bbox_to_anchor=(0.5, -0.2))
    harness.save_figure(figure, out / "bounds")

    sizes = [
        [f"{number:.3g}" for number in (c["p"], c["lambda"], c["weight_norm"])]
        + [f"{c['change'][key]:.4g}" for key in ("actual", *reversed(_CHANGES))]
        for c in cases
        if c["lambda"] == results["lambda"]
    ]
    changes = [(case["change"], case["weight_norm"]) for case in cases]
    angles = [case["angles"][rank] for case in cases for rank in ranks]
    summaries = [
        _summarize_bound(f"‖dW‖, {name}", [(c["actual"], c[key], norm) for c, norm in changes])
        for key, name in _CHANGES.items()
        if key != "rms"
    ] + [
        _summarize_bound(
            f"sin(theta), {name}", [(angle["actual"], angle[key], 1) for angle in angles]
        )
        for key, name in _ANGLES.items()
    ]
    errors = [abs(c["rms"] / c["actual"] - 1) for c, _ in changes if c["actual"]]  # Else no flip.
    return "\n".join(
        [
            harness.format_table(
                ["p", "lambda", "‖W‖", "actual ‖dW‖", *reversed(_CHANGES.values())], sizes
            ),
            harness.format_table(
                ["bound", "cases", "finite", "violated", "informative", "bound / actual"], summaries
            ),
            f"The root mean square is within {max(errors):.1%} of the actual ‖dW‖ in every case.\n",
        ]
    )


if __name__ == "__main__":
    harness.main("bounds", PRESETS, run, render_results)
