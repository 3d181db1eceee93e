"""How a fit's time and memory grow with the rows, and how fast input past a limit is refused.

    python -m experiments.growth         # Three minutes.
    python -m experiments.growth quick

Memory is the most that NumPy and Python allocate during a call, which leaves out the input.
"""

import dataclasses
import sys
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import scipy.sparse

import svdjax
from experiments.common import harness, timing

WIDTH, CLASSES = 16, 5
SPARE_BYTES = 2**28
"""What a process may still allocate while it refuses an input."""
PARTS = (
    *("linear", "nonlinear", "sparse"),
    *("sets", "votes", "verified", "probabilities", "groups"),
)


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int = 20_000
    """And then ten times as many."""
    parts: tuple[str, ...] = PARTS
    """Learners and kinds of label."""
    limits: bool = True


PRESETS = {"full": Config(), "quick": Config(300, ("linear",), limits=False)}


def build_arguments(part: str, n: int) -> dict[str, Any]:
    """Of a `fit_head` in which that part, and nothing else, is added to the linear learners."""
    rng, (x, y, truth) = np.random.default_rng(0), timing.generate_rows(n, WIDTH, CLASSES)
    plain = {"features": x, "labels": y, "linear": True}
    if part == "nonlinear":
        x[:, : WIDTH // 2] *= rng.choice(
            np.array([-1, 1], x.dtype), (n, 1)
        )  # Which no line can follow.
        return {"features": x, "labels": y}
    if part == "sparse":
        words = (rng.zipf(1.3, (n, 20)) + 7 * truth[:, None] * (rng.random((n, 20)) < 0.2)) % 5000
        cells = np.ones(words.size, np.float32), words.ravel(), 20 * np.arange(n + 1)
        return plain | {"features": scipy.sparse.csr_array(cells, (n, 5000))}
    right = np.eye(CLASSES, dtype=bool)[truth]
    votes = np.where(rng.random((n, 3)) < 0.3, rng.integers(CLASSES, size=(n, 3)), truth[:, None])
    p = np.exp(2 * right + rng.normal(size=right.shape))
    extra: dict[str, dict[str, Any]] = {
        "linear": {},
        "sets": {"labels": right | (rng.random(right.shape) < 0.3)},
        "votes": {"labels": svdjax.Votes.from_columns(votes)},
        "verified": {"verified": np.where(np.arange(n) < 200, truth, -1)},
        "probabilities": {"probabilities": p / p.sum(axis=1, keepdims=True)},
        "groups": {"groups": np.arange(n) // 4},
    }
    return plain | extra[part]


def measure_growth(part: str, n: int) -> dict[str, Any]:
    """The seconds and bytes at n rows and at 10 n."""
    result: dict[str, Any] = {"seconds": [], "bytes": []}
    for given in build_arguments(part, n), build_arguments(part, 10 * n):
        tracemalloc.start()
        fit = svdjax.fit_head(**given)
        result["bytes"].append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        with timing.Timer() as timer:
            svdjax.fit_head(**given)
        result["seconds"].append(timer.seconds)
        if part == "nonlinear" and not fit.experts:
            warnings.warn("No non-linear learner joined the head.", stacklevel=1)
    return result | {"rows": n}


def build_oversized_calls() -> dict[str, Callable[[], Any]]:
    """A call for each stated limit, with input just past it that takes little memory itself."""
    wide, y = np.broadcast_to(np.float32(1), (20_000, 16_385)), np.arange(20_000) % 2
    x, many = np.random.default_rng(0).standard_normal((40_000, 2), np.float32), np.arange(40_000)
    head, words = {"kernel": np.ones((16_385, 2), np.float32)}, scipy.sparse.eye_array(40_000)
    narrow, limit = {"kernel": np.ones((2, 16_385), np.float32)}, many % 16_385
    names = [None, *(f"class {k}" for k in many[1:])]
    return {
        "features, fit_head": lambda: svdjax.fit_head(wide, y),
        "features, ridge": lambda: svdjax.ridge(wide, y, penalty=1),
        "features, batches": lambda: svdjax.moments(svdjax.Batches([(wide[:9], y[:9])] * 10**6)),
        "features, bounds": lambda: svdjax.perturbation_bounds(wide, y, penalty=1, rate=0.1),
        "features, repair": lambda: svdjax.repair(head, wide, y, validation=(wide, y)),
        "classes, ridge": lambda: svdjax.ridge(x, many % 32_769, penalty=1),
        "classes, fit_head": lambda: svdjax.fit_head(x, limit),
        "classes, repair": lambda: svdjax.repair(narrow, x, limit, validation=(x, limit)),
        "classes, names with gaps": lambda: svdjax.fit_head(x, names),
        "sparse columns times classes": lambda: svdjax.fit_head(words, many % 1700),
        "votes": lambda: svdjax.fit_head(x, svdjax.Votes(many, many, many % 3400)),
    }


def time_refusals() -> dict[str, float]:
    """The seconds until each is refused. On Linux, memory is capped meanwhile."""
    calls, result = build_oversized_calls(), {}
    svdjax.lip(np.eye(2), np.eye(2), np.arange(2), rank=1)  # JAX starts its threads.
    _ = svdjax.fit_head, svdjax.repair
    if sys.platform == "linux":
        validation = psutil.Process().memory_info().data
        psutil.Process().rlimit(
            psutil.RLIMIT_DATA, (validation + SPARE_BYTES, psutil.RLIM_INFINITY)
        )
    for name, call in calls.items():
        with timing.Timer() as timer:
            try:
                call()
            except ValueError as error:
                if "limit" not in str(error):
                    raise
            else:
                raise SystemExit(f"Not refused: {name}")
        result[name] = timer.seconds
    return result


def run(config: Config, out: Path) -> dict[str, Any]:
    return {
        "growth": {part: measure_growth(part, config.rows) for part in config.parts},
        "limits": timing.run_in_process(time_refusals) if config.limits else {},
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    rows = []
    for part, result in results["growth"].items():
        (few, many), (less, extra) = result["seconds"], result["bytes"]
        added = f"{(extra - less) / (9 * result['rows']):.0f}"
        rows.append(
            [part, timing.format_seconds(many), f"{many / few:.1f}x", f"{extra / 1e6:.0f}", added]
        )
    header = ["part", "time", "over a tenth of the rows", "MB", "bytes for each added row"]
    limits = [[name, timing.format_seconds(time)] for name, time in results["limits"].items()]
    tables = (header, rows), (["past the limit on", "refused in"], limits)
    return "\n".join(harness.format_table(*table) for table in tables if table[1])


if __name__ == "__main__":
    harness.main("growth", PRESETS, run, render_results)
