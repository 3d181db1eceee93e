"""Seeded problems that vary rows, width, classes, imbalance, overlap, tails, copies and noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn import datasets

from experiments.common.problems import Problem

TEST_ROWS = 4000
Sample = tuple[np.ndarray, np.ndarray]


class Shape(NamedTuple):
    """What a family is asked for."""

    rows: int  # Training and test rows together.
    width: int
    shares: np.ndarray  # [c].
    gap: float  # From about 1, for classes that overlap heavily, to 6.


def _draw_classes(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.choice(len(shape.shares), shape.rows, p=shape.shares)


def _draw_labels(rng: np.random.Generator, scores: np.ndarray, shape: Shape) -> np.ndarray:
    scores = scores - scores.mean(axis=0)
    logits = shape.gap * scores / scores.std() + np.log(shape.shares)
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def _draw_rotation(rng: np.random.Generator, width: int) -> np.ndarray:
    """A rotation with a falling spectrum, which correlates the columns."""
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0]
    return np.arange(1, width + 1)[:, None] ** -rng.uniform(0, 1) * rotation


def clusters(rng: np.random.Generator, shape: Shape) -> Sample:
    """Gaussian classes with one covariance, for which a linear head is right."""
    y, d = _draw_classes(rng, shape), shape.width
    means = rng.normal(size=(len(shape.shares), d)) * shape.gap / np.sqrt(2 * d)
    return (means[y] + rng.normal(size=(shape.rows, d))) @ _draw_rotation(rng, d), y


def logistic(rng: np.random.Generator, shape: Shape) -> Sample:
    """Labels drawn from a softmax of correlated features."""
    x = rng.normal(size=(shape.rows, shape.width)) @ _draw_rotation(rng, shape.width)
    return x, _draw_labels(rng, x @ rng.normal(size=(shape.width, len(shape.shares))), shape)


def heavy_tails(rng: np.random.Generator, shape: Shape) -> Sample:
    """Clusters with Student's noise, or seen through an exponential."""
    x, y = clusters(rng, shape)
    x /= x.std(axis=0)
    if rng.random() < 0.5:
        return np.exp(rng.uniform(0.5, 1.5) * x), y
    return x + 0.3 * rng.standard_t(2, x.shape), y


def curved(rng: np.random.Generator, shape: Shape) -> Sample:
    """Labels drawn from a random network of a few of the columns."""
    x = rng.normal(size=(shape.rows, min(shape.width, 30)))
    hidden = np.abs(x[:, :5] @ rng.normal(size=(min(shape.width, 5), 8)) + rng.normal(size=8))
    return x, _draw_labels(rng, hidden @ rng.normal(size=(8, len(shape.shares))), shape)


def word_counts(rng: np.random.Generator, shape: Shape) -> Sample:
    """Short documents from a Zipf vocabulary that each class tilts."""
    y, d = _draw_classes(rng, shape), max(2 * shape.width, 50)
    tilts = np.exp(0.25 * shape.gap * rng.normal(size=(len(shape.shares), d)))
    rates = tilts / np.arange(3, d + 3)
    return rng.poisson(rates[y] * 12 / rates.sum(axis=1)[y, None]), y


def categories(rng: np.random.Generator, shape: Shape) -> Sample:
    """One to eight one-hot columns, so that rows may repeat by chance."""
    levels = rng.integers(2, 9, rng.integers(1, 9))
    x = np.hstack([np.eye(k)[rng.choice(k, shape.rows, p=rng.dirichlet([2] * k))] for k in levels])
    return x, _draw_labels(rng, x @ rng.normal(size=(x.shape[1], len(shape.shares))), shape)


def bundled(rng: np.random.Generator, shape: Shape) -> Sample:
    """One of scikit-learn's real tables, shuffled; the diabetes scores are cut into classes."""
    name = rng.choice(["iris", "wine", "breast_cancer", "digits", "diabetes"])
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    if name == "diabetes":
        y = np.digitize(y, np.quantile(y, [[0.5], [0.8], [0.33, 0.67]][rng.integers(3)]))
    order = rng.permutation(len(x))
    return x[order], y[order]


