import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from svdjax import graph
from svdjax.graph import lanczos

N, RANK = 300, 10  # One size throughout, so that compilations are shared.


def padded(*blocks):
    joined = scipy.linalg.block_diag(*blocks)
    return np.pad(joined, (0, N - len(joined)))


def star(leaves):
    return np.outer(np.arange(leaves + 1) == 0, np.ones(leaves + 1))


def draw_graph(n, density, seed=0):
    return (np.random.default_rng(seed).random((n, n)) < density).astype(float)


def simple(matrix):
    dense = matrix.toarray() if sp.issparse(matrix) else matrix
    return ((dense + dense.T > 0) & ~np.eye(len(dense), dtype=bool)).astype(float)


def truncate_exactly(matrix, rank):
    values, vectors = np.linalg.eigh(simple(matrix))
    top = np.argsort(-np.abs(values))[:rank]
    return values[top], (vectors[:, top] * values[top]) @ vectors[:, top].T


def error(found, exact):
    return np.linalg.norm(found - exact) / max(np.linalg.norm(exact), 1e-9)


GRAPHS = {
    "random": draw_graph(N, 0.01),
    "dense": draw_graph(N, 0.08),
    "identical components": padded(*[draw_graph(60, 0.05)] * 4),
    "more ties than columns": padded(*[np.ones((5, 5))] * 60),
    "ties of both signs": padded(*[star(4)] * 60),
    "rank 2": star(N - 1),
    "one clique": padded(np.ones((120, 120))),
    "cycle": np.roll(np.eye(N), 1, axis=0),
    "no edges": np.zeros((N, N)),
}


@pytest.fixture(params=["lanczos first", "blocks alone"])
def each_solver(request, monkeypatch):
    if request.param == "blocks alone":
        monkeypatch.setattr(lanczos, "MAX_ENTRIES", 0)


@pytest.mark.parametrize("name", GRAPHS)
def test_eigenpairs_match_float64(name, each_solver):
    top = graph.low_rank(GRAPHS[name], rank=RANK)
    values, vectors = np.asarray(top.values, float), np.asarray(top.vectors, float)
    assert top.converged
    assert error(np.abs(values), np.abs(truncate_exactly(GRAPHS[name], RANK)[0])) < 1e-5
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(RANK), atol=1e-5)
    residuals = np.linalg.norm(simple(GRAPHS[name]) @ vectors - vectors * values, axis=0)
    assert residuals.max() <= 2e-5 * abs(values[0])
    np.testing.assert_allclose(top.residuals, residuals, atol=5e-6 * abs(values[0]))


def test_lanczos_is_trusted_only_with_every_copy_of_an_eigenvalue(monkeypatch):
    matrix, solve = sp.csr_array(simple(GRAPHS["identical components"])), lanczos.eigsh
    values, vectors = np.linalg.eigh(matrix.toarray())
    order = np.argsort(-np.abs(values))
    for result, full in (order[:5], True), (order[1:6], False):
        first = [(values[result], vectors[:, result])]
        monkeypatch.setattr(
            lanczos, "eigsh", lambda *a, first=first, **k: first.pop() if first else solve(*a, **k)
        )
        assert (lanczos.compute_verified_eigenpairs(matrix, 5, 1e-8, 100) is not None) == full


def test_a_hub_does_not_spoil_the_precision(each_solver):
    leaves = 70_000
    hub = sp.coo_array((np.ones(leaves), (np.zeros(leaves, int), np.arange(1, leaves + 1))))
    hub.resize(leaves + 1, leaves + 1)
    top = graph.low_rank(hub, rank=2)
    assert top.converged
    np.testing.assert_allclose(np.sort(top.values), np.sqrt(leaves) * np.array([-1, 1]), rtol=1e-5)


def test_an_unfinished_solve_says_so():
    with pytest.warns(RuntimeWarning, match="max_products"):
        top = graph.low_rank(GRAPHS["cycle"], rank=RANK, max_products=5)
    assert not top.converged and top.residuals.max() > 1e-2
    with pytest.warns(RuntimeWarning, match="rounding"):
        top = graph.low_rank(GRAPHS["random"], rank=RANK, tolerance=5e-8, max_products=10**9)
    assert not top.converged and top.residuals.max() < 1e-4


