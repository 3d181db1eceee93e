"""What `repair` does to true test accuracy, on trained networks and over many validation draws.

    python -m experiments.repairs full --data DIR      # About ten minutes.
    python -m experiments.repairs quick

--data is the directory that `experiments.build` fills. Linear heads are trained on its CIFAR-100
features, and its small networks are repaired from their activations and from the images.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

import svdjax
from experiments.common import harness, literal, problems
from experiments.common.networks import DEPTHS, SmallResNet
from svdjax import datasets, demo, training


@dataclasses.dataclass(frozen=True)
class Config:
    """What to repair."""

    data: Path | None = None
    """Without it, linear heads are trained on the bundled digits."""
    networks: Path | None = None
    """Where the networks' weights are, if not in the directory `networks` of --data."""
    names: tuple[str, ...] = ()
    """The small networks."""
    label_sets: tuple[str, ...] = ("pair40",)
    """For the linear heads."""
    shares: tuple[float, ...] = (1.0,)
    """For each draw, the fraction of the held-out rows that `repair` is given."""
    demo_seeds: int = 0


PRESETS = {
    "full": Config(
        data=Path("data"),
        names=("cnn-symmetric40", "cnn-proden05"),
        label_sets=(
            "clean",
            "human",
            "symmetric40",
            "symmetric80",
            "pair40",
            "partial20",
            "flip20",
        ),
        shares=(1.0, 0.5, 0.2, 0.1),
        demo_seeds=5,
    ),
    "quick": Config(),
}


def _repair_draws(
    params: Any,
    train: tuple[Any, Any],
    validation: tuple[Any, Any],
    shares: tuple[float, ...],
    score: Callable[..., float],
) -> dict[str, Any]:
    after = []
    for seed, fraction in enumerate(shares):
        rows = np.random.default_rng(seed).permutation(len(validation[1]))[
            : int(fraction * len(validation[1]))
        ]
        repaired, _ = svdjax.repair(
            params, *train, validation=(validation[0][rows], validation[1][rows])
        )
        after.append(score(**repaired))
    return {"before": score(**params), "after": after}


def repair_linear_head(config: Config, label_set: str) -> dict[str, Any]:
    """A softmax head trained by SGD, with PRODEN for sets, on all but a tenth of the rows."""
    problem = problems.load(config.data and config.data / "cifar100-resnet34.npz", label_set)
    validation = np.random.default_rng(0).permutation(len(problem.x)) < len(problem.x) // 10
    train = problem.x[~validation], problem.given[~validation]
    model = training.MLP(int(problem.truth.max()) + 1)
    params = dict(training.train(model, *train, progress=False).variables["params"]["head"])
    return _repair_draws(
        params,
        train,
        (problem.x[validation], problem.given[validation]),
        config.shares,
        problem.accuracy,
    )


def repair_network_head(config: Config, file: dict[str, np.ndarray], name: str) -> dict[str, Any]:
    """`repair` from saved activations: the head's inputs alone, and then all three depths."""
    params, labels = {key: file[key] for key in ("kernel", "bias")}, file["labels_train"]
    train, held, test = (
        [file[f"{d}_{split}"] for d in DEPTHS] for split in ("train", "validation", "test")
    )
    score = problems.Problem(train[-1], labels, labels, test[-1], file["y_test"]).accuracy
    validation = held[-1], file["labels_validation"]
    repaired, report = svdjax.repair(
        params, train, labels, validation=(held, validation[1]), deep_head=True
    )
    assert report.deep_head
    deep = 100 * float(np.mean(report.deep_head.predict(np.hstack(test)) == file["y_test"]))
    three = _repair_draws(params, (train, labels), validation, config.shares[1:], score)
    return {
        f"{name}, the head's inputs": _repair_draws(
            params, (train[-1], labels), validation, config.shares, score
        ),
        f"{name}, three depths": three | {"after": [score(**repaired), *three["after"]]},
        f"{name}, head over all depths": {"before": score(**params), "after": [deep]},
    }


