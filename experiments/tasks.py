"""`fit_multilabel` and `fit_regression` beside cleanlab with tuned linear models.

    python -m experiments.tasks full --data DIR      # About three minutes.
    python -m experiments.tasks speed

DIR holds morals.npz and movies.npz, in the form of `experiments.common.problems`, with `y_real` and
for movies `y_single`. A rating counts as wrong if it is off by more than `RATING_TOLERANCE`.
"""

import dataclasses
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cleanlab.multilabel_classification import filter as tag_filter
from cleanlab.multilabel_classification import rank as tag_rank
from cleanlab.regression.learn import CleanLearning
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import f1_score, log_loss, r2_score, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

import svdjax
from experiments.common import harness, timing
from experiments.common.problems import Problem

RATING_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Config:
    """The data."""

    data: Path | None = None
    seed: int = 100
    tag_shape: tuple[int, int, int] = (3000, 64, 10)
    """Rows, features and tags of the generated data."""
    regression_shape: tuple[int, int] = (3000, 64)
    noise_rates: tuple[float, ...] = (0, 0.2)


PRESETS = {
    "full": Config(Path("data")),
    "speed": Config(None, 100, (50_000, 384, 100), (200_000, 384), (0.2,)),
}


def generate_tags(shape: tuple[int, int, int], rate: float, seed: int) -> Problem:
    """Each tag shifts the features. A fraction `rate` of the rows lose a tag or gain one."""
    (n, d, c), rng = shape, np.random.default_rng(seed)
    truth = np.less(rng.random((n + 3000, c)), np.geomspace(3, 1, c) / c)
    x = rng.standard_normal((len(truth), d), np.float32)
    x += truth @ (rng.standard_normal((c, d), np.float32) * 5.5 / d**0.5)
    x *= np.float32(np.geomspace(1, 0.2, d))
    given, rows = truth[:n].copy(), np.flatnonzero(rng.random(n) < rate)
    is_removal = rng.random((len(rows), 1)) < 0.5
    given[rows, (rng.random((len(rows), c)) + (given[rows] == is_removal)).argmax(axis=1)] ^= True
    return Problem(x[:n], given, truth[:n], x[n:], truth[n:])


def generate_targets(shape: tuple[int, int], rate: float, seed: int) -> Problem:
    """A linear target with R^2 = 0.92. A fraction `rate` of the rows get another row's."""
    (n, d), rng = shape, np.random.default_rng(seed)
    x = rng.standard_normal((n + 3000, d), np.float32)
    x *= np.float32(np.geomspace(1, 0.2, d))
    signal = x @ rng.standard_normal(d, np.float32)
    truth = signal / signal.std() + 0.3 * rng.normal(size=len(x))
    given = np.where(rng.random(n) < rate, rng.permutation(truth[:n]), truth[:n])
    return Problem(x[:n], given, truth[:n], x[n:], truth[n:])


