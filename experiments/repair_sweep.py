"""What `repair` does to true accuracy on many generated problems, and whether its report is right.

    python -m experiments.repair_sweep full --first 5000     # 300 repairs, about ten minutes.
    python -m experiments.repair_sweep quick

A problem draws its classes, their imbalance, a kind and rate of noise, a model (logistic regression
at any penalty, or a perceptron that can memorise), whether that is trained with class weights, and
the size of the validation set. One validation set in five is clean. `power` repeats one size and
one noise, to count how often a gain of a given size is applied.
"""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.utils.class_weight import compute_sample_weight

import svdjax
from experiments.common import harness
from svdjax.arrays import threads

NOISES = ("clean", "symmetric", "symmetric", "pair", "to the commonest", "to a near class")
POWER = {"noise": "symmetric", "rate": 0.5, "validation": 200, "clean validation": False}
POWER |= {"classes": 10, "imbalance": 1, "weighted": False, "rows": 4000}
TEST_ROWS = 10_000
VERIFIED_ROWS = 100


@dataclasses.dataclass(frozen=True)
class Config:
    """Which seeds to draw."""

    first: int = 0
    problems: int = 300
    validation: bool = True
    """Whether `repair` gets the validation rows."""
    power: bool = False
    """Whether every problem is fixed as in `POWER`."""


PRESETS = {"full": Config(), "power": Config(power=True), "quick": Config(problems=2)}


class Case(NamedTuple):
    """A trained head, and its rows: for training, validation and the test."""

    about: dict[str, Any]
    params: dict[str, np.ndarray]
    layers: list[list[np.ndarray]]
    given: list[np.ndarray]
    truth: list[np.ndarray]


def _add_noise(
    rng: Any, kind: str, rate: float, truth: np.ndarray, nearness: np.ndarray
) -> np.ndarray:
    n, c = nearness.shape
    wrong = {
        "clean": truth,
        "symmetric": (truth + rng.integers(1, c, n)) % c,
        "pair": (truth + 1) % c,
        "to the commonest": 0 * truth,
        "to a near class": np.where(np.eye(c, dtype=bool)[truth], -np.inf, nearness).argmax(axis=1),
    }[kind]
    return np.where(rng.random(n) < rate, wrong, truth)


def draw_case(seed: int, **fixed: Any) -> Case:
    """The problem of this seed, with any of its choices fixed."""
    rng = np.random.default_rng([seed, 11])
    choices: dict[str, Any] = {
        "classes": (2, 2, 3, 5, 10, 20),
        "width": (16, 64, 256),
        "rows": (500, 1500, 4000),
        "imbalance": (1, 1, 5, 20),
        "weighted": (False, False, True),
        "noise": NOISES,
        "rate": (0.1, 0.2, 0.3, 0.4),
        "model": (0.01, 1.0, 100.0, "perceptron"),
        "validation": (50, 100, 200, 500, 2000),
        "clean validation": (False, False, False, False, True),
        "distance": (2.5, 3.5, 5.0),
    }
    about = {name: values[rng.integers(len(values))] for name, values in choices.items()} | fixed
    c, d, sizes = about["classes"], about["width"], (about["rows"], about["validation"], TEST_ROWS)
    means = rng.normal(size=(c, d)) * (about["distance"] + np.log(c / 2)) / np.sqrt(2 * d)
    mixing = np.linalg.qr(rng.normal(size=(d, d)))[0] * np.geomspace(2, 0.5, d)
    fractions = np.geomspace(about["imbalance"], 1, c)
    xs, given, truth = [], [], []
    for split, size in enumerate(sizes):
        y = np.r_[np.arange(c), rng.choice(c, size, p=fractions / fractions.sum())][:size]
        x = means[y] + rng.normal(size=(size, d))
        kind = "clean" if split and about["clean validation"] else about["noise"]
        labels = _add_noise(rng, kind, about["rate"], y, x @ means.T)
        given.append(np.where(np.arange(size) < c, y, labels))
        xs.append((x @ mixing).astype(np.float32))
        truth.append(y)
    weights = compute_sample_weight("balanced" if about["weighted"] else None, given[0])
    if about["model"] == "perceptron":
        net = MLPClassifier((64,), max_iter=60, learning_rate_init=3e-3, random_state=seed)
        net.fit(xs[0], given[0], sample_weight=weights)
        layers = [[x, np.maximum(x @ net.coefs_[0] + net.intercepts_[0], 0)] for x in xs]
        params = {"kernel": net.coefs_[1], "bias": net.intercepts_[1]}
    else:
        model = LogisticRegression(C=about["model"], max_iter=200).fit(xs[0], given[0], weights)
        layers, params = [[x] for x in xs], {"kernel": model.coef_.T, "bias": model.intercept_}
    return Case(about, params, layers, given, truth)


