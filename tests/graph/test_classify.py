import jax
import jax.numpy as jnp
import networkx
import numpy as np
import pytest
import scipy.sparse as sp

from svdjax import graph
from svdjax.graph import auto
from svdjax.graph.operators import build_feature_operator
from svdjax.graph.problem import validate_problem

KEY = jax.random.key(0)
DATA = graph.planted_graph(KEY, num_nodes=600, topical=0.45, homophily=0.9)
TARGET_NODES = DATA.test[:60]
ATTACKED = graph.add_wrong_edges(KEY, DATA.adjacency, DATA.labels, victims=TARGET_NODES, edges=6)
ARGUMENTS = {name: value for name, value in DATA._asdict().items() if name != "test"}


def fit(**changes):
    return graph.fit_nodes(**ARGUMENTS | changes)


def accuracy(nodes=DATA.test, **changes):
    return np.mean((fit(**changes).predictions == DATA.labels)[nodes])


def test_the_gcn_and_its_gradient_match_dense_algebra():
    looped = DATA.adjacency.toarray() + np.eye(600)
    dense = looped / np.sqrt(np.outer(looped.sum(1), looped.sum(1)))
    inputs = (graph.propagation(DATA.adjacency), build_feature_operator(DATA.features))
    model = graph.GCN(4)
    shapes = jax.eval_shape(model.init, KEY, *inputs)
    params = jax.tree.map(lambda s: np.random.default_rng(0).normal(size=s.shape), shapes)

    def compute_reference(params):
        p = params["params"]
        hidden = dense @ DATA.features.toarray() @ p["hidden_kernel"] + p["hidden_bias"]
        return dense @ jnp.maximum(hidden, 0) @ p["output_kernel"] + p["output_bias"]

    def value_and_gradient(network):
        return jax.jit(jax.value_and_grad(lambda p: jnp.mean(network(p) ** 2)))(params)

    result = value_and_gradient(lambda p: model.apply(p, *inputs))
    for actual, exact in zip(
        *map(jax.tree.leaves, (result, value_and_gradient(compute_reference))), strict=True
    ):
        assert np.linalg.norm(actual - exact) < 1e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize("defense", ["none", "truncation", "jaccard", "filter", "auto"])
def test_every_defense_learns_a_clean_graph(defense):
    assert accuracy(defense=defense) > 0.85


def test_auto_withstands_an_attack_that_validation_cannot_see():
    undefended = fit(adjacency=ATTACKED, defense="none")
    assert undefended.validation_accuracy["none"] > 0.9
    assert np.mean((undefended.predictions == DATA.labels)[TARGET_NODES]) < 0.6
    assert accuracy(TARGET_NODES, adjacency=ATTACKED) > 0.75


def test_useless_features_do_not_make_auto_worse_than_no_defense():
    noise = graph.planted_graph(KEY, num_nodes=600, topical=0).features
    assert accuracy(features=noise) > accuracy(features=noise, defense="none")


@pytest.mark.parametrize("mistakes, chosen", [(4, "features filter"), (12, "none")])
def test_auto_drops_its_defense_only_at_a_clear_cost(mistakes, chosen):
    problem = validate_problem(**ARGUMENTS)

    def train(weights, *_):
        predicted = DATA.labels.copy()
        if weights is not problem.graph:
            predicted[DATA.validation[:mistakes]] -= 1
        return np.eye(4)[predicted]

    assert auto.select_defense(problem, train)[0] == chosen


def test_auto_without_features_survives_training_nodes_that_were_moved():
    order = np.arange(600)
    train = np.sort(DATA.train)
    order[train] = np.roll(train, len(train) // 2)
    moved = {"adjacency": DATA.adjacency[order][:, order], "features": None}
    assert fit(features=None).defense == "structure filter"
    assert accuracy(**moved, defense="none") < 0.5
    assert accuracy(**moved) > 0.85


def test_other_labels_are_never_read_and_classes_keep_their_numbers():
    labels = 10.0 * DATA.labels + 3
    labels[DATA.test] = np.nan
    masks = {name: np.isin(np.arange(600), ARGUMENTS[name]) for name in ("train", "validation")}
    result = graph.classify_nodes(**ARGUMENTS | masks | {"labels": labels})
    np.testing.assert_array_equal(result, 10 * fit().predictions + 3)


def test_the_units_of_the_features_do_not_matter():
    np.testing.assert_allclose(
        fit(features=DATA.features * 1e20, defense="none").probabilities,
        fit(defense="none").probabilities,
        atol=1e-3,
    )


def test_a_graph_without_edges_is_classified_by_its_features():
    assert accuracy(adjacency=sp.csr_array((600, 600))) > 0.8


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"validation": DATA.train[:3]}, "overlap in 3 nodes"),
        ({"train": []}, "train holds no nodes"),
        ({"train": [600]}, "outside the range"),
        ({"train": [0.5]}, "indices or a boolean mask"),
        ({"labels": DATA.labels[1:]}, "a class for each node"),
        ({"labels": DATA.labels - 1}, "non-negative"),
        ({"labels": DATA.labels + 0.5}, "whole"),
        ({"features": DATA.features[1:]}, "599 rows for 600 nodes"),
        ({"features": DATA.features * np.nan}, "features contains NaN"),
        ({"features": None, "defense": "jaccard"}, "need features"),
        ({"defense": "svd"}, "defense must be one of"),
        ({"rank": 5}, "rank applies"),
        ({"defense": "truncation", "rank": 600}, "between 1 and 599"),
        ({"feature_rank": 200}, "between 1 and 199"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        fit(**changes)


def test_networkx_graphs_and_edge_indices_are_read_as_their_matrix():
    edges, expected = [(2, 0), (1, 2)], np.zeros((4, 4))
    expected[[2, 0, 1, 2], [0, 2, 2, 1]] = 1
    numbered, named = networkx.DiGraph(edges), networkx.Graph()
    numbered.add_node(3)
    named.add_nodes_from("dcba")
    named.add_edges_from(["bd", "cb"])
    for given in numbered, named, np.array(edges).T, np.array([[2, 1, 0], [0, 2, 2]]):
        np.testing.assert_array_equal(graph.simple_graph(given, num_nodes=4).toarray(), expected)
    options = {"train": [0, 3], "validation": [1], "defense": "none", "epochs": 5}
    fits = (
        graph.fit_nodes(a, None, [0, 0, 0, 1], **options) for a in (np.array(edges).T, expected)
    )
    np.testing.assert_array_equal(*(fit.probabilities for fit in fits))
    with pytest.raises(ValueError, match="outside the range 0 to 1"):
        graph.simple_graph(np.array([[2, 1, 0], [0, 2, 2]]), num_nodes=2)


def test_jaccard_refuses_features_that_no_neighbours_share():
    options = {"train": [0, 1], "validation": [2], "defense": "jaccard"}
    with pytest.raises(ValueError, match="would drop 100% of the edges"):
        graph.fit_nodes(np.ones((4, 4)), np.eye(4), [0, 1, 0, 1], **options)