def run_tag_peer(x: np.ndarray, tags: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns a tuned logistic regression for each tag, cleanlab's scores and its flags."""
    split, scale = len(x) * 4 // 5, 1 / x.var(axis=0).sum()

    def measure_loss(model: Any) -> float:
        p = model.fit(x[:split], tags[:split]).predict_proba(x[split:])
        return log_loss(tags[split:].ravel(), p.ravel())

    models = (OneVsRestClassifier(LogisticRegression(C=c * scale)) for c in (0.3, 3, 30, 300))
    model, lists = min(models, key=measure_loss), [np.flatnonzero(row).tolist() for row in tags]
    p = cross_val_predict(model, x, tags, cv=KFold(5), method="predict_proba")
    flags = np.isin(
        np.arange(len(x)), tag_filter.find_label_issues(lists, p, "self_confidence", n_jobs=1)
    )
    return model.fit(x, tags), tag_rank.get_label_quality_scores(lists, p), flags


def run_regression_peer(x: np.ndarray, y: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns cleanlab's `CleanLearning` on a tuned ridge, its scores and its flags."""
    alphas = x.var(axis=0).sum() * np.logspace(-3, 2, 11)
    model = CleanLearning(Ridge(RidgeCV(alphas).fit(x[:20_000], y[:20_000]).alpha_), seed=0).fit(
        x, y
    )
    issues = model.get_label_issues()
    return model, issues["label_quality"].to_numpy(), issues["is_label_issue"].to_numpy()


def compare_methods(problem: Problem, is_wrong: np.ndarray) -> list[str]:
    """Returns the test score, AUROC, F1 and time, each for cleanlab and then for svdjax."""
    x, given, is_tags = problem.x, problem.given, problem.given.ndim == 2
    start = time.perf_counter()
    fit = (svdjax.fit_multilabel if is_tags else svdjax.fit_regression)(x, given)
    middle, memory = time.perf_counter(), timing.get_peak_memory()
    peer = (run_tag_peer if is_tags else run_regression_peer)(x, given)
    times, scores = (time.perf_counter() - middle, middle - start), []
    for model, quality, flags in peer, (fit, fit.label_quality, fit.is_suspect):
        pair = problem.y_test, model.predict(problem.x_test)
        test_score = f1_score(*pair, average="micro") if is_tags else r2_score(*pair)
        area = roc_auc_score(is_wrong, -quality) if is_wrong.any() else np.nan
        scores.append(
            [test_score, area, f1_score(is_wrong, flags) if is_wrong.any() else flags.mean()]
        )
    cells = [f"{a:.3f} / {b:.3f}".replace("nan / nan", "") for a, b in zip(*scores, strict=True)]
    return [*cells, f"{times[0] / times[1]:.0f}x", f"{memory:.1f}"]


def _load_real_problems(directory: Path) -> Iterator[tuple[str, Problem]]:
    for name, label_sets in ("morals", ("train", "real")), ("movies", ("train", "real", "single")):
        file = np.load(directory / f"{name}.npz")
        x, x_test = (file[key].astype(np.float32) for key in ("x_train", "x_test"))
        if name == "movies":  # Word counts.
            x, x_test = np.log1p(x), np.log1p(x_test)
        for key in label_sets:
            problem = Problem(x, file[f"y_{key}"], file["y_train"], x_test, file["y_test"])
            yield f"{name}, {key.replace('train', 'clean')}", problem


def _compare_generated(generate: Any, shape: tuple[int, ...], rate: float, seed: int) -> list[str]:
    problem = generate(shape, rate, seed)
    return compare_methods(problem, (problem.given != problem.truth).reshape(shape[0], -1).any(1))


def run(config: Config, out: Path) -> list[list[str]]:
    """Measures each generated problem in a fresh process, and then the real ones."""
    kinds = (
        ("tags", generate_tags, config.tag_shape),
        ("targets", generate_targets, config.regression_shape),
    )
    rows = [
        [
            f"generated {name}, {rate:.0%} wrong",
            *timing.run_in_process(_compare_generated, generate, shape, rate, config.seed),
        ]
        for name, generate, shape in kinds
        for rate in config.noise_rates
    ]
    with warnings.catch_warnings(action="ignore"):
        for name, problem in _load_real_problems(config.data) if config.data else ():
            errors = abs(1.0 * problem.given - problem.truth).reshape(len(problem.x), -1)
            rows.append([name, *compare_methods(problem, errors.max(axis=1) > RATING_TOLERANCE)])
    return rows


def render_results(results: list[list[str]], out: Path) -> str:
    """One table. On clean labels, the fraction flagged stands in for F1."""
    header = ["cleanlab / svdjax", "test micro-F1 or R²", "AUROC", "F1", "speed-up", "peak GB"]
    return harness.format_table(header, results)


if __name__ == "__main__":
    harness.main("tasks", PRESETS, run, render_results)
