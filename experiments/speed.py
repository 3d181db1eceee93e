"""The closed forms and `fit_head` on large inputs, beside the fastest peer and the machine's floor.

    python -m experiments.speed              # Generated data, about twenty minutes on two cores.
    python -m experiments.speed cleanlab --features cifar100-resnet34.npz    # About five.
    python -m experiments.speed quick

Run it on a quiet machine. Each group runs in a fresh process, so first calls include compilation;
peak memory is that process's before the peers run, and includes the data.
`fresh` times each interface on a small input; `graph_speed` and `throughput` time the rest.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import svdjax
from experiments.common import harness, literal, problems, timing
from experiments.common.timing import format_seconds, time_call

Shape = tuple[int, int, int]
Row = dict[str, Any]
GRID = (1e-4, 1e-3, 1e-2, 0.1, 1.0)
"""The values of C for generated rows."""


@dataclasses.dataclass(frozen=True)
class Config:
    """Shapes are n d c."""

    closed_forms: tuple[Shape, ...] = ()
    """Shapes for `lip` and `ridge`."""
    paths: tuple[Shape, ...] = ()
    """Shapes for every rank, every penalty, the bounds and the grid."""
    fits: tuple[Shape, ...] = ()
    """Shapes for `fit_head`."""
    white_fits: tuple[Shape, ...] = ()
    """The same on white features."""
    features: Path | None = None
    """A features file on which to time `fit_head` against tuning plus cleanlab."""
    label_set: str = "human"


PRESETS = {
    "full": Config(
        closed_forms=((61_000, 640, 120), (70_000, 704, 10), (100_000, 2048, 1000), (1000, 64, 10)),
        paths=((50_000, 512, 100),),
        fits=((8000, 384, 6), (200_000, 128, 10), (500, 4096, 20), (30_000, 384, 600)),
        white_fits=((8000, 384, 6), (30_000, 384, 600)),
    ),
    "cleanlab": Config(features=Path("data/cifar100-resnet34.npz")),
    "quick": Config(closed_forms=((300, 16, 4),)),
}


def _time_beside_peer(
    calls: dict[str, Callable[[], Any]], peer: str, call: Callable[[], Any], floor: float
) -> list[Row]:
    times = {name: time_call(item) for name, item in calls.items()}
    common: Row = {"memory": timing.get_peak_memory(), "floor": floor}
    common["peers"] = {peer: time_call(call).warm}
    return [{"call": name, **item.row(), **common} for name, item in times.items()]


def _draw_head(d: int, c: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((d, c), np.float32)


def time_lip(shape: Shape, rate: float) -> list[Row]:
    """At rank 0.8 c. The floor is one read of X."""
    (x, y, _), w = timing.generate_rows(*shape), _draw_head(*shape[1:])
    rank, device = int(0.8 * min(w.shape)), jax.device_put((w, x, y))
    calls = {
        "lip, JAX arrays": lambda: svdjax.lip(*device, rank=rank),
        "lip, NumPy arrays": lambda: svdjax.lip(w, x, y, rank=rank),
    }
    one_hot = np.eye(shape[2], dtype=np.float32)[y]
    rows = _time_beside_peer(calls, "NumPy", lambda: literal.apply_lip(w, x, one_hot, rank), 0)
    return [row | {"floor": floor} for floor in [timing.measure_read_time(x)] for row in rows]


def time_ridge(shape: Shape, rate: float) -> list[Row]:
    """The floor is the smaller Gram matrix, counting its symmetry, at the matmul rate."""
    (n, d, c), (x, y, _) = shape, timing.generate_rows(*shape)
    device, one_hot = jax.device_put((x, y)), np.eye(c, dtype=np.float32)[y]
    calls = {
        "ridge, JAX arrays": lambda: svdjax.ridge(*device, penalty=1.0, num_classes=c),
        "ridge, NumPy arrays": lambda: svdjax.ridge(x, y, penalty=1.0, num_classes=c),
    }
    return _time_beside_peer(
        calls, "NumPy", lambda: literal.solve_ridge(x, one_hot, 1.0), n * d * min(n, d) / rate
    )


def time_paths(shape: Shape, rate: float) -> list[Row]:
    """The calls that share one product or factorisation among many results."""
    (n, d, c), (x, y, _), w = shape, timing.generate_rows(*shape), _draw_head(*shape[1:])
    device, one_hot = jax.device_put((w, x, y)), np.eye(c, dtype=np.float32)[y]
    penalties, gram = np.logspace(-2, 4, 20).tolist(), n * d * d / rate
    v, other = (np.linalg.qr(_draw_head(c + extra, c)[extra:])[0] for extra in (0, c))
    bases, pairs = jax.device_put((v, other)), jnp.indices((c, c)).reshape(2, -1) + 1
    entries = jax.jit(jax.vmap(svdjax.subspace_similarity, (None, None, 0, 0)))
    grids = {
        f"{c} x {c} grid": lambda: svdjax.similarity_grid(*bases),
        "the same by vmap": lambda: entries(*bases, *pairs),
    }
    return [
        *_time_beside_peer(
            {f"LIP heads of all {c} ranks": lambda: svdjax.lip_path(*device).heads()},
            f"{c} NumPy calls",
            lambda: [literal.apply_lip(w, x, one_hot, rank) for rank in range(c)],
            2 * n * d * c / rate,
        ),
        *_time_beside_peer(
            grids, "a NumPy loop", lambda: literal.compute_grid(v, other), 2 * c**3 / rate
        ),
        *_time_beside_peer(
            {"ridge_path, 20 penalties": lambda: svdjax.ridge_path(x, y, penalties=penalties)},
            "20 NumPy calls",
            lambda: [literal.solve_ridge(x, one_hot, penalty) for penalty in penalties],
            gram,
        ),
        *_time_beside_peer(
            {"perturbation_bounds": lambda: svdjax.perturbation_bounds(x, y, penalty=1, rate=0.1)},
            "NumPy's singular values",
            lambda: np.linalg.svd(x, compute_uv=False),
            gram,
        ),
    ]


def _time_beside_cleanlab(
    calls: dict[str, Callable[[], Any]], x: Any, y: Any, grid: Any, rate: float
) -> list[Row]:
    """The floor is one gradient of a softmax head. The peers, the slow part, run once."""
    from experiments.common import peers

    warnings.simplefilter("ignore")
    times = {name: time_call(call, 0) for name, call in calls.items()}
    shape = (*x.shape, y.max() + 1)
    common: Row = {
        "memory": timing.get_peak_memory(),
        "floor": 4 * np.prod(shape, dtype=float) / rate,
    }
    peers.run_cleanlab(
        peers.tune_regression(x[:99, :2], np.arange(99) % 2, grid), x[:99, :2], np.arange(99) % 2
    )
    timer = timing.Timer()
    peers.run_quickest(x, y)
    common["peers"] = {"quickest cleanlab": timer.lap()}
    peers.run_cleanlab(peers.tune_regression(x, y, grid), x, y)
    common["peers"]["tuning + cleanlab"] = timer.lap()
    return [{"call": name, "shape": shape, **t.row(), **common} for name, t in times.items()]


def time_fit(shape: Shape, rate: float, white: bool = False) -> list[Row]:
    """On rows like embeddings, or on `white` ones, for which the peers' solver needs few steps."""
    x, y, _ = timing.generate_rows(*shape, white=white)
    calls = {"fit_head" + ", white features" * white: lambda: svdjax.fit_head(x, y)}
    return _time_beside_cleanlab(calls, x, y, GRID, rate)


