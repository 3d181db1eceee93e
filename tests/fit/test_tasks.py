"""Tags, numeric targets and soft labels."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import f1_score, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

import svdjax
from svdjax import files, report
from svdjax.fit.tasks import ridge
from svdjax.sklearn import RobustMultilabelClassifier, RobustRegressor

TAGS = np.array(["a", "b", "c", "d"])


def draw_tags(seed=0, row_count=900):
    rng = np.random.default_rng(seed)
    truth = rng.random((row_count, 4)) < 0.3
    x = 6 * truth @ np.eye(4, 8) + rng.normal(size=(row_count, 8))
    is_flipped = rng.random(truth.shape) < np.where(truth, [0.3, 0, 0, 0], [0, 0.1, 0, 0])
    return x, truth ^ is_flipped, truth


def draw_targets(seed=0, row_count=600):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 8)) * np.geomspace(0.01, 100, 8)
    signal = 1000 + x @ np.geomspace(100, 0.01, 8)
    return x, signal + 0.3 * rng.normal(size=row_count), signal


def test_leave_one_out_predictions_equal_those_of_refitting():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 6))
    y = x[:, :1] + rng.normal(size=(40, 1))
    problem = ridge.build_problem(x, y, None, False)
    actual = ridge.solve_ridge(problem, np.float32(y.T)).predictions[0]
    z = np.asarray(problem.data.blocks.take(np.arange(40)), float)
    alpha = RidgeCV(ridge.PENALTIES * z.var(axis=0).sum()).fit(z, y).alpha_
    models = (Ridge(alpha).fit(np.delete(z, k, 0), np.delete(y, k)) for k in range(40))
    expected = [model.predict(z[[k]])[0] for k, model in enumerate(models)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_missing_and_spurious_tags_are_found_and_measured():
    (x, given, truth), (x_test, _, y_test) = draw_tags(), draw_tags(1)
    fit = svdjax.fit_multilabel(x, given)
    assert f1_score((given != truth).any(axis=1), fit.is_issue) > 0.95
    assert np.mean(fit.suggested_label == truth) > 0.995
    assert np.mean((fit.tag_quality < 0.5) == (given != truth)) > 0.99
    assert np.mean(fit.predict(x_test) == y_test) > 0.99
    np.testing.assert_allclose(fit.missing_rate, [0.3, 0, 0, 0], atol=0.08)
    np.testing.assert_allclose(fit.spurious_rate, [0, 0.1, 0, 0], atol=0.03)
    jitted = jax.jit(lambda head, x: head.predict_proba(x))(fit.head, x_test)
    np.testing.assert_allclose(
        jitted, scipy.special.expit(x_test @ fit.kernel + fit.bias), atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_gap_shows_noise_unless_a_category_makes_it(seed):
    rng = np.random.default_rng(seed)
    truth, is_wrong = rng.random((400, 1)) < 0.4, rng.random(400) < 0.1
    given, noise = truth ^ is_wrong[:, None], rng.normal(size=(400, 3))
    assert f1_score(is_wrong, svdjax.fit_multilabel(noise + 6 * truth, given).is_issue) > 0.95
    assert svdjax.fit_multilabel(np.c_[noise, truth], given).is_issue.mean() < 0.01


def test_every_form_of_tags_gives_one_result():
    x, given, _ = draw_tags()
    expected, lists = svdjax.fit_multilabel(x, given), [TAGS[row].tolist() for row in given]
    for labels in lists, pd.Series(lists), pd.DataFrame(given, columns=TAGS):
        fit = svdjax.fit_multilabel(x, labels)
        assert fit.classes.tolist() == TAGS.tolist()
        np.testing.assert_array_equal(fit.tag_quality, expected.tag_quality)
    sparse = svdjax.fit_multilabel(*map(scipy.sparse.csr_array, (x, given)))
    np.testing.assert_allclose(sparse.tag_quality, expected.tag_quality, atol=1e-2)


def test_verified_tags_stand_and_rows_without_labels_get_suggestions():
    x, given, truth = draw_tags()
    labels = [TAGS[row].tolist() for row in given[:880]] + [None] * 20
    verified = [TAGS[row].tolist() for row in truth[:100]] + [None] * 800
    fit = svdjax.fit_multilabel(x, labels, verified=verified)
    np.testing.assert_array_equal(fit.is_issue[:100], (given != truth).any(axis=1)[:100])
    np.testing.assert_array_equal(fit.suggested_label[:100], truth[:100])
    assert np.mean(fit.suggested_label[880:] == truth[880:]) > 0.97
    assert not fit.is_suspect[880:].any() and fit.to_review(50).min() >= 100


@pytest.mark.parametrize("seed", range(3))
def test_clean_targets_are_fitted_as_by_least_squares(seed):
    x, y, signal = draw_targets(seed)
    fit, reference = svdjax.fit_regression(x, y), Ridge(1e-9).fit(x, y)
    assert np.std(fit.predict(x) - signal) < np.std(reference.predict(x) - signal) + 0.005
    assert fit.is_issue.sum() <= 2 and fit.residual_scale == pytest.approx([0.3], rel=0.1)


@pytest.mark.parametrize("error", [3, 1e3, 1e12])
def test_wrong_targets_of_any_size_are_found_and_ignored(error):
    x, y, signal = draw_targets()
    is_wrong = np.arange(600) % 7 == 0
    targets = np.c_[y + error * is_wrong, -y]
    targets[1] = np.nan
    fit = svdjax.fit_regression(x, targets)
    assert f1_score(is_wrong, fit.is_issue) > 0.97 and not fit.is_suspect[1]
    assert r2_score(np.c_[signal, -signal], fit.predict(x)) > 0.999
    assert abs(fit.suggested_label - np.c_[y, -y]).max() < 1.2


@pytest.mark.parametrize("shape", [np.exp, np.square, np.sign, lambda v: np.maximum(v - 1, 0)])
def test_skewed_and_tied_clean_targets_are_not_taken_for_errors(shape):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2000, 5))
    y = shape(0.3 + x[:, 0] + 0.5 * rng.normal(size=2000))
    fit = svdjax.fit_regression(x, y)
    assert fit.is_issue.mean() < 0.03
    assert r2_score(y, fit.predict(x)) > Ridge().fit(x, y).score(x, y) - 0.05


def test_verified_targets_replace_the_given_ones():
    x, y, _ = draw_targets()
    verified = np.where(np.arange(600) < 2, y, np.nan)
    fit = svdjax.fit_regression(x, y + 0.01 * (np.arange(600) == 0), verified=verified)
    assert fit.is_issue[:2].tolist() == [True, False]
    assert fit.suggested_label[:2, 0].tolist() == y[:2].tolist()


def test_verified_columns_go_by_name():
    x, _, truth = draw_tags()
    frame = pd.DataFrame(1 * truth, columns=TAGS)
    for call in svdjax.fit_multilabel, svdjax.fit_regression:
        assert not call(x, frame, verified=frame[TAGS[::-1]]).is_issue.any()


def test_heads_of_tables_are_saved_with_their_task(tmp_path):
    x, given, _ = draw_tags()
    frame = pd.DataFrame(x).add_prefix("f").assign(kind=np.where(x[:, 7] > 0, "u", "v"))
    target = x[:, 0] + 5 * (x[:, 7] > 0)
    for fit in svdjax.fit_multilabel(frame, given), svdjax.fit_regression(frame, target):
        files.write_head(tmp_path / "h.npz", fit, overwrite=True)
        actual = svdjax.load_head(tmp_path / "h.npz").predict(frame[frame.columns[::-1]])
        np.testing.assert_array_equal(actual, fit.predict(frame))
        page = report.render(fit, details={"text": ["<b>"] * 900}).html
        assert "&lt;b&gt;" in page and "<b>" not in page
    assert r2_score(target, actual) > 0.999
    with pytest.raises(ValueError, match="'copy' is a copy of a target"):
        svdjax.fit_regression(frame.assign(copy=target), target)


def test_the_estimators_work_in_cross_validation():
    x, _, truth = draw_tags()
    assert cross_val_score(RobustMultilabelClassifier(), x, 1 * truth, cv=2).min() > 0.97
    assert cross_val_score(RobustRegressor(), *draw_targets()[:2], cv=2).min() > 0.98


def test_the_regressor_passes_scikit_learns_checks():
    results = check_estimator(RobustRegressor(), on_fail=None)
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


def test_soft_labels_teach_more_than_their_likeliest_class():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(3300, 20)), 0.4 * rng.normal(size=(20, 3))
    logits = x @ kernel
    soft = scipy.special.softmax(logits[:300] + rng.normal(size=(300, 3)), axis=1)
    hard_accuracy, soft_accuracy = (
        np.mean(svdjax.fit_head(x[:300], y, linear=True).predict(x) == logits.argmax(axis=1))
        for y in (soft.argmax(axis=1), soft)
    )
    assert soft_accuracy > hard_accuracy


def test_another_tasks_labels_name_the_right_call():
    x, given, _ = draw_tags()
    ages = np.round(8 * x[:, 7] + 50).astype(int)
    with pytest.warns(svdjax.errors.MultilabelWarning, match="fit_multilabel"):
        svdjax.fit_head(x, given, linear=True)
    for call, labels, expected in (
        (svdjax.fit_head, ages, "fit_regression"),
        (svdjax.fit_head, x[:, 0], "fit_regression"),
        (svdjax.fit_head, x[:, :2], "fit_regression"),
        (svdjax.fit_multilabel, ages, "fit_head"),
        (svdjax.fit_multilabel, TAGS[ages % 4], "fit_head"),
        (svdjax.fit_regression, TAGS[ages % 4], "fit_head"),
    ):
        with pytest.raises(ValueError, match=expected):
            call(x, labels)
