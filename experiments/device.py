"""Checks svdjax against float64 on whatever device is present, and times it beside PyTorch.

    python -m experiments.device     # It downloads nothing, and needs PyTorch.
    python -m experiments.device large --features DIR/cifar100-resnet34.npz   # For a large GPU.

Run it first on a new accelerator. It exits with an error if any result is past its tolerance.
PyTorch computes the reference in float64 on the host, and is timed in float32 on a CUDA device if
it has one. docs/results.md has the figures for a CPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import eigsh

import svdjax
from experiments.common import formulas, harness, literal, timing
from experiments.common import large_fits as large
from experiments.common.torch_resnet import TorchResNet
from svdjax import graph, training
from svdjax.fit import Settings

PEER = "cuda" if torch.cuda.is_available() else "cpu"
SINGLE = 1e-3
"""The relative error allowed in float32. An accelerator's default products would exceed it."""
HALF = 0.3
"""The same for one update of a ResNet in bfloat16."""


@dataclasses.dataclass(frozen=True)
class Config:
    shape: tuple[int, int, int] = (30_000, 384, 50)
    """Rows, features and classes."""
    nodes: int = 20_000
    network: tuple[int, int, int] = (18, 32, 64)
    """The ResNet's depth and width, and the batch."""
    budget: float = 0.5
    """Seconds for the warm calls of each kind."""
    large_shapes: tuple[tuple[int, int, int], ...] = ()
    """If given, only `fit_head` is timed, on generated rows of these shapes."""
    features: Path | None = None
    """With those, also on this CIFAR-100 features file with its human labels."""


# With AVX2, PyTorch's gradient of a strided shortcut crashes on fewer than 8 channels.
PRESETS = {
    "full": Config(),
    "quick": Config((600, 12, 5), 200, (10, 8, 8), 0),
    "large": Config(large_shapes=((1_280_000, 768, 1000),)),
}


class Check(NamedTuple):
    """One row of the table."""

    name: str
    error: float
    tolerance: float
    first: float
    warm: float
    peer: float | None = None


def _to_torch(call: Callable[[], Any], budget: float) -> float:
    def wait_for_result() -> None:
        call()
        if PEER == "cuda":
            torch.cuda.synchronize()

    return timing.time_call(wait_for_result, budget).warm


def _measure_error(found: Any, expected: Any) -> float:
    return literal.measure_error(np.ravel(found), np.ravel(expected))


def check_arrays(config: Config) -> Iterator[Check]:
    """The pure functions."""
    host = formulas.Inputs.drawn(*config.shape)
    actual, exact = jax.device_put(host), jax.tree.map(lambda a: torch.tensor(a).double(), host)
    reference = jax.tree.map(lambda a: torch.tensor(a, device=PEER), host)
    for name, (call, formula) in formulas.FORMULAS.items():
        first, warm, result = timing.time_call(functools.partial(call, actual), config.budget)
        peer = _to_torch(functools.partial(formula, reference), config.budget)
        yield Check(name, _measure_error(result, formula(exact).numpy()), SINGLE, first, warm, peer)
    (n, _, c), truth = config.shape, actual.y.argmax(axis=1)
    for name, fraction in formulas.list_noise_checks(actual.x, c).items():
        first, warm, result = timing.time_call(
            functools.partial(fraction, jax.random.key(0), truth, c), 0
        )
        chance = 5 * np.sqrt((1 - formulas.RATE) / formulas.RATE / n)
        yield Check(name, _measure_error(result, formulas.RATE), chance, first, warm)


def _fit_softmax(x: Any, y: Any, c: int) -> Any:
    layer = torch.nn.Linear(x.shape[1], c).to(x.device)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(layer(x), y) + 1e-2 * layer.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return {
        "kernel": layer.weight.detach().cpu().numpy().T,
        "bias": layer.bias.detach().cpu().numpy(),
    }


