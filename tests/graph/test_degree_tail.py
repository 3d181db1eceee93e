import jax
import numpy as np
import pytest

from svdjax import graph

ADJACENCY = graph.planted_graph(jax.random.key(0), num_nodes=90).adjacency
DEGREES = np.diff(ADJACENCY.indptr)


def sum_tail(threshold, d_min=2):
    """The same probability from the zeta function's series, term by term."""
    fitted = DEGREES[d_min <= DEGREES]
    exponent = 1 + len(fitted) / np.log(fitted / (d_min - 0.5)).sum()
    steps = np.arange(20_000.0)

    def sum_mass(start):
        return ((start + steps) ** -exponent - (DEGREES.max() + 1 + steps) ** -exponent).sum()

    return np.clip(sum_mass(max(threshold, d_min)) / sum_mass(d_min), 0, 1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_tail_matches_the_series(transform):
    thresholds = np.array([0, 3, 4.5, 11, 1000])
    result = transform(graph.degree_tail_probability)(DEGREES, thresholds, d_min=3)
    np.testing.assert_allclose(result, [sum_tail(t, d_min=3) for t in thresholds], atol=1e-5)


def test_the_exponent_of_a_power_law_is_recovered():
    degrees = np.round(9.5 * (1 + np.random.default_rng(0).pareto(1.5, 20_000)))
    assert graph.power_law_exponent(degrees, d_min=10) == pytest.approx(2.5, abs=0.03)


@pytest.mark.parametrize("tau", [0.05, 0.6])
def test_the_rank_matches_a_search_of_the_whole_spectrum(tau):
    spectrum = np.linalg.svd(ADJACENCY.toarray().astype(float), compute_uv=False)
    expected = sum(sum_tail(s**2) < tau for s in spectrum)
    assert graph.rank_by_degree_tail(ADJACENCY, tau=tau) == expected


def test_an_impossible_request_is_named():
    with pytest.raises(ValueError, match="No rank meets tau"):
        graph.rank_by_degree_tail(np.outer(np.arange(9) == 0, np.ones(9)), tau=0.001)
    with pytest.raises(ValueError, match="max_rank=16"):
        graph.rank_by_degree_tail(ADJACENCY, tau=0.6, max_rank=16)
    with pytest.raises(ValueError, match="between 0 and 1"):
        graph.rank_by_degree_tail(ADJACENCY, tau=float("nan"))
    with pytest.raises(ValueError, match="d_min=500"):
        graph.rank_by_degree_tail(ADJACENCY, tau=0.1, d_min=500)
