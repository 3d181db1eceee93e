"""What must not change a fit, on seeded random problems."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import svdjax
from tests.reference import blobs

quick = settings(max_examples=5, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    seed, c = draw(st.integers(0, 999)), draw(st.integers(2, 5))
    x, truth = blobs(draw(st.integers(150, 300)), draw(st.integers(6, 20)), c, seed=seed)
    rng, rate = np.random.default_rng(seed), draw(st.sampled_from([0, 0.3]))
    return x, np.where(rng.random(len(x)) < rate, rng.integers(c, size=len(x)), truth), rng


def assert_alike(fit, x, probabilities, quality):
    assert np.abs(fit.predict_proba(x) - probabilities).mean() < 0.01
    assert np.abs(fit.label_quality - quality).mean() < 0.01


@quick
@given(problems())
def test_renaming_classes(problem):
    x, y, rng = problem
    names = rng.permutation(y.max() + 1)
    other = svdjax.fit_head(x, names[y])
    assert_alike(svdjax.fit_head(x, y), x, other.predict_proba(x)[:, names], other.label_quality)


@quick
@given(problems())
def test_reordering_rows(problem):
    x, y, rng = problem
    order = rng.permutation(len(x))
    other = svdjax.fit_head(x[order], y[order])
    quality = other.label_quality[np.argsort(order)]
    assert_alike(svdjax.fit_head(x, y), x, other.predict_proba(x), quality)


@quick
@given(problems(), st.integers(2, 4))
def test_copying_every_row(problem, copies):
    x, y, _ = problem
    other = svdjax.fit_head(np.repeat(x, copies, axis=0), np.repeat(y, copies))
    assert_alike(svdjax.fit_head(x, y), x, other.predict_proba(x), other.label_quality[::copies])


@quick
@given(problems())
def test_rescaling_and_shifting_columns(problem):
    x, y, rng = problem
    changed = (x + 10 * rng.normal(size=x.shape[1])) * 10 ** rng.uniform(-2, 2, x.shape[1])
    other = svdjax.fit_head(changed, y)
    assert_alike(svdjax.fit_head(x, y), x, other.predict_proba(changed), other.label_quality)


@quick
@given(problems(), st.booleans())
def test_adding_rows_with_no_label_or_every_label(problem, every):
    x, y, rng = problem
    extra = np.vstack([x, 50 * rng.standard_normal((2000, x.shape[1]), "f4")])
    sets = np.vstack([np.eye(y.max() + 1, dtype=bool)[y], np.full((2000, y.max() + 1), every)])
    other, fit = svdjax.fit_head(extra, sets), svdjax.fit_head(x, sets[: len(x)])
    assert_alike(fit, x, other.predict_proba(x), other.label_quality[: len(x)])
    assert not other.is_suspect[len(x) :].any()