def check_fits(config: Config) -> Iterator[Check]:
    """The error is the fraction of new rows whose class differs from that of a float64 run.

    PyTorch fits one softmax regression, and finds no label issues.
    """
    (n, d, c), (x, y, _) = config.shape, timing.generate_rows(*config.shape)
    *validation, _ = timing.generate_rows(max(n // 10, 500), d, c, seed=1)
    new, rows = timing.generate_rows(5000, d, c, seed=2)[0], jax.device_put(x)
    regression = functools.partial(
        _fit_softmax, torch.tensor(x, device=PEER), torch.tensor(y, device=PEER).long(), c
    )
    peer = _to_torch(regression, 0)
    params = regression()

    def run_fit(x: Any, on_device: bool) -> np.ndarray:
        return np.asarray(
            svdjax.fit_head(x, y, settings=Settings(on_device=on_device)).predict(new)
        )

    def run_repair(x: Any, _: bool) -> np.ndarray:
        head = svdjax.repair(params, x, y, validation=(validation[0], validation[1]))[0]
        return (new @ head["kernel"] + head["bias"]).argmax(axis=1)

    for name, call in ("fit_head", run_fit), ("repair", run_repair):
        first, warm, result = timing.time_call(functools.partial(call, rows, True), 0)
        jax.config.update("jax_enable_x64", True)
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                expected = call(x.astype(np.float64), False)
        finally:
            jax.config.update("jax_enable_x64", False)
        yield Check(name, float(np.mean(result != expected)), 0.02, first, warm, peer)


def check_training_step(config: Config) -> Iterator[Check]:
    """The change that one step of PRODEN makes to all of a ResNet's weights."""
    (depth, width, batch), rng = config.network, np.random.default_rng(0)
    model = training.ResNet(10, depth, width=width)
    images = rng.integers(256, size=(batch, 32, 32, 3))
    images = images.astype(np.uint8)
    sets = (rng.random((batch, 10)) < 0.2) | np.eye(10, dtype=bool)[0]
    start = jax.device_get(jax.jit(model.init)(jax.random.key(0), images[:1]))
    recipe = training.Recipe(8, "proden", batch, 0.01, "constant", weight_decay=0)
    timer, laps, after = timing.Timer(), [], []

    def record_check(_: int, variables: Any) -> None:
        laps.append(timer.lap())
        after.append(variables["params"])

    training.train(
        model, images, sets, recipe, variables=start, on_epoch=record_check, progress=False
    )

    def gradient(peer: TorchResNet) -> Any:
        logits = peer(images, True)
        targets = logits.new_tensor(sets / sets.sum(axis=1, keepdims=True))
        loss = torch.nn.functional.cross_entropy(logits, targets)
        return torch.autograd.grad(loss, jax.tree.leaves(peer.params))

    exact = gradient(TorchResNet(model, start, False, exact=True))
    expected = np.concatenate(
        [(g.permute(2, 3, 1, 0) if g.ndim == 4 else g).ravel() for g in exact]
    )
    steps = jax.tree.leaves(jax.tree.map(lambda a, b: (a - b).ravel(), start["params"], after[0]))
    error = _measure_error(np.concatenate(steps) / recipe.learning_rate, expected)
    peer = _to_torch(functools.partial(gradient, TorchResNet(model, start, True)), config.budget)
    # A rounding that flips one ReLU moves the gradient by far more than itself.
    tolerance = 20 * SINGLE if jax.default_backend() == "cpu" else HALF
    yield Check("a training step", error, tolerance, laps[0], min(laps[1:]), peer)


def check_graphs(config: Config) -> Iterator[Check]:
    """The eigensolver, and the products of a GCN with their gradient."""
    adjacency = graph.planted_graph(jax.random.key(0), num_nodes=config.nodes).adjacency
    exact = sp.csr_array(adjacency, dtype=np.float64)
    first, warm, top = timing.time_call(lambda: graph.low_rank(adjacency, rank=16), config.budget)
    values = eigsh(exact, 16, return_eigenvectors=False)
    yield Check(
        "low_rank", _measure_error(np.sort(top.values), np.sort(values)), SINGLE, first, warm
    )

    block = np.random.default_rng(0).standard_normal((config.nodes, 16), np.float32)
    looped = exact + sp.eye_array(config.nodes)
    scale = sp.diags_array(looped.sum(axis=1) ** -0.5)
    sparse, factored = sp.csr_array(scale @ looped @ scale), graph.propagation(top)
    parts = (torch.tensor(a) for a in (sparse.indptr, sparse.indices, np.float32(sparse.data)))
    reference = torch.sparse_csr_tensor(*parts, sparse.shape, check_invariants=True).to(PEER)
    u, s, diagonal, columns = (torch.tensor(np.array(a), device=PEER) for a in (*factored, block))
    u64, s64, diagonal64 = (np.asarray(part, np.float64) for part in factored)
    low = u64 @ (s64[:, None] * (u64.T @ block)) + diagonal64[:, None] * block
    product = jax.jit(lambda operator, x: operator @ x)
    slope = jax.jit(jax.grad(lambda x, operator: (x * (operator @ x)).sum() / 2))
    operator, on_device = graph.propagation(adjacency), jax.device_put(block)
    cases: dict[str, Any] = {
        "sparse P @ x": (lambda: product(operator, on_device), lambda: reference @ columns),
        "its gradient": (
            lambda: slope(on_device, operator),
            lambda: [reference @ columns for _ in "ab"],
        ),
        "factored P @ x": (
            lambda: product(factored, on_device),
            lambda: u @ (s[:, None] * (u.T @ columns)) + diagonal[:, None] * columns,
        ),
    }
    for name, (call, peer) in cases.items():
        first, warm, result = timing.time_call(call, config.budget)
        error = _measure_error(result, low if name.startswith("factored") else sparse @ block)
        yield Check(name, error, SINGLE, first, warm, _to_torch(peer, config.budget))


def time_large_fits(config: Config) -> Iterator[Check]:
    """`fit_head` on device arrays, beside PyTorch's L-BFGS and cleanlab; see `large_fits.py`.

    The error is the test error, and the tolerance is the peer's plus a point.
    """
    for name, problem in large.load_problems(config.features, config.large_shapes):
        first, warm, fit = timing.time_call(functools.partial(svdjax.fit_head, *problem[:2]), 2)
        error = float(np.mean(np.asarray(fit.predict(problem.x_test)) != problem.y_test))
        peer, peer_error = large.time_peer(problem, PEER)
        yield Check(f"fit_head, {name}", error, peer_error + 0.01, first, warm, peer)


def run(config: Config, out: Path) -> list[Check]:
    parts = [check_arrays, check_fits, check_training_step, check_graphs]
    parts = [time_large_fits] if config.large_shapes else parts
    return [check for part in parts for check in part(config)]


def render_results(results: list[Any], out: Path) -> str:
    checks = [Check(*row) for row in results]
    rows = [
        [
            check.name,
            f"{check.error:.2g}",
            *(timing.format_seconds(item) if item else "" for item in check[3:]),
            f"{check.peer / check.warm:.2f}x" if check.peer else "",
        ]
        for check in checks
    ]
    table = harness.format_table(["call", "error", "first", "warm", "PyTorch", "speed-up"], rows)
    if failed := [check.name for check in checks if not check.error <= check.tolerance]:
        raise SystemExit(f"{table}\nPast their tolerance: {', '.join(failed)}.")
    return f"svdjax on {jax.devices()[0].device_kind}, and PyTorch on {PEER}.\n\n{table}"


if __name__ == "__main__":
    harness.main("device", PRESETS, run, render_results)
