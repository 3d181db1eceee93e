"""`fit_head` beside tuned logistic regression, cleanlab and the baselines of `methods`.

    python -m experiments.compare quick                  # Bundled digits, under a minute.
    python -m experiments.compare full --data DIR        # About 30 minutes a seed.
    python -m experiments.compare unseen --fashion DIR   # Data that chose none of the defaults.

`full` reads the files named in `FILES` (see `experiments.build`) from --data, and the
.mat files in --partial if that is given. docs/results.md has the numbers to expect.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import svdjax
from experiments.common import harness, methods, noises, peers, problems
from experiments.common.problems import Problem
from svdjax import datasets

PEERS = ("tuned LR", "+ cleanlab")
PIXEL_GRID = (0.001, 0.003, 0.01, 0.1, 1.0)
CIFAR_GRID = (0.003, 0.01, 0.03, 0.1, 0.3)
SINGLE = ("clean", "symmetric40", "pair40")
TEXT_GRID = (0.3, 1.0, 3.0, 10.0, 30.0)
Peer = tuple[float, ...] | str
"""The values of C for logistic regression, or the name of one of `peers.TREES`."""
FILES: dict[str, tuple[str, Peer, tuple[str, ...]]] = {
    "CIFAR-100": ("cifar100-resnet34.npz", CIFAR_GRID, (*SINGLE, "human", "partial20", "flip20")),
    "Banking77": ("banking77-minilm.npz", TEXT_GRID, (*SINGLE, "feature40")),
    "LabelMe": ("labelme.npz", (0.0001, 0.001, 0.01, 0.1, 1.0), ("clean", "real", "single")),
    "Polarity": ("polarity.npz", TEXT_GRID, ("clean", "real", "single")),
    "TREC": ("trec.npz", TEXT_GRID, ("clean", "real")),
    "Hausa": ("hausa.npz", TEXT_GRID, ("clean", "real")),
    **{
        name: (f"{name.lower()}.npz", TEXT_GRID, ("real",))
        for name in ("tickets", "Yelp", "BABE", "arXiv", "manifesto", "issues")
    },
    "Letter": ("letter.csv.gz", "extra trees", ("clean", "symmetric20")),
    "Adult": ("adult.csv.gz", "boosting", ("clean", "symmetric20")),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Which data to compare on."""

    digits: tuple[str, ...] = ()
    """Label sets to draw for the bundled digits."""
    data: Path | None = None
    """The directory of `FILES`. Those that it lacks are left out."""
    partial: Path | None = None
    """A directory of partial-label .mat files."""
    fashion: Path | None = None
    """The directory of Fashion-MNIST."""
    names: tuple[str, ...] = ()
    """If given, only the rows whose name starts with one of these."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each draws the generated noise anew. Real and clean labels have one run."""
    splits: int = 10
    """Random 50/50 splits of each partial-label set."""


PRESETS = {
    "full": Config(data=Path("data")),
    "quick": Config(digits=("pair40",), seeds=(0,)),
    "unseen": Config(fashion=Path("data/fashion-mnist")),
}


def _list_problems(config: Config, seed: int) -> Iterator[tuple[str, Problem, Peer]]:
    for label_set in config.digits:
        yield (
            f"digits, {label_set}",
            problems.load(None, label_set, seed),
            (0.01, 0.1, 1.0, 3.0, 10.0),
        )
    if config.data:
        present = {
            name: entry for name, entry in FILES.items() if (config.data / entry[0]).exists()
        }
        if not present:
            raise FileNotFoundError(f"{config.data} has none of the files that `compare` reads.")
        for name, (file, peer, label_sets) in present.items():
            for label_set in label_sets:
                problem = problems.load(config.data / file, label_set, seed)
                yield f"{name}, {label_set}", problem, peer
    if config.fashion:
        yield from (
            (name, problem, PIXEL_GRID) for name, problem in _load_fashion(config.fashion, seed)
        )


