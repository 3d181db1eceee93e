"""What a user would run without svdjax: a tuned classifier, then cleanlab on top of it."""

import warnings
from typing import Any

import numpy as np
from cleanlab.classification import CleanLearning
from cleanlab.filter import find_label_issues
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

from experiments.common import methods
from experiments.common.problems import Problem

TREES = {
    "extra trees": ExtraTreesClassifier(300, random_state=0),
    "boosting": HistGradientBoostingClassifier(random_state=0),
}
"""The peers for tables, where nobody would stop at a linear model."""


def tune_regression(
    x: np.ndarray, given: np.ndarray, grid: tuple[float, ...]
) -> LogisticRegression:
    """The unfitted model whose C agrees best with held-out noisy labels."""
    folds = methods.split_rows(len(given))
    models = [LogisticRegression(C=c, max_iter=200) for c in grid]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        scores = [
            sum(
                m.fit(x[rows], given[rows]).score(x[validation], given[validation])
                for validation, rows in folds
            )
            for m in models
        ]
    return LogisticRegression(C=grid[int(np.argmax(scores))], max_iter=200)


def run_cleanlab(model: Any, x: np.ndarray, given: np.ndarray) -> CleanLearning:
    """cleanlab's `CleanLearning` with its defaults, in one process."""
    learner = CleanLearning(clone(model), seed=0, find_label_issues_kwargs={"n_jobs": 1})
    with warnings.catch_warnings(action="ignore"):
        return learner.fit(x, given)


def run_quickest(x: np.ndarray, given: np.ndarray) -> np.ndarray:
    """cleanlab's issues from five folds of default logistic regression, with no tuning."""
    with warnings.catch_warnings(action="ignore"):
        p = cross_val_predict(LogisticRegression(), x, given, cv=5, method="predict_proba")
        return find_label_issues(given, p, n_jobs=1)


def score_detection(problem: Problem, quality: np.ndarray, flagged: np.ndarray) -> dict[str, float]:
    """The fraction of rows flagged, and AUROC and F1 for the wrong ones if there are any."""
    wrong, result = problem.wrong(), {"flagged": 100 * float(flagged.mean())}
    if wrong.any():
        result |= {"auroc": roc_auc_score(wrong, -quality), "f1": f1_score(wrong, flagged)}
    return result


def run_peers(problem: Problem, grid: tuple[float, ...]) -> dict[str, Any]:
    """The accuracy of tuned logistic regression, alone and under cleanlab."""
    return _with_cleanlab(problem, tune_regression(problem.x, problem.given, grid))


def run_trees(problem: Problem, name: str) -> dict[str, Any]:
    """The accuracy of one of `TREES`, alone and under cleanlab."""
    return _with_cleanlab(problem, clone(TREES[name]))


def _with_cleanlab(problem: Problem, model: Any) -> dict[str, Any]:
    # cleanlab needs every class from 0 on among the labels.
    classes, given = np.unique(problem.given, return_inverse=True)
    learner = run_cleanlab(model, problem.x, given)
    issues = learner.get_label_issues()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(problem.x, problem.given)
    return {
        "tuned LR": 100 * model.score(problem.x_test, problem.y_test),
        "+ cleanlab": 100 * np.mean(classes[learner.predict(problem.x_test)] == problem.y_test),
        "cleanlab": score_detection(problem, issues["label_quality"], issues["is_label_issue"]),
    }
