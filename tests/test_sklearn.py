import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from svdjax.sklearn import RobustClassifier


def examples(distance):
    index = np.arange(480) % 3
    x = distance * np.eye(3, 4)[index] + np.random.default_rng(0).normal(size=(480, 4))
    names = np.array(["owl", "NA", "007"])
    given = names[np.where(np.arange(480) % 5, index, (index + 1) % 3)]
    return pd.DataFrame(np.float32(x), columns=[*"abcd"]), pd.Series(given), names[index]


@pytest.mark.filterwarnings("ignore:The labels carry no signal")
def test_scikit_learns_own_checks():
    results = check_estimator(RobustClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_names_and_data_frames():
    x, given, truth = examples(6)
    with pytest.raises(ValueError, match="has 'NA'"):
        RobustClassifier().fit(x, given)
    model = RobustClassifier(num_classes=3).fit(x, given)
    assert model.classes_.tolist() == ["007", "NA", "owl"]
    assert model.is_issue_.tolist() == (given != truth).tolist()
    assert model.suggested_label_.tolist() == model.predict(x).tolist() == truth.tolist()
    with pytest.raises(ValueError, match="same order"):
        model.predict(x[[*"dcba"]])


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_a_prior_is_matched_by_name(kind):
    x, given, _ = examples(2)
    model = RobustClassifier(num_classes=3, class_prior=kind({"owl": 5, "007": 2, "NA": 3})).fit(
        x, given
    )
    np.testing.assert_allclose(model.predict_proba(x).mean(axis=0), [0.2, 0.3, 0.5], atol=0.01)
    with pytest.raises(ValueError, match="same classes"):
        RobustClassifier(num_classes=3, class_prior=kind({"owl": 1})).fit(x, given)


def test_a_grid_search_over_a_pipeline_finds_the_right_prior():
    x, given, truth = examples(3)
    grid = {"robustclassifier__class_prior": [[98, 1, 1], "uniform"]}
    pipeline = make_pipeline(StandardScaler(), RobustClassifier(num_classes=3))
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(x, given)
    assert search.best_params_ == {"robustclassifier__class_prior": "uniform"}
    assert search.score(x, truth) > 0.94
