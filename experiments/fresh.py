"""Each feature as a whole fresh process and warm, beside the quickest peer that does its job.

    python -m experiments.fresh          # Five minutes.
    python -m experiments.fresh quick

A process imports, loads the rows, makes one call and exits. The second call has a third fewer rows,
and warm is the best of three such. Run it on a quiet machine.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.common import harness, timing

SCRIPT = """
import sys, time
import numpy as np
{imports}
rows = dict(np.load("rows.npz"))
call = lambda x, y, p, verified, votes: {call}
call(**rows)
fewer, times = {{name: a[: 2 * len(a) // 3] for name, a in rows.items()}}, []
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    call(**fewer)
    times.append(time.perf_counter() - start)
print(times)
"""
CLEANLAB = """
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
cv_probs = lambda x, y: cross_val_predict(LogisticRegression(), x, y, cv=5, method="predict_proba")
issues = lambda x, y: find_label_issues(y, cv_probs(x, y), n_jobs=1)
"""
LEARNER = f"""{CLEANLAB}
from cleanlab.classification import CleanLearning
learn = CleanLearning(LogisticRegression(), find_label_issues_kwargs={{"n_jobs": 1}}).fit
"""
CROWDLAB = f"{CLEANLAB}\nfrom cleanlab.multiannotator import get_label_quality_multiannotator"
FRAME = "\nimport pandas as pd\ntable = lambda x: pd.DataFrame(x).assign(kind=pd.cut(x[:, 0], 9))"
SPARSE = (
    "\nfrom scipy.sparse import csr_array\nwords = lambda x: csr_array(np.tile(x > 1, 9) * 1.0)"
)
SVDJAX = "import svdjax"


class Program(NamedTuple):
    """Its imports, and an expression in the arrays of `_write`."""

    imports: str
    call: str


QUICKEST = Program(CLEANLAB, "issues(x, y)")
FEATURES = {
    "fit_head": (Program(SVDJAX, "svdjax.fit_head(x, y)"), QUICKEST),
    "with verified rows": (
        Program(SVDJAX, "svdjax.fit_head(x, y, verified=verified)"),
        Program(CLEANLAB, "issues(x, np.where(verified < 0, y, verified))"),
    ),
    "with votes": (
        Program(SVDJAX, "svdjax.fit_head(x, svdjax.Votes.from_columns(votes))"),
        Program(
            CROWDLAB,
            "get_label_quality_multiannotator(votes, cv_probs(x, y), verbose=False)",
        ),
    ),
    "with probabilities alone": (
        Program(SVDJAX, "svdjax.fit_head(None, y, probabilities=p)"),
        Program(CLEANLAB, "find_label_issues(y, p, n_jobs=1)"),
    ),
    "on a data frame": (
        Program(SVDJAX + FRAME, "svdjax.fit_head(table(x).astype({'kind': str}), y)"),
        Program(CLEANLAB + FRAME, "issues(pd.get_dummies(table(x)).to_numpy('f4'), y)"),
    ),
    "on a sparse matrix": (
        Program(SVDJAX + SPARSE, "svdjax.fit_head(words(x), y)"),
        Program(CLEANLAB + SPARSE, "issues(words(x), y)"),
    ),
    "RobustClassifier": (
        Program("from svdjax.sklearn import RobustClassifier", "RobustClassifier().fit(x, y)"),
        Program(LEARNER, "learn(x, y)"),
    ),
    "repair": (
        Program(
            f"{SVDJAX}\nhead = {{'kernel': np.load('kernel.npy')}}",
            "svdjax.repair(head, x[300:], y[300:], validation=(x[:300], y[:300]))",
        ),
        Program(LEARNER, "learn(x, y)"),
    ),
    "ridge": (
        Program(SVDJAX, "svdjax.ridge(x, y, penalty=1).block_until_ready()"),
        Program("", "np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ np.eye(p.shape[1])[y])"),
    ),
}
COMMAND: str = "-m svdjax fit rows.npz:x rows.npz:y --output head.npz --overwrite"


@dataclasses.dataclass(frozen=True)
class Config:
    shape: tuple[int, int, int] = (1700, 56, 4)
    """n d c."""
    features: tuple[str, ...] = tuple(FEATURES)
    processes: int = 3
    """A time is the best of so many."""


PRESETS = {"full": Config(), "quick": Config((300, 8, 3), ("fit_head",), 1)}


def _write(directory: Path, shape: tuple[int, int, int]) -> None:
    (n, _, c), (x, y, truth) = shape, timing.generate_rows(*shape, white=False)
    rng, kernel = np.random.default_rng(0), np.linalg.lstsq(x, np.eye(c, dtype=x.dtype)[y])[0]
    votes = np.where(rng.random((n, 5)) < 0.3, rng.integers(c, size=(n, 5)), truth[:, None])
    p, verified = np.exp(5 * x @ kernel), np.where(np.arange(n) < 100, truth, -1)
    p /= p.sum(axis=1, keepdims=True)
    np.savez(directory / "rows.npz", x=x, y=y, p=p, verified=verified, votes=votes)
    np.save(directory / "kernel.npy", 5 * kernel)


def _process(arguments: list[str], directory: Path) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        return timing.process([sys.executable, *arguments], directory, {"XDG_CACHE_HOME": cache})


def _time_program(program: Program, directory: Path, processes: int) -> list[float]:
    """Of the process, the second call and the warm one."""
    script = ["-c", SCRIPT.format(**program._asdict())]
    full = min(_process([*script, "0"], directory)[0] for _ in range(processes))
    later = json.loads(_process([*script, "3"], directory)[1].splitlines()[-1])
    return [full, later[0], min(later)]


def run(config: Config, out: Path) -> dict[str, list[list[float]]]:
    """Our times and the peer's for each feature."""
    with tempfile.TemporaryDirectory() as name:
        _write(directory := Path(name), config.shape)
        result = {
            feature: [
                _time_program(program, directory, config.processes) for program in FEATURES[feature]
            ]
            for feature in config.features
        }
        if "fit_head" in result:
            full = min(_process(COMMAND.split(), directory)[0] for _ in range(config.processes))
            result["svdjax fit"] = [[full], result["fit_head"][1][:1]]
    return result


def render_results(results: dict[str, list[list[float]]], out: Path) -> str:
    """Each cell has our time, the peer's, and the speed-up."""

    def cell(actual: float, peer: float) -> str:
        return (
            f"{timing.format_seconds(actual)}; {timing.format_seconds(peer)} ({peer / actual:.2g}x)"
        )

    rows: list[Any] = [[name, *map(cell, *both), "", ""][:4] for name, both in results.items()]
    return harness.format_table(["svdjax; peer", "process", "second call", "warm"], rows)


if __name__ == "__main__":
    harness.main("fresh", PRESETS, run, render_results)
