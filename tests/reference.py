"""The formulas as the paper writes them, in float64 NumPy, and helpers that tests share."""

import contextlib

import jax
import numpy as np


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def problem(n=60, d=8, c=5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(d, c)), rng.normal(size=(n, d)) + 0.5, rng.permutation(n) % c


def ridge(x, y, penalty):
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    gain = np.divide(s, s**2 + penalty, out=np.zeros_like(s), where=s > 1e-14 * s[0])
    return vt.T @ (gain[:, None] * (u.T @ y))


def lip(w, x, y, rank):
    u, s, vt = np.linalg.svd(w, full_matrices=False)
    retained = u[:, :rank] * s[:rank] @ vt[:rank]
    result = retained.copy()
    for j in range(rank, len(s)):
        z = x @ u[:, j]
        result += z @ (y - x @ retained) @ vt[j] / (z @ z) * np.outer(u[:, j], vt[j])
    return result


def slope(f, x, direction, step=1e-6):
    return float(f(x + step * direction) - f(x - step * direction)) / (2 * step)


def blobs(n=600, d=10, c=4, spread=1.0, seed=0):
    """Gaussian classes whose centres do not depend on the seed."""
    centres = np.random.default_rng(c * d).normal(size=(c, d))
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % c
    return (centres[y] + spread * rng.normal(size=(n, d))).astype(np.float32), y


@contextlib.contextmanager
def compilations():
    observed = []
    active = True

    def listen(event, *_, **__):
        if active and event.endswith("backend_compile_duration"):
            observed.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield observed
    active = False
