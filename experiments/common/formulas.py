"""Each array function as a call of svdjax and as its formula in PyTorch, for `device`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

import svdjax
from experiments.common import timing

PENALTY, RATE, LEADING = 10.0, 0.1, 3
PENALTIES = (0.1, 10.0, 1e3)


class Inputs(NamedTuple):
    """Arrays of either library."""

    x: Any  # [n, d].
    y: Any  # [n, c].
    w: Any  # [d, c].
    other: Any  # [d, c], near w.
    v: Any  # [c, c], orthonormal.
    v_other: Any

    @staticmethod
    def drawn(n: int, d: int, c: int) -> "Inputs":
        """In NumPy. The heads' singular values lie apart, so their vectors are well defined."""
        rng, (x, labels, _) = np.random.default_rng(0), timing.generate_rows(n, d, c)
        left, v, v_other = (np.linalg.qr(rng.normal(size=(rows, c)))[0] for rows in (d, c, c))
        w = left * np.linspace(10, 1, c) @ v.T
        arrays = x, np.eye(c)[labels], w, w + 1e-3 * rng.normal(size=w.shape), v, v_other
        return Inputs(*(array.astype(np.float32) for array in arrays))

    @property
    def rank(self) -> int:
        """Where LIP cuts."""
        return int(0.8 * self.w.shape[1])


def _solve_ridge(a: Inputs, penalty: float = PENALTY) -> Any:
    gram = a.x.T @ a.x
    return torch.linalg.solve(gram + penalty * torch.eye(len(gram)).to(gram), a.x.T @ a.y)


def _apply_lip(a: Inputs, ranks: Any, refit: bool = True) -> Any:
    u, s, vt = torch.linalg.svd(a.w, full_matrices=False)
    tail, location = 0 * s, torch.arange(len(s), device=s.device)
    if refit:
        z = a.x @ u
        tail = (z * (a.y @ vt.T)).sum(0) / (z * z).sum(0)
    return torch.stack([u * torch.where(location < k, s, tail) @ vt for k in ranks])


def _compute_bounds(a: Inputs) -> Any:
    s, size = torch.linalg.eigvalsh(a.x.T @ a.x).sqrt(), (RATE * a.y.numel()) ** 0.5
    return size * torch.stack([s[-1] / (s[0] ** 2 + PENALTY), (s / (s * s + PENALTY)).max()])


def _compute_angle_bound(a: Inputs) -> Any:
    gap = torch.linalg.svdvals(a.other)[LEADING - 1] - torch.linalg.svdvals(a.w)[LEADING]
    return torch.linalg.svdvals(a.other - a.w)[0] / gap


def _compute_grid(v: Any, other: Any) -> Any:
    counts = torch.arange(1, len(v) + 1).to(v)
    return ((v.T @ other) ** 2).cumsum(0).cumsum(1) / torch.minimum(counts[:, None], counts)


def _compare_weights(a: Inputs) -> Any:
    return _compute_grid(*(torch.linalg.svd(w, full_matrices=False)[2].T for w in (a.w, a.other)))


def _merge_moments(a: Inputs) -> Any:
    half = len(a.x) // 2
    parts = (svdjax.moments(a.x[rows], a.y[rows]) for rows in (slice(half), slice(half, None)))
    return svdjax.ridge(svdjax.merge_moments(*parts), penalty=PENALTY)


_BOUND: dict[str, Any] = {"penalty": PENALTY, "rate": RATE}
FORMULAS: dict[str, tuple[Callable[[Inputs], Any], Callable[[Inputs], Any]]] = {
    "ridge": (lambda a: svdjax.ridge(a.x, a.y, penalty=PENALTY), _solve_ridge),
    "ridge_path": (
        lambda a: svdjax.ridge_path(a.x, a.y, penalties=np.array(PENALTIES)),
        lambda a: torch.stack([_solve_ridge(a, penalty) for penalty in PENALTIES]),
    ),
    "moments, merge_moments": (_merge_moments, _solve_ridge),
    "truncate": (
        lambda a: svdjax.truncate(a.w, rank=a.rank),
        lambda a: _apply_lip(a, [a.rank], False),
    ),
    "lip": (lambda a: svdjax.lip(a.w, a.x, a.y, rank=a.rank), lambda a: _apply_lip(a, [a.rank])),
    "lip_path": (
        lambda a: svdjax.lip_path(a.w, a.x, a.y).heads(),
        lambda a: _apply_lip(a, range(a.w.shape[1] + 1)),
    ),
    "perturbation_bounds": (
        lambda a: svdjax.perturbation_bounds(a.x, a.y, **_BOUND)[:2],
        _compute_bounds,
    ),
    "paper_angle_bound": (
        lambda a: svdjax.paper_angle_bound(a.x, a.y, gap=2.0, **_BOUND),
        lambda a: _compute_bounds(a)[0] / 2,
    ),
    "sin_theta_bound": (
        lambda a: svdjax.sin_theta_bound(a.w, a.other, rank=LEADING).bound,
        _compute_angle_bound,
    ),
    "similarity_grid": (
        lambda a: svdjax.similarity_grid(a.v, a.v_other),
        lambda a: _compute_grid(a.v, a.v_other),
    ),
    "subspace_similarity": (
        lambda a: svdjax.subspace_similarity(a.v, a.v_other, 2, LEADING),
        lambda a: ((a.v[:, :2].T @ a.v_other[:, :LEADING]) ** 2).sum() / 2,
    ),
    "chance_similarity": (
        lambda a: svdjax.chance_similarity(2, LEADING, dimension=len(a.v)),
        lambda a: a.v.new_tensor(LEADING / len(a.v)),
    ),
    "compare_weights": (lambda a: svdjax.compare_weights(a.w, a.other).grid, _compare_weights),
    "principal_angles": (
        lambda a: svdjax.principal_angles(a.v[:, :2], a.v_other[:, :2]),
        lambda a: torch.linalg.svdvals(a.v[:, :2].T @ a.v_other[:, :2]).acos().flip(0),
    ),
}


def _measure_error_rate(draw: Callable[..., Any], *others: Any, **options: Any) -> Any:
    def share(key: jax.Array, truth: Any, c: int) -> Any:
        given = draw(key, truth, *others, **options)
        if given.ndim == 1:
            return (given != truth).mean()
        return (given.sum() - jax.numpy.take_along_axis(given, truth[:, None], 1).sum()) / (
            len(truth) * (c - 1)
        )

    return share


def list_noise_checks(x: Any, c: int) -> dict[str, Callable[..., Any]]:
    """Each generator's share of wrong labels or entries, for a key, the truth and c."""
    transition = np.where(np.eye(c, dtype=bool), 1 - RATE, RATE / (c - 1))
    plain = "symmetric_noise", "pair_noise", "partial_labels", "flip_entries"
    return {name: _measure_error_rate(getattr(svdjax, name), rate=RATE) for name in plain} | {
        "matrix_noise": _measure_error_rate(svdjax.matrix_noise, transition=transition),
        "feature_noise": _measure_error_rate(svdjax.feature_noise, x, rate=RATE),
    }