def repair_network(weights: Path, images: Path, file: dict[str, np.ndarray]) -> dict[str, Any]:
    """`repair_model` from the images, earlier kernels included."""
    with np.load(weights) as saved:
        flat = {key: saved[key].astype(np.float32) for key in saved if "/" in key}
    variables = {"params": traverse_util.unflatten_dict(flat, sep="/")}
    x, _, x_test, y_test = datasets.load_cifar100(images)[:4]
    observed, module = len(file["labels_train"]), SmallResNet()
    repaired, report = svdjax.repair_model(
        module,
        variables,
        (x[:observed], file["labels_train"]),
        validation=(x[observed:], file["labels_validation"]),
    )
    predict = jax.jit(lambda tree, x: jax.numpy.asarray(module.apply(tree, x)).argmax(axis=1))
    before, after = (
        100 * float(np.mean(np.hstack([predict(tree, b) for b in np.split(x_test, 80)]) == y_test))
        for tree in (variables, repaired)
    )
    return {"before": before, "after": [after], "chosen": report.chosen}


def measure_formula_errors(file: dict[str, np.ndarray]) -> dict[str, list[float]]:
    """`ridge`, `lip` and the grid against float64 NumPy, computed in float32 and in float64."""
    w = file["kernel"].astype(float)
    x = file["last_train"].astype(float)
    given = file["labels_train"]
    y = np.eye(w.shape[1])[given] if given.ndim == 1 else given.astype(float)
    rank = int(0.8 * min(w.shape))
    ridge = literal.solve_ridge(x, y, 1.0)
    bases = [np.linalg.svd(matrix, full_matrices=False)[2].T for matrix in (w, ridge)]
    expected = {
        "ridge": ridge,
        "lip": literal.apply_lip(w, x, y, rank),
        "grid": literal.compute_grid(*bases),
    }
    errors: dict[str, list[float]] = {name: [] for name in expected}
    dtype: Any
    for dtype in (np.float32, np.float64):
        jax.config.update("jax_enable_x64", dtype is np.float64)
        result = (
            svdjax.ridge(x.astype(dtype), given, penalty=1.0),
            svdjax.lip(w.astype(dtype), x.astype(dtype), given, rank=rank),
            svdjax.similarity_grid(*(basis.astype(dtype) for basis in bases)),
        )
        for name, actual in zip(expected, result, strict=True):
            errors[name].append(literal.measure_error(np.asarray(actual), expected[name]))
    jax.config.update("jax_enable_x64", False)
    return errors


def run(config: Config, out: Path) -> dict[str, Any]:
    """Repairs everything anew."""
    rows: dict[str, Any] = {}
    errors = {}
    for name in config.names if config.data else ():
        file = dict(np.load(Path(config.data or "", f"{name}.npz")))
        rows |= repair_network_head(config, file, name)
        errors[name] = measure_formula_errors(file)
        weights = Path(config.networks or Path(config.data or "", "networks"), f"{name}.npz")
        if config.data and (config.networks or weights.exists()):
            result = repair_network(weights, config.data, file)
            rows[f"{name}, repair_model"] = result
    rows |= {f"linear, {name}": repair_linear_head(config, name) for name in config.label_sets}
    for seed in range(config.demo_seeds):
        before, after, *_ = demo.run(seed)
        rows[f"the demo, seed {seed}"] = {"before": 100 * before, "after": [100 * after]}
    return {"shares": config.shares, "rows": rows, "errors": errors}


def render_results(results: dict[str, Any], out: Path) -> str:
    """Accuracy by the fraction of validation rows, then the formulas' errors."""
    fractions = [f"{fraction:.0%} of validation" for fraction in results["shares"]]
    rows = [
        [
            name,
            *(f"{v:.1f}" for v in (row["before"], *row["after"])),
            *[""] * (len(fractions) - len(row["after"])),
        ]
        for name, row in results["rows"].items()
    ]
    errors = [
        [f"{name}, {call}", *(f"{error:.1e}" for error in pair)]
        for name, calls in results["errors"].items()
        for call, pair in calls.items()
    ]
    tables = (
        (["model", "as trained", *fractions], rows),
        (["error of", "float32", "float64"], errors),
    )
    return "\n".join(harness.format_table(header, body) for header, body in tables if body)


if __name__ == "__main__":
    harness.main("repairs", PRESETS, run, render_results)