def outcomes(rng: np.random.Generator, shape: Shape) -> Sample:
    """One to three categorical columns that set the outcome's odds, and some unrelated numbers."""
    levels = rng.integers(2, 5, rng.integers(1, 4))
    x = np.hstack([np.eye(k)[rng.integers(k, size=shape.rows)] for k in levels])
    y = _draw_labels(
        rng, x @ rng.normal(size=(x.shape[1], len(shape.shares))), shape._replace(gap=1.5)
    )
    return np.hstack([x, rng.normal(size=(shape.rows, rng.integers(1, 6)))]), y


def separable(rng: np.random.Generator, shape: Shape) -> Sample:
    """Gaussian classes whose centres are 5.5 to 9 standard deviations apart."""
    y, c = _draw_classes(rng, shape), len(shape.shares)
    width = int(np.clip(shape.width, c, max(c, 16)))
    return rng.uniform(3.9, 6.4) * np.eye(c, width)[y] + rng.normal(size=(shape.rows, width)), y


FAMILIES: list[Callable[[np.random.Generator, Shape], Sample]] = [
    *(
        clusters,
        logistic,
        heavy_tails,
        curved,
        word_counts,
        categories,
        bundled,
        outcomes,
        separable,
    )
]


def _add_noise(rng: np.random.Generator, x: np.ndarray, y: np.ndarray, kind: str) -> np.ndarray:
    c, wrong = y.max() + 1, rng.random(len(y)) < rng.uniform(0.1, 0.35)
    if kind == "look-alike":  # The class of a near row that has another class.
        z = x / (x.std(axis=0) + 1e-9)
        distances = (z * z).sum(axis=1) - 2 * z @ z.T
        return np.where(wrong, y[np.where(y == y[:, None], np.inf, distances).argmin(axis=1)], y)
    shift = {"clean": 0, "pair": 1, "symmetric": rng.integers(1, c, len(y))}[kind]
    return np.where(wrong, (y + shift) % c, y)


def draw(seed: int) -> tuple[dict[str, object], Problem, Problem]:
    """A description, the problem, and the same problem without its copies."""
    rng = np.random.default_rng(seed)

    def draw_between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    family, c = FAMILIES[seed % len(FAMILIES)], int(rng.choice([2, 2, 2, 3, 5, 10, 20]))
    rows, imbalance = max(int(draw_between(50, 4000)), 8 * c), rng.choice([1, draw_between(2, 30)])
    fractions = np.geomspace(1, 1 / imbalance, c)
    shape = Shape(
        rows + TEST_ROWS, int(draw_between(2, 300)), fractions / fractions.sum(), draw_between(1, 6)
    )
    x, y = family(rng, shape)
    rows = min(rows, len(x) // 2)
    classes, truth = np.unique(y[:rows], return_inverse=True)
    test = rows + np.flatnonzero(np.isin(y[rows:], classes))
    x, truth = x.astype(np.float32), truth.astype(np.int32)
    noise = str(rng.choice(["clean"] * 4 + ["symmetric", "pair", "look-alike"]))
    noise = "symmetric" if family is separable and noise != "clean" else noise
    given = _add_noise(rng, x[:rows], truth, noise).astype(np.int32)
    plain = Problem(x[:rows], given, truth, x[test], np.searchsorted(classes, y[test]))
    copies = rng.integers(1, 4, rows) if rng.random() < 0.2 else np.ones(rows, int)
    picked = rng.permutation(np.repeat(np.arange(rows), copies))
    description: dict[str, object] = {
        "seed": seed,
        "family": family.__name__,
        "shape": [rows, x.shape[1], len(classes)],
        "imbalance": round(float(imbalance), 1),
        "copies": len(picked) > rows,
        "noise": noise,
    }
    return description, plain._replace(x=x[picked], given=given[picked], truth=truth[picked]), plain