def _load_fashion(directory: Path, seed: int) -> Iterator[tuple[str, Problem]]:
    images, y, test_images, y_test = datasets.load_fashion_mnist(directory)[:4]
    x = problems.flatten_images(images)
    x_test = problems.flatten_images(test_images)
    rng = np.random.default_rng(0)
    # The fraction of each class that is kept, and the number of training rows.
    subsets: dict[str, tuple[np.ndarray, int]] = {
        "Fashion-MNIST": (np.ones(10), 20_000),
        "imbalanced 50:1": (np.geomspace(1, 0.02, 10), 10_000),
        "2 classes": (np.isin(np.arange(10), (0, 6)), 4000),
        "n < d": (np.ones(10), 400),
    }
    for name, (fractions, rows) in subsets.items():
        train, test = (np.flatnonzero(rng.random(len(a)) < fractions[a]) for a in (y, y_test))
        number = (np.cumsum(fractions > 0) - 1).astype(np.int32)
        truth = number[y[train[:rows]]]
        for label_set in ("clean", "symmetric30", "pair30")[: 2 if truth.max() == 1 else 3]:
            training = (
                (subset := x[train[:rows]]),
                noises.draw_by_name(label_set, truth, subset, seed),
                truth,
            )
            yield f"{name}, {label_set}", Problem(*training, x_test[test], number[y_test[test]])


def _run_svdjax(problem: Problem) -> dict[str, Any]:
    fit = svdjax.fit_head(problem.x, problem.given)
    wrong = problem.wrong()
    return {
        "fit_head": 100 * float(np.mean(fit.predict(problem.x_test) == problem.y_test)),
        "its linear head": problem.accuracy(fit.kernel, fit.bias),
        "experts": fit.experts,
        "wrong": 100 * float(wrong.mean()),
        "lower bound": 100 * fit.noise.rate,
        "is_issue": peers.score_detection(problem, fit.label_quality, fit.is_issue),
        "is_suspect": peers.score_detection(problem, fit.label_quality, fit.is_suspect),
        "precision": float(wrong[fit.is_issue].mean()) if fit.is_issue.any() else None,
    }


def _run_partial_labels(path: Path, splits: int) -> dict[str, Any]:
    x, candidates, truth = datasets.load_partial_labels(path)
    result: dict[str, list[float]] = {"its linear head": [], "fit_head": []}
    for seed in range(splits):
        train, test = np.array_split(np.random.default_rng(seed).permutation(len(x)), 2)
        with warnings.catch_warnings(action="ignore"):
            fit = svdjax.fit_head(x[train], candidates[train])
        for name, head in ("fit_head", fit), ("its linear head", svdjax.Head(fit.kernel, fit.bias)):
            result[name].append(100 * float(np.mean(head.predict(x[test]) == truth[test])))
    return result


def _measure_problem(problem: Problem, peer: Peer, out: Path) -> dict[str, Any]:
    def measure_svdjax() -> dict[str, Any]:
        rows = problem.x, problem.given, int(problem.truth.max()) + 1
        others = {} if isinstance(peer, str) else methods.measure_cached(*rows, problem.accuracy)
        return _run_svdjax(problem) | {"methods": others}

    row = harness.load_or_compute(out, ["svdjax", problem.digest()], measure_svdjax)
    return row | (_run_peers(problem, peer, out) if problem.given.ndim == 1 else {})


def _run_peers(problem: Problem, peer: Peer, out: Path) -> dict[str, Any]:
    measure: Any = peers.run_trees if isinstance(peer, str) else peers.run_peers
    compute, code = functools.partial(measure, problem, peer), [peers, problems, methods]
    return harness.load_or_compute(out, ["peers", problem.digest(), peer], compute, code)


