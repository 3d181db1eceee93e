"""Data frames, sparse matrices and label names, each against the same thing done by hand."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression

from experiments.raw import generate_documents
from svdjax import Votes, files, fit_head
from svdjax.fit import Settings
from svdjax.sklearn import RobustClassifier

RNG = np.random.default_rng(0)
TRUTH = np.arange(300) % 3
X = 5 * np.eye(3)[TRUTH] + RNG.normal(size=(300, 3))
GIVEN = np.where(np.arange(300) < 30, (TRUTH + 1) % 3, TRUTH)
NAMES = np.array(["cat", "dog", "owl"], object)
MISSING_VALUES = np.arange(300) % 10 == 9
FRAME = pd.DataFrame(
    {
        "size": pd.array(np.where(MISSING_VALUES, np.nan, X[:, 0]), "Float64"),
        "count": pd.array(X[:, 1].round(), "Int64"),
        "tall": pd.array(X[:, 2] > 2.5, "boolean"),
        "zone": pd.Categorical(np.where(np.arange(300) % 4, 7, 30)),
        "kind": np.where(MISSING_VALUES, None, np.where(np.arange(300) % 5 < 3, "u", "v")),
        "born": pd.to_datetime(np.arange(300) % 7, unit="D"),
    }
)


@pytest.fixture(scope="module")
def framed():
    return fit_head(FRAME, NAMES[GIVEN], linear=True)


def test_a_frame_is_encoded_as_by_hand(framed):
    size, kind, zone = FRAME["size"], FRAME.kind, FRAME.zone
    columns = [
        size.fillna(size.median()),
        MISSING_VALUES,
        FRAME["count"],
        FRAME.tall,
        zone == 7,
        zone == 30,
    ]
    columns += [kind == "u", kind == "v", MISSING_VALUES, np.arange(300) % 7 * 86400]
    x = np.array([np.asarray(column, float) for column in columns]).T
    np.testing.assert_allclose(framed.logits(FRAME), x @ framed.kernel + framed.bias, atol=1e-4)
    np.testing.assert_allclose(framed.kernel, fit_head(x, GIVEN, linear=True).kernel, atol=1e-4)
    assert np.mean(framed.predict(FRAME) == NAMES[TRUTH]) > 0.97


def test_columns_go_by_name_and_new_values_are_no_error(framed, tmp_path):
    files.write_head(tmp_path / "head.npz", framed)
    head = files.read_head(tmp_path / "head.npz").head
    shuffled = FRAME[FRAME.columns[::-1]]
    for rows in shuffled.assign(other=[1, "a", 2.5] * 100), pa.table(shuffled):
        np.testing.assert_array_equal(head.logits(rows), framed.logits(FRAME))
    new = FRAME.assign(kind=FRAME.kind.where(TRUTH > 0, "never seen"), zone=None, count=None)
    assert np.mean(head.predict(new) == NAMES[TRUTH]) > 0.85


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"note": [f"this is text number {i}" for i in range(300)]}, "'note'.*embed=True"),
        ({"key": [f"k{i}" for i in range(300)]}, "'key'.*If they are ids"),
        ({"mixed": [1.5, "a", None] * 100}, "'mixed' mixes"),
        ({"count": np.where(MISSING_VALUES, np.inf, 1)}, "'count' is infinite at row index 9"),
        ({"vector": [[1.0], [1.0, 2.0], [3.0]] * 100}, "'vector' differ in length"),
    ],
)
def test_errors_name_the_column(change, cause):
    with pytest.raises(ValueError, match=cause):
        fit_head(FRAME.assign(**change), GIVEN)


def test_errors_at_prediction_name_the_column(framed):
    with pytest.raises(ValueError, match="needs the columns 'zone'"):
        framed.predict(FRAME.drop(columns="zone"))
    with pytest.raises(ValueError, match="'count' must hold numbers"):
        framed.predict(FRAME.assign(count="many"))
    with pytest.raises(ValueError, match=r"'kind' has categories that .* such as 'w'"):
        framed.predict(FRAME.assign(kind="w"))
    with pytest.raises(ValueError, match="'born' must hold dates or times, but has '86400000'"):
        framed.predict(FRAME.assign(born=86_400_000))
    with pytest.raises(ValueError, match="'count' must hold numbers, but has '1970"):
        framed.predict(FRAME.assign(count=FRAME.born))


def test_the_schema_reads_other_spellings_and_containers(framed):
    respelled = FRAME.assign(
        kind=FRAME.kind.str.upper(),
        zone=FRAME.zone.astype(float).astype(str),
        tall=FRAME.tall.astype(str),
        born=FRAME.born.astype(str),
    )
    for rows in respelled, FRAME.to_dict("records"), FRAME.to_dict("list"), pl.from_pandas(FRAME):
        np.testing.assert_array_equal(framed.logits(rows), framed.logits(FRAME))


@pytest.mark.parametrize(
    "column",
    [
        7 - GIVEN,
        NAMES[2 - GIVEN],
        np.where(MISSING_VALUES, np.nan, GIVEN),
        pd.Categorical(NAMES[GIVEN]),
    ],
)
def test_a_copy_of_the_labels_is_refused(column):
    for fit in fit_head, RobustClassifier().fit:
        with pytest.raises(ValueError, match="'code' is a copy of the labels"):
            fit(FRAME.assign(code=column), NAMES[GIVEN])


@pytest.mark.parametrize(
    "counter", [3 * np.arange(300), pd.to_datetime(np.arange(300) // 4, unit="s")]
)
def test_a_counter_is_refused_only_if_the_rows_are_sorted_by_label(counter):
    order = np.argsort(GIVEN, kind="stable")
    with pytest.raises(ValueError, match="'n' counts or times rows that are sorted"):
        fit_head(FRAME.iloc[order].assign(n=counter), GIVEN[order])
    order = np.random.default_rng(0).permutation(300)
    fit = fit_head(pd.DataFrame(X[order]).assign(n=counter), GIVEN[order], linear=True)
    assert fit.is_issue[order < 30].mean() > 0.9


def test_a_rare_spelling_of_a_category_is_that_category(framed):
    typo = FRAME.assign(kind=FRAME.kind.mask(np.arange(300) == 0, "U."))
    np.testing.assert_array_equal(fit_head(typo, NAMES[GIVEN], linear=True).kernel, framed.kernel)


def test_a_row_of_totals_is_refused():
    with pytest.raises(ValueError, match="totals"):
        fit_head(pd.DataFrame(np.vstack([X, X.sum(axis=0)])), [*GIVEN, None])


@pytest.mark.parametrize(
    "name, cause", [("Cat ", "Spell one"), ("NA", "no label"), ("cat|dog", "lists")]
)
def test_doubtful_names_need_num_classes(name, cause):
    labels = np.where(MISSING_VALUES, name, NAMES[GIVEN])
    with pytest.raises(ValueError, match=cause):
        fit_head(X, labels)
    assert name in fit_head(X, labels, num_classes=4, linear=True).classes


def test_annotators_that_differ_only_in_spelling_are_refused():
    with pytest.raises(ValueError, match="'Ann', 'ann' differ only in spelling"):
        fit_head(X, Votes(np.arange(300), np.where(MISSING_VALUES, "ann", "Ann"), GIVEN))


def test_intervals_are_categories_and_sparse_columns_are_numbers():
    frame = pd.DataFrame(
        {"band": pd.cut(X[:, 0], [-9, 2.5, 9]), "rare": pd.arrays.SparseArray(X[:, 1])}
    )
    by_hand = np.c_[X[:, 0] <= 2.5, X[:, 0] > 2.5, X[:, 1]]
    np.testing.assert_allclose(
        fit_head(frame, GIVEN).kernel, fit_head(by_hand, GIVEN).kernel, atol=1e-4
    )


def test_rows_that_share_their_categories_are_no_copies():
    codes = RNG.integers(3, size=(2000, 6))
    frame = pd.DataFrame(codes).astype("category").assign(weight=RNG.normal(size=2000))
    frame = pd.concat([frame, frame[:5]])
    fit = fit_head(frame, (frame[0] == 0) ^ (frame.weight > 1))
    assert fit.duplicate_of[2000:].tolist() == [*range(5)] and np.mean(fit.duplicate_of >= 0) < 0.05


@pytest.mark.parametrize(
    "form",
    [
        lambda y: [None if gap else name for gap, name in zip(MISSING_VALUES, y, strict=True)],
        lambda y: pd.Series(y).mask(MISSING_VALUES),
        lambda y: pd.Series(y, dtype="string").mask(MISSING_VALUES),
        lambda y: pd.Series(y).mask(MISSING_VALUES).astype("category"),
        lambda y: np.where(MISSING_VALUES, "nan", y).astype(str),
        lambda y: pa.array(y, mask=MISSING_VALUES),
        lambda y: [set() if gap else {name} for gap, name in zip(MISSING_VALUES, y, strict=True)],
    ],
)
def test_names_with_gaps_equal_the_matrix(form):
    expected = fit_head(X, np.eye(3, dtype=bool)[GIVEN] & ~MISSING_VALUES[:, None], linear=True)
    fit = fit_head(X, form(NAMES[GIVEN]), linear=True)
    np.testing.assert_array_equal(fit.kernel, expected.kernel)
    assert fit.classes.tolist() == NAMES.tolist()
    for field in "suggested_label", "alternative_label", "consensus":
        assert getattr(fit, field).tolist() == NAMES[getattr(expected, field)].tolist()


@pytest.mark.parametrize(
    "labels, matrix",
    [
        ([0, np.nan, 2], [[1, 0, 0], [0, 0, 0], [0, 0, 1]]),
        (pd.array([0, None, 2], "Int64"), [[1, 0, 0], [0, 0, 0], [0, 0, 1]]),
        ([[0], [0, 1], 2], [[1, 0, 0], [1, 1, 0], [0, 0, 1]]),
        ([[0, 1], [1, 2], [0, 2]], [[1, 1, 0], [0, 1, 1], [1, 0, 1]]),
        ([[1, 1, 0], [0, 1, 0], [0, 0, 1]], [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
    ],
)
def test_numbers_stay_indices(labels, matrix):
    fit = fit_head(X, pd.concat([pd.Series(labels)] * 100), linear=True)
    np.testing.assert_array_equal(
        fit.kernel, fit_head(X, np.array(matrix * 100), linear=True).kernel
    )
    assert fit.predict(X).dtype.kind == "i"


def test_everything_else_may_go_by_name():
    checked, p = np.arange(300) % 8 == 0, 0.1 + 0.7 * np.eye(3)[TRUTH]
    by_index = fit_head(
        X,
        Votes.from_columns(np.c_[GIVEN, np.where(MISSING_VALUES, -1, TRUTH)]),
        verified=np.where(checked, TRUTH, -1),
        probabilities=p,
        class_prior=[1, 2, 3],
    )
    by_name = fit_head(
        X,
        Votes.from_columns(np.c_[NAMES[GIVEN], np.where(MISSING_VALUES, None, NAMES[TRUTH])]),
        verified=np.where(checked, NAMES[TRUTH], None),
        probabilities=pd.DataFrame(p, columns=NAMES)[NAMES[::-1]],
        class_prior={"owl": 3, "cat": 1, "dog": 2},
    )
    np.testing.assert_allclose(by_name.logits(X), by_index.logits(X), atol=1e-4)
    traced = jax.jit(lambda head, x: head.predict(x))(by_name, X)
    assert by_name.classes[traced].tolist() == by_name.predict(X).tolist()


@pytest.mark.parametrize("verified", [["Cat", *[None] * 299], TRUTH])
def test_verified_must_spell_names_as_the_labels_do(verified):
    with pytest.raises(ValueError, match="as the labels spell it"):
        fit_head(X, NAMES[GIVEN], verified=verified)


@pytest.fixture(scope="module")
def words():
    x, truth = generate_documents(3000, 40_000, 4)
    return x[:1500], truth[:1500], x[1500:], truth[1500:]


def test_wide_sparse_rows_match_logistic_regression_and_stay_sparse(words, monkeypatch):
    x, y, x_test, truth = words
    best = max(LogisticRegression(C=c).fit(x, y).score(x_test, truth) for c in (1, 10, 100))
    for kind in scipy.sparse.csr_array, scipy.sparse.csr_matrix:
        monkeypatch.setattr(kind, "toarray", None)
    before, model = x.copy(), RobustClassifier().fit(x, y)
    assert model.score(x_test, truth) > best - 0.01 and model.is_issue_.mean() < 0.02
    head = model.head_
    np.testing.assert_allclose(head.logits(x_test), x_test @ head.kernel + head.bias, atol=1e-5)
    assert (before != x).nnz == 0


def test_wrong_labels_and_copies_are_found_in_sparse_rows(words):
    x, truth = scipy.sparse.vstack([words[0], words[2], words[0][:3]]), np.r_[words[1], words[3]]
    truth = np.r_[truth, truth[:3]]
    wrong = RNG.random(len(truth)) < 0.2
    large = scipy.sparse.coo_array(1e6 * RNG.random((len(truth), 1)))
    fit = fit_head(x, (truth + wrong * RNG.integers(1, 4, len(truth))) % 4)
    assert (fit.is_issue & wrong).sum() > 0.7 * max(wrong.sum(), fit.is_issue.sum())
    assert fit.duplicate_of[-3:].tolist() == [0, 1, 2] and len(fit.to_review(20)) == 20
    # One column in other units must not drown the rest.
    mixed = scipy.sparse.hstack([x, large])
    scores = (
        fit_head(a[:1500], truth[:1500]).predict(a[1500:]) for a in (x.tocsr(), mixed.tocsr())
    )
    plain, beside = (np.mean(item == truth[1500:]) for item in scores)
    assert beside > plain - 0.02


@pytest.mark.parametrize("on_device", [False, True])
def test_sparse_rows_learn_from_votes_and_a_review(words, on_device):
    x, truth, x_test, y_test = words
    drained = np.where((truth == 1) & (np.arange(1500) % 10 < 7), 0, truth)
    votes, verified = Votes.from_columns(np.c_[drained, drained]), truth.copy()
    verified[200:] = -1
    options = {"settings": Settings(on_device=on_device), "sample_weights": 1 + truth % 2}
    before, after = (fit_head(x, votes, verified=v, **options) for v in (None, verified))
    assert (
        np.mean(after.predict(x_test) == y_test) > np.mean(before.predict(x_test) == y_test) + 0.1
    )


def test_too_many_weights_are_refused():
    with pytest.raises(ValueError, match="10,000 columns in use times 10,000 classes"):
        fit_head(scipy.sparse.eye_array(10_000), np.arange(10_000))


def test_a_narrow_sparse_matrix_equals_the_dense_one():
    dense, sparse = fit_head(X, GIVEN), fit_head(scipy.sparse.csc_matrix(X), GIVEN)
    np.testing.assert_allclose(sparse.logits(scipy.sparse.coo_array(X)), dense.logits(X), atol=1e-4)
    with pytest.raises(ValueError, match="first in row 9"):
        fit_head(scipy.sparse.csr_array(np.where(MISSING_VALUES[:, None], np.nan, X)), GIVEN)


def test_the_estimator_takes_a_frame():
    model = RobustClassifier().fit(FRAME, NAMES[GIVEN])
    assert model.score(FRAME, NAMES[TRUTH]) > 0.97 and list(model.feature_names_in_) == [*FRAME]
