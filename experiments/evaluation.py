"""The intervals of `estimate_accuracy` beside counting and prediction-powered inference.

    python -m experiments.evaluation full --data DIR     # About a minute. It needs ppi-python.

The model is a logistic regression on half of a set's noisy labels, so it shares their systematic
errors. Up to 2,000 other rows are the test set, and their true labels stand in for a reviewer.
Counting is Wilson's interval on random rows, and PPI++ gets the agreement with the noisy labels.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import ppi_py  # pyrefly: ignore[missing-import]
import scipy.stats
from sklearn.linear_model import LogisticRegression

import svdjax
from experiments import compare
from experiments.common import harness, problems

REAL = "tickets", "Yelp", "BABE", "arXiv", "manifesto", "issues", "TREC", "Hausa", "LabelMe"
SETS = {name: (name, "real") for name in REAL}
SETS |= {noise: ("Banking77", noise) for noise in ("clean", "symmetric40", "pair40", "feature40")}
METHODS = "counting", "PPI++", "svdjax"


@dataclasses.dataclass(frozen=True)
class Config:
    """The data, and the reviews of each set."""

    data: Path = Path("data")
    verified_count: int = 100
    draws: int = 300


PRESETS = {"full": Config()}


def measure_intervals(problem: problems.Problem, config: Config) -> list[list[float]]:
    """Returns the coverage and the median width of each of `METHODS`."""
    rng, count = np.random.default_rng(100), config.verified_count
    train, test = (half[:2000] for half in np.array_split(rng.permutation(len(problem.x)), 2))
    x = problem.x / problem.x.std() / problem.x.shape[1] ** 0.5
    model = LogisticRegression(C=10, max_iter=200).fit(x[train], problem.given[train])
    p = np.zeros((len(test), problem.truth.max() + 1))
    p[:, model.classes_] = model.predict_proba(x[test])
    given, truth = problem.given[test], problem.truth[test]
    agrees, is_correct = (1.0 * (p.argmax(axis=1) == labels) for labels in (given, truth))

    def compute_bounds(seed: int) -> list[Any]:
        rows, others = np.split(rng.permutation(len(test)), [count])
        counted = scipy.stats.binomtest(int(is_correct[rows].sum()), count)
        ppi = ppi_py.ppi_mean_ci(is_correct[rows], agrees[rows], agrees[others], alpha=0.1)
        selected = svdjax.select_evaluation_rows(p, given, count, seed=seed)
        verified = np.where(np.isin(np.arange(len(test)), selected), truth, -1)
        estimate = svdjax.estimate_accuracy(p, given, verified=verified)
        return [counted.proportion_ci(0.9, "wilson"), np.ravel(ppi), estimate[1:]]

    low, high = np.array([compute_bounds(seed) for seed in range(config.draws)]).T
    coverage = np.mean((low <= is_correct.mean()) & (is_correct.mean() <= high), axis=1)
    return [coverage.tolist(), np.median(high - low, axis=1).tolist()]


def run(config: Config, out: Path) -> dict[str, list[list[float]]]:
    """Measures every set."""
    return {
        name: measure_intervals(problems.load(config.data / compare.FILES[file][0], noise), config)
        for name, (file, noise) in SETS.items()
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    """A table of the widths in points, with the coverage in brackets."""
    rows = [
        [name, *(f"{100 * width:.1f} ({covered:.0%})" for covered, width in zip(*r, strict=True))]
        for name, r in results.items()
    ]
    return harness.format_table(["labels", *METHODS], rows)


if __name__ == "__main__":
    harness.main("evaluation", PRESETS, run, render_results)
