import jax
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics import pairwise_distances, roc_auc_score

from svdjax import graph
from svdjax.graph import filters

DATA = graph.planted_graph(jax.random.key(0), num_nodes=200, topical=0.5, homophily=0.95)
POINTS = graph.feature_embedding(DATA.features, DATA.adjacency)


def test_jaccard_pruning_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(filters, "EDGE_BLOCK", 100)
    similarity = 1 - pairwise_distances(DATA.features.toarray() > 0, metric="jaccard")
    pruned = graph.jaccard_prune(DATA.adjacency, DATA.features, threshold=0.051)
    np.testing.assert_array_equal(pruned.toarray(), DATA.adjacency.toarray() * (similarity > 0.051))
    assert 0 < pruned.nnz < DATA.adjacency.nnz


def test_the_neighbor_graph_matches_a_full_search():
    cosines = POINTS @ POINTS.T - 9 * np.eye(len(POINTS))
    picked = cosines >= np.sort(cosines, axis=1)[:, [-3]]
    result = graph.neighbor_graph(POINTS, neighbors=3).toarray()
    np.testing.assert_allclose(result, cosines * (picked | picked.T), atol=1e-5)


def test_a_search_in_groups_still_finds_the_same_class(monkeypatch):
    monkeypatch.setattr(filters, "SEARCH_GROUP", 70)
    result = graph.neighbor_graph(POINTS, neighbors=3)
    rows, columns = result.nonzero()
    assert np.diff(result.indptr).min() >= 3
    assert np.mean(DATA.labels[rows] == DATA.labels[columns]) > 0.85


def test_false_edges_get_little_trust_unless_the_attacker_knows_the_embedding():
    def separation(**informed):
        attacked = graph.add_wrong_edges(
            jax.random.key(0), DATA.adjacency, DATA.labels, victims=DATA.train, edges=3, **informed
        )
        trust, edges = graph.edge_trust(attacked, POINTS).toarray(), attacked.nonzero()
        np.testing.assert_allclose(trust, trust.T, atol=1e-6)
        return roc_auc_score(DATA.adjacency.toarray()[edges], trust[edges])

    assert separation() > 0.9
    assert separation(embedding=POINTS) < separation() - 0.05


def test_a_node_without_features_keeps_its_edges():
    node = np.diff(DATA.adjacency.indptr).argmax()
    points = graph.feature_embedding(DATA.features.toarray() * (np.arange(200) != node)[:, None])
    assert (graph.edge_trust(DATA.adjacency, points)[[node]] != DATA.adjacency[[node]]).nnz == 0
    assert graph.neighbor_graph(points)[[node]].nnz == 0


@pytest.mark.parametrize("features", [sp.eye_array(60), np.ones((60, 3)), np.zeros((60, 3))])
def test_features_that_liken_no_nodes_give_a_zero_embedding(features):
    assert not graph.feature_embedding(features).any()
