"""Rows from a file: memory, the fraction of the matmul rate, growth with n, and float32 accuracy.

    python -m experiments.scale         # 11 GB of disk in --out, and 25 minutes on two cores.
    python -m experiments.scale quick

Memory is the most that the process held outside the page cache.
"""

import dataclasses
import functools
import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import svdjax
from experiments.common import harness, literal, timing
from experiments.speed import GRID, Shape


@dataclasses.dataclass(frozen=True)
class Config:
    """Shapes are n d c. None leaves a part out."""

    closed_forms: Shape | None = (1_300_000, 2048, 1000)
    """For `lip` and `ridge` from a file, on a tenth of the rows and then on all."""
    long: Shape | None = (10_000_000, 32, 10)
    """For the accuracy of float32."""
    fit: Shape | None = (200_000, 2048, 1000)
    """For `fit_head` from a file."""
    peer_seconds: float = 900
    """When to stop cleanlab on `fit`; 0 leaves it out."""


PRESETS = {"full": Config(), "quick": Config((5000, 16, 4), (5000, 4, 2), None, 0)}


def _write(path: Path, shape: Shape) -> np.ndarray:
    n, d, c = shape
    file, labels = np.lib.format.open_memmap(path, "w+", np.float32, (n, d)), []
    for start in range(0, n, 4096):
        x, given, _ = timing.generate_rows(min(4096, n - start), d, c, seed=start + 1)
        file[start : start + len(x)] = x
        labels.append(given)
    file.flush()
    return np.concatenate(labels)


def _measure_memory(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    samples, done = [timing.get_memory()], threading.Event()

    def poll_memory() -> None:
        while not done.wait(0.02):
            samples.append(timing.get_memory())

    threading.Thread(target=poll_memory, daemon=True).start()
    with timing.Timer() as timer:
        result = jax.block_until_ready(call())
    done.set()
    return result, {"seconds": timer.seconds, "GB": max(samples)}


def time_closed_forms(path: Path, y: np.ndarray, c: int) -> dict[str, Any]:
    """The operations counted are those of X U for `lip`, and of the full X^T X for `ridge`."""
    x, rate = np.load(path, mmap_mode="r"), timing.measure_matmul_rate()
    (n, d), w = x.shape, np.random.default_rng(0).standard_normal((x.shape[1], c), np.float32)
    rank, result = int(0.8 * min(d, c)), {}
    calls: dict[str, tuple[Callable[[int], Any], float]] = {
        "lip": (lambda n: svdjax.lip(w, x[:n], y[:n], rank=rank), 2 * d * (min(d, c) - rank)),
        "ridge": (lambda n: svdjax.ridge(x[:n], y[:n], penalty=1.0, num_classes=c), 2 * d * d),
    }
    for name, (call, work) in calls.items():
        call(4097)
        tenth, full = (_measure_memory(functools.partial(call, rows))[1] for rows in (n // 10, n))
        result[name] = full | {
            "share of the matmul rate": n * work / full["seconds"] / rate,
            "over a tenth of the rows": full["seconds"] / tenth["seconds"],
        }
    return result


def check_long_sums(shape: Shape) -> dict[str, Any]:
    """Relative errors against float64 NumPy, for each way in which rows can arrive."""
    jax.config.update("jax_num_cpu_devices", 2)
    (n, d, c), (x, y, _) = shape, timing.generate_rows(*shape)
    x += 3
    w = np.random.default_rng(0).standard_normal((d, c))
    exact = x.astype(float), np.eye(c)[y]
    expected = literal.solve_ridge(*exact, 1.0), literal.apply_lip(w, *exact, 0)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))

    def both(*data: Any) -> tuple[jax.Array, jax.Array]:
        return svdjax.ridge(*data, penalty=1.0, num_classes=c), svdjax.lip(w, *data, rank=0)

    results = {
        "NumPy array": both(x, y),
        "batches": both(
            svdjax.Batches([(x[i : i + 1000], y[i : i + 1000]) for i in range(0, n, 1000)])
        ),
        "sharded": both(*jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("rows")))),
        "under jit": jax.jit(both)(x, y),
    }
    return {
        f"{n:,} rows, {name}": {
            f"error of {call}": literal.measure_error(np.asarray(actual), right)
            for call, actual, right in zip(("ridge", "lip"), result, expected, strict=True)
        }
        for name, result in results.items()
    }


def fit(path: Path, y: np.ndarray, c: int) -> dict[str, Any]:
    """`fit_head` from a file, with its accuracy on fresh rows."""
    x = np.load(path, mmap_mode="r")
    head, result = _measure_memory(lambda: svdjax.fit_head(x, y))
    x_test, _, truth = timing.generate_rows(10_000, x.shape[1], c, seed=1, white=False)
    result["test accuracy"] = 100 * float(np.mean(head.predict(x_test) == truth))
    return result


def _run_cleanlab(path: Path, y: np.ndarray) -> None:
    from experiments.common import peers

    x = np.load(path)
    peers.run_cleanlab(peers.tune_regression(x, y, GRID), x, y)


def _run_with_timeout(limit: float, path: Path, y: np.ndarray) -> dict[str, float]:
    process = multiprocessing.get_context("spawn").Process(target=_run_cleanlab, args=(path, y))
    with timing.Timer() as timer:
        process.start()
        process.join(limit)
    result = {"seconds" if process.exitcode == 0 else "unfinished after": timer.seconds}
    process.kill()
    return result


def run(config: Config, out: Path) -> dict[str, Any]:
    """Measures each part in a fresh process."""
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(dir=out) as directory:
        path = Path(directory, "features.npy")
        if shape := config.closed_forms:
            result = timing.run_in_process(time_closed_forms, path, _write(path, shape), shape[2])
            results |= {f"{name}, {shape}": value for name, value in result.items()}
        if config.long:
            results |= timing.run_in_process(check_long_sums, config.long)
        if shape := config.fit:
            x, y, _ = timing.generate_rows(*shape, white=False)
            np.save(path, x)
            del x
            results[f"fit_head, {shape}"] = timing.run_in_process(fit, path, y, shape[2])
            if config.peer_seconds:
                results["tuning + cleanlab"] = _run_with_timeout(config.peer_seconds, path, y)
    return results


def render_results(results: dict[str, Any], out: Path) -> str:
    """One line for each part."""
    rows = [
        [name, ", ".join(f"{k}: {v:.3g}" for k, v in row.items())] for name, row in results.items()
    ]
    return harness.format_table(["part", "measured"], rows)


if __name__ == "__main__":
    harness.main("scale", PRESETS, run, render_results)
