"""What a few verified rows are worth on real label noise, beside the plain ways to use them.

    python -m experiments.review curves --data DIR       # About ten minutes.
    python -m experiments.review selection --data DIR    # About five minutes.
    python -m experiments.review coverage --data DIR     # About ten minutes.
    python -m experiments.review quick                   # Bundled digits.

DIR holds the files of `SETS` (see `experiments.problems`). The true labels stand in for a reviewer.
The baselines are a tuned logistic regression on the labels corrected in place, the same with the
verified rows weighted to count as much as all others, and one on the verified rows alone.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import f1_score

import svdjax
from experiments import compare
from experiments.common import harness, peers, problems
from experiments.common.problems import Problem

SETS = {
    "TREC": "real",
    "Hausa": "real",
    "LabelMe": "single",
    "Polarity": "single",
    "CIFAR-100": "human",
    **dict.fromkeys(("tickets", "Yelp", "BABE", "issues", "manifesto"), "real"),
}
"""Entries of `compare.FILES`, and the label set of each."""
ROUND = 50
BASELINES = ("corrected in place", "upweighted", "verified alone")
Review = Callable[[np.ndarray], svdjax.HeadFit]


@dataclasses.dataclass(frozen=True)
class Config:
    """What to measure."""

    data: Path | None = None
    """Without it, the bundled digits with 30% of their labels moved to the next class."""
    names: tuple[str, ...] = tuple(SETS)[:4]
    counts: tuple[int, ...] = (10, 30, 100, 200, 500, 1000)
    """How many random rows are verified."""
    rounds: tuple[int, ...] = ()
    """How many rows are offered in each round."""
    seeds: tuple[int, ...] = (100, 101, 102, 103, 104)
    draws: int = 0
    """For the interval: how many subsets of 800 rows, over all the sets."""


PRESETS = {
    "curves": Config(data=Path("data")),
    "selection": Config(
        data=Path("data"), names=(*tuple(SETS)[5:], "TREC", "Hausa"), counts=(), rounds=(50, 50)
    ),
    "coverage": Config(data=Path("data"), counts=(), rounds=(), seeds=(), draws=200),
    "quick": Config(counts=(30,), rounds=(20,), seeds=(0,), draws=1),
}


def _load_problems(config: Config) -> Iterator[tuple[str, Problem, Any]]:
    if config.data is None:
        yield "digits", problems.load(None, "pair30"), (1.0,)
    for name in config.names if config.data else ():
        file, grid, _ = compare.FILES[name]
        yield name, problems.load(Path(config.data or "", file), SETS[name]), grid


def build_reviewer(problem: Problem) -> Review:
    """`fit_head` given the truth of some rows."""
    rows = np.arange(len(problem.x))
    return lambda checked: svdjax.fit_head(
        problem.x, problem.given, verified=np.where(np.isin(rows, checked), problem.truth, -1)
    )


def run_rounds(
    review: Review, sizes: Sequence[int], fit: svdjax.HeadFit, seed: int = 0
) -> Iterator[svdjax.HeadFit]:
    """Yields the fit after each round of verifying what the last one, or `fit`, asked for."""
    checked = np.zeros(0, int)
    for size in sizes:
        yield (fit := review(checked := np.append(checked, fit.to_review(size, seed=seed))))


def _score_fit(problem: Problem, fit: svdjax.HeadFit) -> dict[str, float]:
    quality, right = fit.label_quality[~fit.is_verified], ~problem.wrong()[~fit.is_verified]
    gaps = np.bincount((10 * quality).astype(int).clip(max=9), quality - right)
    return {
        "svdjax": 100 * float(np.mean(fit.predict(problem.x_test) == problem.y_test)),
        "F1": f1_score(problem.wrong(), fit.is_issue),
        "calibration error": np.abs(gaps).sum() / max(len(quality), 1),
    }


def _score_baselines(
    problem: Problem, checked: np.ndarray, full: Any, grid: Any
) -> dict[str, float]:
    x, truth, labels = problem.x, problem.truth, problem.given.copy()
    labels[checked], weights = truth[checked], np.ones(len(x))
    weights[checked] = max(len(x) / len(checked) - 1, 1)

    def accuracy(model: Any, *rows: Any) -> float:
        return 100 * model.fit(*rows).score(problem.x_test, problem.y_test)

    # A handful of rows cannot be cross-validated.
    alone = peers.tune_regression(x[checked], truth[checked], grid) if len(checked) >= 30 else full
    result = accuracy(full, x, labels), accuracy(full, x, labels, weights / weights.mean())
    return dict(zip(BASELINES, (*result, accuracy(alone, x[checked], truth[checked])), strict=True))


def _measure_random_rows(config: Config, problem: Problem, grid: Any) -> dict[int, Any]:
    review, full = build_reviewer(problem), peers.tune_regression(problem.x, problem.given, grid)
    result = {0: [_score_fit(problem, review(np.zeros(0, int)))]}
    for count in (count for count in config.counts if count < len(problem.x)):
        draws = [np.random.default_rng(s).permutation(len(problem.x))[:count] for s in config.seeds]
        result[count] = [
            _score_fit(problem, review(rows)) | _score_baselines(problem, rows, full, grid)
            for rows in draws
        ]
    return result


def _compare_selections(full: Problem, sizes: Sequence[int], seed: int) -> dict[str, Any]:
    """Test accuracy and the noise interval's coverage, by how the rows were selected."""
    # The most suspect rows follow from the data, so each seed leaves out a twentieth of it.
    problem = _draw_subset(full, seed, int(0.95 * len(full.x)))
    review, rate = build_reviewer(problem), problem.wrong().mean()
    first = review(np.zeros(0, int))
    names = (f"{total} offered" for total in np.cumsum(sizes))
    fits = {
        f"{sizes[0]} random": review(np.arange(sizes[0])),
        f"{sizes[0]} most suspect": review(first.issues.ranked(sizes[0])),
        **dict(zip(names, run_rounds(review, sizes, first, seed), strict=True)),
    }
    return {
        name: (_score_fit(problem, f)["svdjax"], f.noise.interval[0] <= rate <= f.noise.interval[1])
        for name, f in fits.items()
    }


