"""Timing calls side by side, and the machine's floors to hold them against."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import psutil


class Times(NamedTuple):
    """Seconds for the first call, compilation included, and for the best later one."""

    first: float
    warm: float
    result: Any = None  # Of the last call.

    def row(self) -> dict[str, float]:
        """Without the result."""
        return {"first": self.first, "warm": self.warm}


class Timer:
    """Has the `format_seconds` that its `with` block took."""

    def __init__(self) -> None:
        self.seconds, self._start = 0.0, time.perf_counter()

    def lap(self) -> float:
        """The seconds since it was made, or since the last lap."""
        start, self._start = self._start, time.perf_counter()
        return self._start - start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.seconds = self.lap()


def time_call(call: Callable[[], Any], budget: float = 1.0) -> Times:
    """Calls once, then again until `budget` seconds are spent, and at least once."""
    time.sleep(0.2)  # BLAS threads from the call before spin for a while.
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 30):
        with Timer() as timer:
            result = jax.block_until_ready(call())
        times.append(timer.seconds)
    return Times(times[0], min(times[1:]), result)


def process(
    command: Sequence[str], directory: Path, variables: Mapping[str, str] | None = None
) -> tuple[float, str]:
    """The seconds that a program takes from start to exit, and what it prints. It must succeed."""
    variables = os.environ | dict(variables or {})
    with Timer() as timer:
        done = subprocess.run(command, cwd=directory, env=variables, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return timer.seconds, done.stdout.decode()


def run_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls in a fresh process, where nothing is compiled yet and no memory has been used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_read_time(x: np.ndarray) -> float:
    """The faster of NumPy's and JAX's times to read x once."""
    on_device, total = jax.device_put(x), jax.jit(jax.numpy.sum)
    ones = np.ones(x.shape[1], x.dtype)
    return min(time_call(lambda: x @ ones, 0.2).warm, time_call(lambda: total(on_device), 0.2).warm)


def measure_matmul_rate() -> float:
    """The faster of NumPy's and JAX's float32 operations per second on a large product."""
    a = np.ones((3072, 3072), np.float32)
    on_device = jax.device_put(a)
    product = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    return (
        2
        * len(a) ** 3
        / min(time_call(lambda: a @ a).warm, time_call(lambda: product(on_device)).warm)
    )


def get_peak_memory() -> float:
    """The most memory, in GB, that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    if (status := Path("/proc/self/status")).exists():  # getrusage would count the parent's too.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def get_memory() -> float:
    """The memory, in GB, that this process holds now; on Linux, without mapped files."""
    validation = psutil.Process().memory_info()
    return (validation.rss - getattr(validation, "shared", 0)) / 1e9


def format_seconds(value: float) -> str:
    """A duration for a table."""
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def generate_rows(
    n: int, d: int, c: int, seed: int = 0, *, white: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Overlapping classes with 30% of labels redrawn: features, given labels and true ones.

    The class centres depend on d and c alone, so other seeds give more rows of the same problem.
    Unless the features are `white`, the variance of their k-th direction falls as 1 / k, and the
    strong directions part the classes most, as in a network's embeddings.
    """
    shared, fall = np.random.default_rng(0), np.arange(1, d + 1, dtype=np.float32) ** -0.5
    centres = shared.standard_normal((c, d), np.float32)
    centres *= (1.5 + np.sqrt(np.log(c))) * np.sqrt(1 / d if white else fall / fall.sum())
    mixing = None if white else fall[:, None] * np.linalg.qr(shared.normal(size=(d, d)))[0]
    rng = np.random.default_rng([seed, 1])
    truth, x = rng.integers(c, size=n, dtype=np.int32), rng.standard_normal((n, d), np.float32)
    for rows in (slice(start, start + 8192) for start in range(0, n, 8192)):
        x[rows] += centres[truth[rows]]
        if mixing is not None:
            x[rows] = x[rows] @ np.float32(mixing / np.sqrt(np.mean(fall**2)))
    given = np.where(rng.random(n) < 0.3, rng.integers(c, size=n, dtype=np.int32), truth)
    return x, given, truth
