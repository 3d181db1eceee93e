"""Low-rank defences for node classification on attacked graphs, in O(n r + edges) memory."""

from svdjax.graph.classify import NodeFit, classify_nodes, fit_nodes
from svdjax.graph.degree_tail import (
    degree_tail_probability,
    power_law_exponent,
    protected_degree,
    rank_by_degree_tail,
)
from svdjax.graph.edges import simple_graph
from svdjax.graph.eigensolver import LowRank
from svdjax.graph.embeddings import feature_embedding, spectral_embedding
from svdjax.graph.filters import edge_trust, jaccard_prune, neighbor_graph
from svdjax.graph.gcn import GCN, train_gcn
from svdjax.graph.operators import propagation, weighted_propagation
from svdjax.graph.synthetic import LabelledGraph, add_wrong_edges, planted_graph
from svdjax.graph.truncation import low_rank, low_rank_features

__all__ = [
    "GCN",
    "LabelledGraph",
    "LowRank",
    "NodeFit",
    "add_wrong_edges",
    "classify_nodes",
    "degree_tail_probability",
    "edge_trust",
    "feature_embedding",
    "fit_nodes",
    "jaccard_prune",
    "low_rank",
    "low_rank_features",
    "neighbor_graph",
    "planted_graph",
    "power_law_exponent",
    "propagation",
    "protected_degree",
    "rank_by_degree_tail",
    "simple_graph",
    "spectral_embedding",
    "train_gcn",
    "weighted_propagation",
]
