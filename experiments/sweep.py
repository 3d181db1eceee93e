"""`fit_head` beside tuned logistic regression on many generated and bundled problems.

    python -m experiments.sweep full --first 5000   # 360 problems, about five minutes.
    python -m experiments.sweep quick

The peer is standardised, has the best of nine penalties by five-fold log loss, and is spared the
copies. A standard error is that of the peer's own figure on as many rows as it was trained on.
"""

import dataclasses
import functools
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import svdjax
from experiments.common import generated, harness
from experiments.common.problems import Problem
from svdjax.arrays import threads
from svdjax.fit import Settings


@dataclasses.dataclass(frozen=True)
class Config:
    """Which seeds to draw."""

    first: int = 0
    problems: int = 360


PRESETS = {"full": Config(), "quick": Config(problems=3)}


def _compute_losses(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(truth)), truth], 1e-15))


def _fit_peer(problem: Problem) -> dict[str, float]:
    scaler, y = StandardScaler().fit(problem.x), problem.given
    x, c = scaler.transform(np.float64(problem.x)), problem.truth.max() + 1

    def predicted(model: Any, features: np.ndarray) -> np.ndarray:
        p = np.full((len(features), c), 1e-3 / len(y))
        p[:, model.classes_] = model.predict_proba(features)
        return p

    grid, fold = np.logspace(-4, 4, 9), np.argsort(np.argsort(y, kind="stable")) % 5
    losses = np.zeros(len(grid))
    for validation in (fold == k for k in range(5) if len(set(y[fold != k])) > 1):
        model = LogisticRegression(max_iter=200, warm_start=True)
        for location, strength in enumerate(grid):
            model.set_params(C=strength).fit(x[~validation], y[~validation])
            losses[location] += _compute_losses(
                predicted(model, x[validation]), y[validation]
            ).sum()
    model = LogisticRegression(C=grid[losses.argmin()], max_iter=500).fit(x, y)
    p = predicted(model, scaler.transform(np.float64(problem.x_test)))
    right, losses = p.argmax(axis=1) == problem.y_test, _compute_losses(p, problem.y_test)
    spread = np.sqrt((right.var() + 1 / len(y)) / len(y))
    return {
        "peer accuracy": 100 * right.mean(),
        "peer log loss": losses.mean(),
        "accuracy error": 100 * spread,
        "log loss error": np.sqrt((losses.var() + 1 / len(y)) / len(y)),
    }


def compute_metrics(fit: svdjax.HeadFit, problem: Problem) -> dict[str, Any]:
    """How a fit does on the test rows, and how `is_issue` does on the training rows."""
    p, wrong, flagged = np.asarray(fit.predict_proba(problem.x_test)), problem.wrong(), fit.is_issue
    return {
        "accuracy": 100 * float(np.mean(p.argmax(axis=1) == problem.y_test)),
        "log loss": float(_compute_losses(p, problem.y_test).mean()),
        "experts": fit.experts,
        "wrong": 100 * float(wrong.mean()),
        "lower bound": 100 * fit.noise.rate,
        "% flagged": 100 * float(flagged.mean()),
        "recall": float((flagged & wrong).sum() / max(wrong.sum(), 1)),
        "F1": 2 * float((flagged & wrong).sum() / max(flagged.sum() + wrong.sum(), 1)),
    }


def measure(seed: int, out: Path, settings: Settings | None = None) -> dict[str, Any]:
    """One problem's description and figures. Only the peer's are reused."""
    description, problem, plain = generated.draw(seed)
    with warnings.catch_warnings(action="ignore"), threads.limit_blas_to_one_thread():
        peer = harness.load_or_compute(
            out,
            ["sweep", plain.digest()],
            functools.partial(_fit_peer, plain),
            [sys.modules[__name__]],
        )
        classes = problem.truth.max() + 1
        fit = svdjax.fit_head(problem.x, problem.given, num_classes=classes, settings=settings)
    return description | peer | compute_metrics(fit, problem)


def run(config: Config, out: Path) -> list[dict[str, Any]]:
    """Measures every problem."""
    return [measure(config.first + number, out) for number in range(config.problems)]


def compute_gains(rows: list[dict[str, Any]], figure: str) -> tuple[np.ndarray, np.ndarray]:
    """How much better than the peer's each row's figure is: as it is, and in standard errors."""
    sign = 1 if figure == "accuracy" else -1
    plain = np.array([sign * (row[figure] - row[f"peer {figure}"]) for row in rows])
    return plain, plain / [row[f"{figure} error"] for row in rows]


def render_results(rows: list[dict[str, Any]], out: Path) -> str:
    """A line for each kind of noise."""
    lines = []
    for noise in sorted({row["noise"] for row in rows}):
        subset, cells = [row for row in rows if row["noise"] == noise], []
        for figure, digits in (("accuracy", 1), ("log loss", 3)):
            plain, errors = compute_gains(subset, figure)
            cells += [f"{plain.mean():+.{digits}f}", f"{plain.min():+.{digits}f}"]
            cells += [f"{errors.min():+.1f}; {np.sum(errors < -2)}"]
        flagged = [row["% flagged"] for row in subset]
        lines.append([noise, len(subset), *cells, f"{np.mean(flagged):.1f}; {max(flagged):.1f}"])
    compute_metrics = ["worst", "worst in errors; how many past 2"]
    header = [
        "labels",
        "problems",
        "mean gain in accuracy",
        *compute_metrics,
        "mean gain in log loss",
    ]
    table = harness.format_table([*header, *compute_metrics, "% flagged: mean; most"], lines)
    clean = [row["% flagged"] for row in rows if row["noise"] == "clean"]
    recalls = [row["recall"] for row in rows if row["family"] == "separable" and row["wrong"]]
    return (
        f"{table}\n{sum(item > 5 for item in clean)} of {len(clean)} clean problems have over 5% "
        f"of their rows in is_issue. {sum(item < 0.7 for item in recalls)} of {len(recalls)} "
        "separable problems with symmetric noise have a recall under 0.7.\n"
    )


if __name__ == "__main__":
    harness.main("sweep", PRESETS, run, render_results)