def time_cleanlab(config: Config, rate: float) -> list[Row]:
    """On a features file."""
    from experiments.compare import CIFAR_GRID

    (x, given, *_), name = problems.load(config.features, config.label_set), config.label_set
    calls: dict[str, Callable[[], Any]] = {
        f"fit_head, {name}": lambda: svdjax.fit_head(x, given),
        f"fit_head, {name}, linear=True": lambda: svdjax.fit_head(x, given, linear=True),
    }
    return _time_beside_cleanlab(calls, x, given, CIFAR_GRID, rate)


def run(config: Config, out: Path) -> dict[str, Any]:
    """Times everything anew."""
    rate, rows = timing.measure_matmul_rate(), []
    groups: list[Any] = [(time_lip, config.closed_forms), (time_ridge, config.closed_forms)]
    groups += [(time_paths, config.paths), (time_fit, config.fits)]
    groups += [(functools.partial(time_fit, white=True), config.white_fits)]
    for function, shapes in groups:
        for shape in shapes:
            rows += [row | {"shape": shape} for row in timing.run_in_process(function, shape, rate)]
    if config.features:
        rows += timing.run_in_process(time_cleanlab, config, rate)
    return {"matmul rate": rate, "rows": rows}


def render_results(results: dict[str, Any], out: Path) -> str:
    """One table."""
    header = ["call", "n x d x c", "first", "warm", "peak GB", "peer", "speed-up", "over floor"]
    rows = [
        [
            row["call"],
            " x ".join(f"{size:,}" for size in row["shape"]),
            format_seconds(row["first"]),
            format_seconds(row["warm"]),
            f"{row['memory']:.1f}",
            "; ".join(f"{name}, {format_seconds(time)}" for name, time in row["peers"].items()),
            "; ".join(f"{time / row['warm']:.1f}x" for time in row["peers"].values()),
            f"{row['warm'] / row['floor']:.1f}x",
        ]
        for row in results["rows"]
    ]
    rate = f"The matmul rate is {results['matmul rate'] / 1e9:.0f} GFLOP/s.\n\n"
    return rate + harness.format_table(header, rows)


if __name__ == "__main__":
    harness.main("speed", PRESETS, run, render_results)
