"""The heads that `repair` proposes. To add a family, add its function to `PROPOSERS`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from svdjax import fit
from svdjax.arrays.linalg import matmul
from svdjax.core.lip import RankPath, compute_rank_path, scan_ranks
from svdjax.repairs.problem import LayerProbe, RepairProblem

PAPER_LIP = "LIP (the paper's)"


class Family(NamedTuple):
    """Candidate heads that differ in one setting.

    Attributes:
        name: Its line in the report.
        settings: A description of each member.
        get_weights: Returns a member's kernel and bias, at any scale, from its index.
        teacher: For a noise-aware family, the probe whose soft labels it was fitted to. Its
            members' logits then include the log class prior.
        predict_all: For a large family, returns every member's classes [members, m] for features
            [m, d] less the origin. Only the member that agrees best is then calibrated.
    """

    name: str
    settings: list[str]
    get_weights: Callable[[int], fit.HeadWeights]
    teacher: LayerProbe | None = None
    predict_all: Callable[[np.ndarray], jax.Array] | None = None


def build_family(
    name: str, heads: dict[str, fit.HeadWeights], teacher: LayerProbe | None = None
) -> Family:
    """Builds a family from its heads by setting."""
    return Family(name, list(heads), list(heads.values()).__getitem__, teacher)


def propose_noise_aware_refits(problem: RepairProblem) -> list[Family]:
    """Proposes the probe on the head's inputs, and heads distilled from each probe."""
    *earlier, last = problem.probes
    own = last.artifacts.fit
    heads = {f"penalty {own.penalty:.3g}": (own.kernel.astype(float), own.bias.astype(float))}
    # A backbone that trained on the labels makes them too easy, so higher penalties are tried too.
    heads |= fit.distill_heads(problem.data, last.artifacts.soft_labels, own.penalty)
    families = [build_family("noise-aware refit", heads, last)]
    for probe in earlier:
        heads = fit.distill_heads(problem.data, probe.artifacts.soft_labels)
        families.append(build_family(f"relabelled from {probe.name}", heads, probe))
    return families


def propose_ridge_refits(problem: RepairProblem) -> list[Family]:
    """Proposes ridge regressions of the given labels on standardised features."""
    penalties = problem.data.weights.sum() * np.logspace(-3, 2, 6)
    heads = zip(penalties, fit.fit_ridge_heads(problem.data, penalties), strict=True)
    return [build_family("ridge refit", {f"penalty {p:.3g}": head for p, head in heads})]


def propose_low_rank(problem: RepairProblem) -> list[Family]:
    """Proposes LIP and truncation at every rank below the full one.

    Apart from the paper's own, they shift the bias so that each class keeps its mean logit.
    """
    data, (kernel, bias) = problem.data, problem.head.weights
    lip_path = compute_rank_path(kernel, data.rows)

    def build(name: str, path: RankPath, pivot: np.ndarray) -> Family:
        pivot_logits = bias + pivot @ kernel
        shift = (data.rows.origin - pivot) @ np.asarray(path.left)

        def compute_head(rank: int) -> fit.HeadWeights:
            head = np.asarray(path.head(rank), np.float64)
            return head, pivot_logits - pivot @ head

        arguments = path, shift.astype(data.dtype), pivot_logits.astype(data.dtype)
        settings = [f"rank {rank}" for rank in range(len(path.values))]
        return Family(name, settings, compute_head, None, functools.partial(_predict, *arguments))

    centre = data.centre * problem.has_bias
    families = [build(PAPER_LIP, lip_path, 0 * centre)]
    if problem.has_bias:
        families.append(build("LIP, bias adjusted", lip_path, centre))
    return [*families, build("truncation", lip_path.truncated(), centre)]


@jax.jit
def _predict(path: RankPath, shift: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    z = matmul(x.astype(path.left.dtype), path.left) + shift[None, :]
    return scan_ranks(z, path, lambda logits: (logits + bias[None, :]).argmax(axis=1))[:-1]


PROPOSERS = [propose_noise_aware_refits, propose_ridge_refits, propose_low_rank]
"""In order of preference, which breaks ties."""