def _draw_subset(problem: Problem, seed: int, size: int) -> Problem:
    rows = np.random.default_rng(seed).permutation(len(problem.x))[:size]
    return problem._replace(x=problem.x[rows], given=problem.given[rows], truth=problem.truth[rows])


def _check_intervals(full: Problem, seed: int) -> dict[str, tuple[bool, float]]:
    """Whether each kind of review's interval holds the true rate, and its width."""
    problem, rounds = _draw_subset(full, seed, 800), 1 + seed % 3
    review, count, wrong = build_reviewer(problem), rounds * ROUND, problem.wrong()
    first = review(np.zeros(0, int))
    fits = {
        "random": review(np.arange(count)),
        "offered": list(run_rounds(review, [ROUND] * rounds, first, seed))[-1],
        "most suspect": review(first.issues.ranked(count)),
    }
    fraction, unchecked = wrong[:count].mean(), 1 - count / len(wrong)
    error = 1.645 * np.sqrt(fraction * (1 - fraction) / count * unchecked)
    ends = {name: fit.noise.interval for name, fit in fits.items()}
    ends["random, by counting"] = fraction - error, fraction + error
    return {name: (low <= wrong.mean() <= high, high - low) for name, (low, high) in ends.items()}


def run(config: Config, out: Path) -> dict[str, Any]:
    """Measures everything anew."""
    sets = list(_load_problems(config))
    with warnings.catch_warnings(action="ignore"):
        curves = {
            name: _measure_random_rows(config, *rest) for name, *rest in sets if config.counts
        }
        selections = {
            name: [_compare_selections(problem, config.rounds, seed) for seed in config.seeds]
            for name, problem, _ in sets
            if config.rounds
        }
        intervals = [
            _check_intervals(sets[k % len(sets)][1], 1000 + k) for k in range(config.draws)
        ]
    return {"curves": curves, "selections": selections, "intervals": intervals}


def _average_key(draws: list[dict[str, float]], key: str) -> float:
    return float(np.mean([draw.get(key, np.nan) for draw in draws]))


def _draw_curves(curves: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(curves), 2.9), layout="constrained")
    for ax, (name, result) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        none, *remainder = result.values()
        counts = list(map(int, result))[1:]
        ax.axhline(
            _average_key(none, "svdjax"), color="0.6", linestyle=":", label="svdjax, none verified"
        )
        for key, colour in (BASELINES[0], "0.4"), (BASELINES[2], "C1"), ("svdjax", "C0"):
            ax.semilogx(
                counts, [_average_key(draws, key) for draws in remainder], ".-", c=colour, label=key
            )
        ax.set(title=name, xlabel="verified rows")
    figure.axes[0].set(ylabel="true test accuracy, %")
    figure.legend(
        *ax.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=5,
        frameon=False,
        fontsize="small",
    )
    figure.savefig(path, dpi=110)


def render_results(results: dict[str, Any], out: Path) -> str:
    """A figure, and tables for random rows, offered rows and the interval."""
    curves, intervals = results["curves"], results["intervals"]
    if curves:
        _draw_curves(curves, out / "verified-rows.png")
    random = [
        [
            f"{name}, {count}",
            *(f"{_average_key(draws, key):.1f}".replace("nan", "") for key in BASELINES),
            f"{_average_key(draws, 'svdjax'):.1f} ± {np.std([d['svdjax'] for d in draws]):.1f}",
            *(f"{_average_key(draws, key):.2f}" for key in ("F1", "calibration error")),
        ]
        for name, result in curves.items()
        for count, draws in result.items()
    ]
    selections = results["selections"]
    kinds = [*next(iter(selections.values()), [{}])[0]]
    means = np.array(
        [np.mean([[*draw.values()] for draw in draws], axis=0) for draws in selections.values()]
    )
    rounds = [[n, *(f"{a:.1f}" for a, _ in m)] for n, m in zip(selections, means, strict=True)]
    if rounds:
        rounds.append(["mean", *(f"{a:.1f}" for a, _ in means.mean(axis=0))])
        rounds.append(["noise rate covered", *(f"{c:.0%}" for _, c in means.mean(axis=0))])
    covered = [
        [kind, *(f"{mean:.1%}" for mean in np.mean([draw[kind] for draw in intervals], axis=0))]
        for kind in (intervals[0] if intervals else ())
    ]
    tables = [
        (["data, verified", *BASELINES, "svdjax", "is_issue's F1", "calibration error"], random),
        (["data", *kinds], rounds),
        (["rows", "covered", "mean width"], covered),
    ]
    return "\n".join(harness.format_table(header, body) for header, body in tables if body)


if __name__ == "__main__":
    harness.main("review", PRESETS, run, render_results)