def test_the_factored_operator_matches_the_dense_one():
    adjacency = GRAPHS["random"] * (np.arange(N) < 100)
    _, truncated = truncate_exactly(adjacency, RANK)
    scale = (1 + np.maximum(truncated.sum(axis=1), 0)) ** -0.5
    assert truncated.sum(axis=1).min() < -0.01
    operator = graph.propagation(graph.low_rank(adjacency, rank=RANK))
    assert error(operator @ jnp.eye(N), np.outer(scale, scale) * (truncated + np.eye(N))) < 1e-4
    assert sum(part.size for part in operator) == N * RANK + RANK + N


def draw_raw_edges():
    """Directed and weighted, with repeats, self-loops, a stored zero and isolated nodes."""
    rng = np.random.default_rng(0)
    ends = np.vstack([rng.integers(90, size=(300, 2)), [[3, 3], [1, 2], [1, 2], [95, 96]]])
    weights = np.append(rng.uniform(0.1, 5, 303), 0)
    return sp.coo_array((weights, tuple(ends.T)), shape=(100, 100))


def test_every_kind_of_input_is_read_the_same_way():
    edges = draw_raw_edges()
    with_padding = BCOO.fromdense(edges.toarray(), nse=400)
    jax_kinds = BCOO.from_scipy_sparse(edges), BCSR.from_scipy_sparse(edges), with_padding
    for given in (edges, sp.csc_matrix(edges), edges.toarray(), edges.toarray() > 0, *jax_kinds):
        np.testing.assert_array_equal(graph.simple_graph(given).toarray(), simple(edges))
    assert edges.nnz == 304


def test_low_rank_under_jit_reads_the_graph_the_same_way():
    traced = jax.jit(lambda adjacency: graph.low_rank(adjacency, rank=4))
    edges = BCOO.from_scipy_sparse(draw_raw_edges())
    top = traced(edges)
    rebuilt = (np.asarray(top.vectors) * np.asarray(top.values)) @ top.vectors.T
    assert error(rebuilt, truncate_exactly(draw_raw_edges(), 4)[1]) < 1e-4
    corrupted = traced(BCOO((edges.data.at[0].set(jnp.nan), edges.indices), shape=edges.shape))
    assert not corrupted.converged and np.isnan(corrupted.values).all()


def test_low_rank_under_vmap_in_float64():
    stack = np.stack([draw_graph(80, 0.05, seed) for seed in range(2)])
    with jax.enable_x64():
        values = np.asarray(jax.vmap(lambda a: graph.low_rank(a, rank=3).values)(stack))
    assert error(values, np.array([truncate_exactly(a, 3)[0] for a in stack])) < 1e-12


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_low_rank_features_match_numpy(form):
    features = np.random.default_rng(0).poisson(0.3, (60, 40))
    u, s, vt = np.linalg.svd(features, full_matrices=False)
    scores, components = graph.low_rank_features(form(features), rank=5)
    assert error(scores @ components, (u[:, :5] * s[:5]) @ vt[:5]) < 1e-4
    np.testing.assert_allclose(np.linalg.norm(scores, axis=0), s[:5], rtol=1e-5)


@pytest.mark.parametrize(
    "adjacency, rank, cause",
    [
        (np.ones((3, 4)), 1, "square"),
        (np.ones(3), 1, "matrix"),
        (sp.csr_array([[0, np.nan], [1, 0]]), 1, "NaN"),
        (-np.ones((3, 3)), 1, "negative"),
        (1j * np.ones((3, 3)), 1, "real"),
        (np.ones((3, 3)), 3, "rank must be between 1 and 2"),
        (np.ones((3, 3)), 0, "rank"),
        (np.ones((3, 3)), 1.5, "rank"),
    ],
)
def test_bad_input_is_named(adjacency, rank, cause):
    with pytest.raises(ValueError, match=cause):
        graph.low_rank(adjacency, rank=rank)
