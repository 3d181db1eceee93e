"""Node classification behind a defence, in one call."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
import scipy.sparse as sp
from jax.typing import ArrayLike

from svdjax.arrays.checks import validate_integer
from svdjax.graph import auto
from svdjax.graph.edges import HostMatrix, Matrix
from svdjax.graph.filters import jaccard_prune
from svdjax.graph.gcn import EPOCHS, train_gcn
from svdjax.graph.operators import build_feature_operator, propagation, weighted_propagation
from svdjax.graph.problem import NodeProblem, validate_problem
from svdjax.graph.truncation import low_rank, low_rank_features

Defense = Literal["auto", "none", "truncation", "jaccard", "filter"]
DEFAULT_RANK = 50
MIN_KEPT_FRACTION = 0.25
"""No attack adds three edges for each real one, so then the features are at fault."""


class NodeFit(NamedTuple):
    """A classification of every node, and how it was reached.

    Attributes:
        predictions: The predicted classes, shape [n].
        probabilities: Shape [n, c], a column for each of `classes`.
        classes: The labels seen at the training and validation nodes, ascending, shape [c].
        defense: The name of the model behind the predictions.
        validation_accuracy: That of every model tried, by name. It is no held-out score for a
            model whose name ends in "validation labels", which was fitted to them.
    """

    predictions: np.ndarray
    probabilities: np.ndarray
    classes: np.ndarray
    defense: str
    validation_accuracy: dict[str, float]


def classify_nodes(
    adjacency: Matrix,
    features: Matrix | None,
    labels: ArrayLike,
    *,
    train: ArrayLike,
    validation: ArrayLike,
    defense: Defense = "auto",
    key: jax.Array | None = None,
    **options: Any,
) -> np.ndarray:
    """The predicted class of every node, shape [n]. `fit_nodes` describes the arguments.

    Examples:
        >>> two_cliques = np.kron(np.eye(2), np.ones((4, 4)))
        >>> labels = np.array([0, 0, -1, -1, 1, 1, -1, -1])
        >>> classify_nodes(two_cliques, None, labels, train=[0, 4], validation=[1, 5]).tolist()
        [0, 0, 0, 0, 1, 1, 1, 1]
    """
    options |= {"train": train, "validation": validation, "defense": defense, "key": key}
    return fit_nodes(adjacency, features, labels, **options).predictions


def fit_nodes(
    adjacency: Matrix,
    features: Matrix | None,
    labels: ArrayLike,
    *,
    train: ArrayLike,
    validation: ArrayLike,
    defense: Defense = "auto",
    key: jax.Array | None = None,
    rank: int | None = None,
    feature_rank: int | None = None,
    epochs: int = EPOCHS,
) -> NodeFit:
    """Trains a two-layer GCN on a graph whose edges may have been tampered with.

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        features: X, shape [n, d], sparse or dense. None stands for the identity.
        labels: Class indices, shape [n]. Only those at `train` and `validation` are read.
        train: The nodes to learn from, as indices or a boolean mask.
        validation: Other labelled nodes, which pick the epoch and guide "auto".
        defense: "none"; "truncation", the rank-r graph of Entezari et al.; "jaccard", which prunes
            edges between nodes that share no features; "filter", which weighs edges by a low-rank
            embedding and joins similar nodes; or "auto", which filters, trains again on its own
            confident predictions, and gives way only where validation shows a clear cost.
        key: Draws the initial weights and the dropout. None means `jax.random.key(0)`.
        rank: For "truncation", the rank of the graph. The default is min(50, n - 1).
        feature_rank: If given, the network sees the features truncated to this rank.
        epochs: The most training steps for one network.

    Examples:
        >>> two_cliques = np.kron(np.eye(2), np.ones((4, 4)))
        >>> fit = fit_nodes(two_cliques, None, np.arange(8) // 4, train=[0, 4], validation=[1, 5])
        >>> fit.defense, fit.validation_accuracy[fit.defense]
        ('structure filter', 1.0)
    """
    if defense not in get_args(Defense):
        raise ValueError(f"defense must be one of {get_args(Defense)}, got {defense!r}.")
    if rank is not None and defense != "truncation":
        raise ValueError(f"rank applies to defense='truncation', not {defense!r}.")
    if features is None and (defense == "jaccard" or feature_rank is not None):
        raise ValueError("defense='jaccard' and feature_rank need features, but features is None.")
    validate_integer(epochs, "epochs", 1)
    problem = validate_problem(adjacency, features, labels, train, validation)
    if feature_rank is not None and problem.features is not None:
        validate_integer(feature_rank, "feature_rank", 1, min(problem.features.shape) - 1)
    # The eigensolver needs the most memory, so it runs before the features go to the device.
    defended = _apply_defense(problem, defense, rank)
    fit = build_trainer(problem, jax.random.key(0) if key is None else key, feature_rank, epochs)
    if defense == "auto":
        chosen, models = auto.select_defense(problem, fit)
    else:
        chosen = str(defense)
        models = {chosen: fit(defended, problem.train, problem.validation)}
    accuracy = {name: float(problem.is_correct(model).mean()) for name, model in models.items()}
    predictions = problem.classes[models[chosen].argmax(axis=1)]
    return NodeFit(predictions, models[chosen], problem.classes, chosen, accuracy)


def build_trainer(
    problem: NodeProblem, key: jax.Array, feature_rank: int | None = None, epochs: int = EPOCHS
) -> auto.Trainer:
    """Trains a GCN on the problem's features, given edge weights or an operator, and targets."""
    inputs = build_feature_operator(_scale_features(problem, feature_rank))

    def fit(graph: Any, targets: np.ndarray, validation_targets: np.ndarray) -> np.ndarray:
        operator = weighted_propagation(graph) if sp.issparse(graph) else graph
        return np.asarray(train_gcn(key, operator, inputs, targets, validation_targets, epochs))

    return fit


def _apply_defense(problem: NodeProblem, defense: Defense, rank: int | None) -> Any:
    """Edge weights, or for the truncation its operator. "auto" starts from the graph as given."""
    graph = problem.graph
    if defense == "truncation":
        rank = min(DEFAULT_RANK, graph.shape[0] - 1) if rank is None else rank
        return propagation(low_rank(graph, rank=rank))
    if defense == "jaccard":
        if (pruned := jaccard_prune(graph, problem.features)).nnz < MIN_KEPT_FRACTION * graph.nnz:
            raise ValueError(
                f"defense='jaccard' would drop {1 - pruned.nnz / graph.nnz:.0%} of the edges, as "
                "neighbours share almost no features. Use defense='auto'."
            )
        return pruned
    if defense == "filter":
        _, graphs = next(auto.build_filtered_graphs(problem))
        return graphs.first
    return graph


def _scale_features(problem: NodeProblem, feature_rank: int | None) -> HostMatrix:
    """The features in units that suit a fixed learning rate. Sparse 0/1 features stay as given."""
    features = problem.features
    if features is None:
        return sp.eye_array(problem.graph.shape[0], format="csr")
    n, d = features.shape
    stored = (features != 0).sum()
    if stored > n * d / 2:
        features = features.toarray() if sp.issparse(features) else features
        features = features - features.mean(axis=0, dtype=np.float64).astype(features.dtype)
    if largest := abs(features).max():
        features = features / largest  # First, so that the squares cannot overflow.
        features = features / float(np.sqrt((features * features).sum() / stored))
    if feature_rank is not None:
        # X_r W = scores (components W), and the first layer can learn components W directly.
        return low_rank_features(features, rank=feature_rank)[0]
    return features
