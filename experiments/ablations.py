"""What each of `svdjax.fit.Settings` is worth, on the kind of data that it is there for.

    python -m experiments.ablations full --data DIR    # About ten minutes.
    python -m experiments.ablations quick

Real sets are scored on a fifth of their training rows, held back with their true labels.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import svdjax
from experiments import sweep
from experiments.common import generated, harness, problems, timing
from experiments.common.problems import Problem
from svdjax.fit import Settings

FAMILIES: dict[str, Callable[[dict[str, Any]], bool]] = {
    "clean": lambda d: d["noise"] == "clean",
    "copies": lambda d: d["copies"] and d["shape"][0] < 1500,
    "curved": lambda d: d["family"] == "curved" and d["shape"][0] < 1000,
}
REAL = {
    "tickets": ("tickets.npz", "real"),
    "TREC": ("trec.npz", "real"),
    "Letter": ("letter.csv.gz", "symmetric20"),
    "Adult": ("adult.csv.gz", "clean"),
    "Banking77": ("banking77-minilm.npz", "pair40"),
}
ABLATIONS: list[tuple[str, dict[str, Any]]] = [
    # The data, and the change.
    ("corrupted", {"clip": 1e6}),
    ("copies", {"duplicate_distance": 0}),
    ("clean", {"noise_penalty": 0}),
    ("clean", {"geometry": 0}),
    ("tight", {"geometry": 0}),
    ("outliers", {"outlier_distance": np.inf}),
    ("curved", {"prototypes": 0}),
    ("tickets", {"geometry": 0}),
    ("TREC", {"geometry": 0}),
    ("Banking77", {"iterations": 2}),
    ("Banking77", {"solver_steps": 1}),
    ("Adult", {"knots": 0}),
    ("Letter", {"prototypes": 256}),
]
FIGURES = {"accuracy": 1, "log loss": 3, "% flagged": 1, "F1": 2, "seconds": 1}


@dataclasses.dataclass(frozen=True)
class Config:
    """What to run."""

    data: Path | None = Path("data")
    """The directory of the real sets."""
    problems: int = 20
    """How many of each generated kind."""
    only: tuple[str, ...] = ()
    """The kinds of data to keep to."""


PRESETS = {"full": Config(), "quick": Config(None, problems=2, only=("corrupted",))}


def _draw_two_classes(name: str, seed: int) -> Problem:
    """Tight ones with a fifth of the labels wrong, or one corrupted cell."""
    rng = np.random.default_rng(seed)
    fraction, gap, rows = {"tight": (0.5, 30, 300), "corrupted": (0.5, 2, 1000)}[name]
    truth = (rng.random(rows + 4000) < fraction).astype(np.int32)
    x = rng.normal(size=(len(truth), 10)) + gap * np.outer(truth, np.eye(10)[0])
    given = truth[:rows] ^ (rng.random(rows) < 0.2 * (name == "tight"))
    x[0, 0] += 1e4 * (name == "corrupted")
    return Problem(x[:rows], given, truth[:rows], x[rows:], truth[rows:])


def _list_problems(name: str, config: Config) -> Iterator[Problem]:
    if name in ("tight", "corrupted"):
        yield from (_draw_two_classes(name, seed) for seed in range(config.problems))
    elif name == "outliers":  # A twentieth of the rows are far off, and have random labels.
        for seed in range(config.problems):
            x, _, truth = timing.generate_rows(4400, 64, 10, seed)
            rng, given = np.random.default_rng(seed), truth[:400].copy()
            x[:20], given[:20] = 4 * rng.normal(size=(20, 64)), rng.integers(10, size=20)
            yield Problem(x[:400], given, truth[:400], x[400:], truth[400:])
    elif name in FAMILIES:
        sampled = (p for d, p, _ in map(generated.draw, itertools.count()) if FAMILIES[name](d))
        yield from itertools.islice(sampled, config.problems)
    elif config.data and (config.data / REAL[name][0]).exists():
        x, given, truth, *_ = problems.load(config.data / REAL[name][0], REAL[name][1])
        fold = np.random.default_rng(1).permutation(len(x)) % 5
        for validation in (fold == k for k in range(min(5, -(-10_000 // len(x))))):
            yield Problem(
                x[~validation],
                given[~validation],
                truth[~validation],
                x[validation],
                truth[validation],
            )


def _compute_means(subset: list[Problem], settings: Settings) -> dict[str, float]:
    rows = []
    for problem in subset:
        timer, classes = timing.Timer(), problem.truth.max() + 1
        with warnings.catch_warnings(action="ignore"):
            fit = svdjax.fit_head(problem.x, problem.given, num_classes=classes, settings=settings)
        rows.append({"seconds": timer.lap()} | sweep.compute_metrics(fit, problem))
    return {name: float(np.mean([row[name] for row in rows])) for name in FIGURES}


def run(config: Config, out: Path) -> list[dict[str, Any]]:
    """Each change beside the defaults, on the same problems."""
    rows = []
    for name, group in itertools.groupby(ABLATIONS, key=lambda ablation: ablation[0]):
        subset = list(_list_problems(name, config)) if name in (config.only or [name]) else []
        known: dict[Settings, dict[str, float]] = {}
        for _, change in group if subset else ():
            pair = Settings(), Settings(**change)
            known |= {item: _compute_means(subset, item) for item in pair if item not in known}
            label = ", ".join(f"{key} = {value}" for key, value in change.items())
            rows.append({"data": name, "change": label, "means": [known[item] for item in pair]})
    return rows


def render_results(rows: list[dict[str, Any]], out: Path) -> str:
    """Each figure with the default, then with the change."""
    lines = [
        [
            f"`{row['change']}`",
            row["data"],
            *(" → ".join(f"{m[f]:.{d}f}" for m in row["means"]) for f, d in FIGURES.items()),
        ]
        for row in rows
    ]
    return harness.format_table(["change", "data", *FIGURES], lines)


if __name__ == "__main__":
    harness.main("ablations", PRESETS, run, render_results)