def score_head(case: Case, params: dict[str, np.ndarray]) -> dict[str, float]:
    """True accuracy, the recall of the rarest class and the log loss, on the test rows."""
    scores, truth = case.layers[2][-1] @ params["kernel"] + params["bias"], case.truth[2]
    scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    right = scores.argmax(axis=1) == truth
    losses = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(truth)), truth]
    return {
        "accuracy": 100 * right.mean(),
        "recall": 100 * right[truth == truth.max()].mean(),
        "log loss": losses.mean(),
    }


def run_case(case: Case, validation: bool = True) -> dict[str, Any]:
    """One repair. A refusal counts as a model that was kept."""
    rows = np.arange(len(case.truth[1]))  # Independent draws, so the first ones are a sample.
    arguments: dict[str, Any] = {"validation": validation and (case.layers[1][-1], case.given[1])}
    if validation:
        arguments["validation_verified"] = np.where(rows < VERIFIED_ROWS, case.truth[1], -1)
    result = {**case.about, "before": (before := score_head(case, case.params))}
    try:
        params, report = svdjax.repair(case.params, case.layers[0], case.given[0], **arguments)
    except ValueError as error:
        return result | {"after": before, "changed": False, "refused": str(error), "intervals": []}
    intervals = [report.accuracy_before, report.accuracy_after] if report.accuracy_before else []
    return result | {
        "after": score_head(case, params),
        "changed": report.changed,
        "intervals": intervals,
    }


def _run_seed(config: Config, seed: int) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        case = draw_case(seed, **(POWER if config.power else {}))
    result = run_case(case, config.validation) | {"seed": seed}
    if config.power:  # What there is to gain, by a head that no validation row chose.
        fit = svdjax.fit_head(case.layers[0][-1], case.given[0], linear=True)
        result["available"] = score_head(case, {"kernel": fit.kernel, "bias": fit.bias})
    return result


def run(config: Config, out: Path) -> list[dict[str, Any]]:
    """Repairs everything anew."""
    with threads.limit_blas_to_one_thread():
        return [_run_seed(config, config.first + number) for number in range(config.problems)]


def _compute_gain(row: dict[str, Any], measure: str = "accuracy", side: str = "after") -> float:
    return row[side][measure] - row["before"][measure]


def _summarize(name: str, rows: list[dict[str, Any]]) -> list[Any]:
    gains = np.array([_compute_gain(row) for row in rows])
    covered = [
        low <= row[side]["accuracy"] / 100 <= high
        for row in rows
        for side, (_, low, high) in zip(("before", "after"), row["intervals"], strict=False)
    ]
    counts = len(rows), sum(row["changed"] for row in rows), sum("refused" in row for row in rows)
    coverage = f"{np.mean(covered):.0%}" if covered else ""
    return [
        name,
        *counts,
        f"{gains.mean():+.1f}",
        sum(gains < -0.5),
        f"{gains.min():+.1f}",
        coverage,
    ]


def render_results(results: list[dict[str, Any]], out: Path) -> str:
    """Gains, losses and the intervals' coverage, by kind of noise or by the gain there is."""
    groups = {kind: [row for row in results if row["noise"] == kind] for kind in NOISES}
    if "available" in results[0]:
        groups = {
            f"{low} to {high} points to gain": [
                row for row in results if low <= _compute_gain(row, side="available") < high
            ]
            for low, high in ((2, 4), (4, 8), (8, 100))
        }
    groups |= {"with class weights": [row for row in results if row["weighted"]], "all": results}
    header = ["problems", "tried", "changed", "refused", "mean gain", "lose over 0.5", "worst"]
    rows = [_summarize(name, rows) for name, rows in groups.items() if rows]
    return harness.format_table([*header, "covered"], rows)


if __name__ == "__main__":
    harness.main("repair_sweep", PRESETS, run, render_results)
