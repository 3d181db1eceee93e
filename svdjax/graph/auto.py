"""The default defence: filter the edges, train twice, and give way only to clear evidence."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svdjax.graph.embeddings import feature_embedding, spectral_embedding
from svdjax.graph.filters import edge_trust, neighbor_graph
from svdjax.graph.problem import NodeProblem

# (edge weights, training targets, validation targets) -> class probabilities [n, c]
Trainer = Callable[[sp.csr_array, np.ndarray, np.ndarray], np.ndarray]

EDGE_WEIGHT = 2.0  # Of a trusted edge, against 1 for the self-loop.
NEIGHBOR_WEIGHT = 0.3  # Of an added edge between identical embeddings.
FULL_STRENGTH_SEPARATION = (
    0.8  # The `_measure_separation` from which features filter at full strength.
)
RESTORED_WEIGHT_FRACTION = (
    0.25  # The fraction of its weight that a distrusted edge gets back in the second round.
)
PSEUDO_LABEL_FRACTION = 0.8  # The fraction of each predicted class that teaches the second round.
Z_THRESHOLD = 1.645  # Standard errors that make a difference clear: a one-sided test at 5%.
ACCURACY_TOLERANCE = 0.02  # The validation accuracy that a better protected model may cost.


class StageGraphs(NamedTuple):
    """The edge weights that the first and the second network train on."""

    first: sp.csr_array
    second: sp.csr_array


def build_filtered_graphs(problem: NodeProblem) -> Iterator[tuple[str, StageGraphs]]:
    """The filters to try, by name. Features come first, as an attack on edges leaves them alone."""
    graph, (n, c) = problem.graph, problem.train.shape
    if problem.features is not None:
        points = feature_embedding(problem.features, graph)
        if points.any():
            # Weak features distrust real edges as readily as false ones, so they get less say.
            strength = np.clip(
                (_measure_separation(graph, points) - 0.5) / (FULL_STRENGTH_SEPARATION - 0.5), 0, 1
            )
            trust, neighbors = edge_trust(graph, points), neighbor_graph(points)
            yield "features filter", _build_stage_graphs(graph, trust, neighbors, strength)
            if strength < 0.8:  # It may be the edges that are at fault, not the features.
                yield (
                    "features filter at full strength",
                    _build_stage_graphs(graph, trust, neighbors, 1),
                )
    points = spectral_embedding(graph, rank=min(2 * c, n - 1))
    yield (
        "structure filter",
        _build_stage_graphs(graph, edge_trust(graph, points), neighbor_graph(points), 1),
    )


def select_defense(problem: NodeProblem, train: Trainer) -> tuple[str, dict[str, np.ndarray]]:
    """Returns the name of the chosen model, and the class probabilities of every model tried.

    A targeted attack touches too few nodes for validation accuracy to show it. So the models stand
    in order of protection, and the first that no other clearly beats is chosen.
    """
    graphs = dict(build_filtered_graphs(problem))
    models = {name: run_self_training(problem, train, item) for name, item in graphs.items()}
    graphs["none"] = StageGraphs(problem.graph, problem.graph)
    models["none"] = train(problem.graph, problem.train, problem.validation)

    is_correct = {name: problem.is_correct(model) for name, model in models.items()}
    chosen = next(
        name
        for name in models
        if not any(
            _is_significantly_better(other, is_correct[name], ACCURACY_TOLERANCE)
            for other in is_correct.values()
        )
    )
    refit = _fit_validation_labels(problem, train, graphs[chosen], is_correct[chosen])
    if refit is not None:
        chosen = f"{chosen}, validation labels"
        models[chosen] = refit
    return chosen, models


def run_self_training(problem: NodeProblem, train: Trainer, rounds: StageGraphs) -> np.ndarray:
    """The probabilities of a second network, which learns what a first one is confident of."""
    first = train(rounds.first, problem.train, problem.validation)
    return train(rounds.second, _select_pseudo_labels(first, problem.train), problem.validation)


def _measure_separation(graph: sp.csr_array, points: np.ndarray) -> float:
    """The probability that a node is more like one of its neighbours than like a random node."""
    nodes, neighbors = (end[:: 1 + graph.nnz // 100_000] for end in graph.nonzero())
    random_nodes = np.random.default_rng(0).permutation(neighbors)
    margins = np.vecdot(points[nodes], points[neighbors] - points[random_nodes])
    return float((margins[margins != 0] > 0).mean()) if margins.any() else 1.0


def _build_stage_graphs(
    graph: sp.csr_array, trust: sp.csr_array, neighbors: sp.csr_array, strength: float
) -> StageGraphs:
    def combine_weights(filter_strength: float) -> sp.csr_array:
        retained = (1 - filter_strength) * graph + filter_strength * trust
        return EDGE_WEIGHT * retained + strength * NEIGHBOR_WEIGHT * neighbors

    return StageGraphs(
        combine_weights(strength), combine_weights(strength * (1 - RESTORED_WEIGHT_FRACTION))
    )


def _fit_validation_labels(
    problem: NodeProblem, train: Trainer, rounds: StageGraphs, baseline_correct: np.ndarray
) -> np.ndarray | None:
    """A model that ignores the training labels, if these prove worse than half the validation's.

    A poisoning attack rewires the training nodes until they sit among another class, and whatever
    learns from them learns the wrong map. Each half of the validation nodes is scored by a network
    fitted to the other half, so the comparison with `baseline_correct` is on held-out nodes.
    """
    nodes = np.nonzero(problem.validation.T)[1]  # In order of class, so the halves are stratified.
    if len(nodes) < 2:
        return None
    in_half = np.zeros((len(problem.validation), 1), bool)
    in_half[nodes[::2]] = True
    half, remainder = problem.validation * in_half, problem.validation * ~in_half
    from_half = train(rounds.first, half, remainder)
    from_rest = train(rounds.first, remainder, half)
    if not _is_significantly_better(
        problem.is_correct(np.where(in_half, from_rest, from_half)), baseline_correct
    ):
        return None
    targets = _select_pseudo_labels((from_half + from_rest) / 2, problem.validation)
    return train(rounds.second, targets, problem.validation)


def _select_pseudo_labels(probabilities: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The given labels, and the most confident predictions of each class at the other nodes."""
    predicted = probabilities.argmax(axis=1)
    targets = np.zeros_like(given)
    for label in np.unique(predicted):
        members = np.flatnonzero(predicted == label)
        ranked = members[np.argsort(-probabilities[members, label])]
        targets[ranked[: round(PSEUDO_LABEL_FRACTION * len(ranked))], label] = 1
    return np.where(given.any(axis=1, keepdims=True), given, targets)


def _is_significantly_better(
    is_correct: np.ndarray, baseline_correct: np.ndarray, margin: float = 0
) -> bool:
    """Whether the lead in accuracy exceeds `margin`, by a paired test in the manner of McNemar."""
    wins, losses = (is_correct & ~baseline_correct).sum(), (baseline_correct & ~is_correct).sum()
    return bool(wins - losses - margin * len(is_correct) > Z_THRESHOLD * np.sqrt(wins + losses))