def run(config: Config, out: Path) -> dict[str, Any]:
    """A list of runs for each row of the tables. Seeds that give the same labels count once."""
    rows: dict[str, dict[str, Any]] = {}
    for seed in config.seeds:
        for name, problem, peer in _list_problems(config, seed):
            if name.startswith(config.names or ""):
                rows.setdefault(name, {})[problem.digest()] = _measure_problem(problem, peer, out)
    files = sorted(config.partial.glob("*.mat")) if config.partial else []
    return {
        "rows": {name: list(runs.values()) for name, runs in rows.items()},
        "partial": {path.stem: _run_partial_labels(path, config.splits) for path in files},
    }


def _plot_accuracy(rows: dict[str, Any], path: Path) -> None:
    rows = {name: runs for name, runs in rows.items() if PEERS[0] in runs[0]}
    figure = Figure(figsize=(7.5, 1.1 + 0.28 * len(rows)), layout="constrained")
    ax = figure.subplots()
    for method, marker, colour in (
        ("tuned LR", "o", "0.6"),
        ("+ cleanlab", "x", "C1"),
        ("fit_head", "D", "C0"),
    ):
        means = [np.mean([run[method] for run in runs]) for runs in rows.values()]
        ax.scatter(means, list(rows), marker=marker, c=colour, label=method.replace(" LR", " peer"))
    ax.set(xlabel="true test accuracy, %", axisbelow=True, ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="y", color="0.9")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _format_detection(runs: list[dict[str, Any]]) -> list[str]:
    def average(key: str, figure: str) -> float:
        return float(np.mean([run[key][figure] for run in runs]))

    def format_flags(key: str) -> str:
        if key not in runs[0]:
            return ""
        return f"{average(key, 'f1'):.2f}" if wrong else f"flags {average(key, 'flagged'):.1f}%"

    wrong, bound = (np.mean([run[key] for run in runs]) for key in ("wrong", "lower bound"))
    areas = [
        f"{average(k, 'auroc'):.3f}" for k in ("cleanlab", "is_issue") if wrong and k in runs[0]
    ]
    precisions = [run["precision"] for run in runs if wrong and run["precision"] is not None]
    summaries = map(format_flags, ("cleanlab", "is_suspect", "is_issue"))
    precision = f"{np.mean(precisions):.2f}" if precisions else ""
    return [f"{wrong:.1f}", f"{bound:.1f}", " / ".join(areas), *summaries, precision]


def render_results(results: dict[str, Any], out: Path) -> str:
    """A figure, and tables of accuracy, the baselines, wrong labels and real partial labels."""
    _plot_accuracy(results["rows"], out / "accuracy-beside-peers.png")
    rows, columns = results["rows"].items(), (*PEERS, "its linear head", "fit_head")

    def format_cell(runs: list[dict[str, Any]], column: str) -> str:
        return (
            harness.format_mean_and_std([run[column] for run in runs]) if column in runs[0] else ""
        )

    accuracy = [[name, *(format_cell(runs, column) for column in columns)] for name, runs in rows]
    baselines = [
        [name, *(methods.format_cell([run["methods"] for run in runs], m) for m in methods.METHODS)]
        for name, runs in rows
        if runs[0]["methods"]
    ]
    partial = [
        [name, *(harness.format_mean_and_std(r[c]) for c in columns[-2:])]
        for name, r in results["partial"].items()
    ]
    summaries = ["AUROC: cleanlab / ours", "cleanlab", "is_suspect", "is_issue", "its precision"]
    tables = [
        (["data, labels", "tuned peer", *columns[1:]], accuracy),
        (["data, labels (with LIP)", *methods.METHODS], baselines),
        (
            ["data, labels", "% wrong", "lower bound", *summaries],
            [[name, *_format_detection(runs)] for name, runs in rows],
        ),
        (["data", *columns[-2:]], partial),
    ]
    return "\n".join(harness.format_table(header, body) for header, body in tables if body)


if __name__ == "__main__":
    harness.main("compare", PRESETS, run, render_results)
