"""`fit_head`, `fit_multilabel` and `fit_regression` as scikit-learn estimators."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import scipy.special
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from svdjax.fit.fitting import fit_head
from svdjax.fit.tasks.heads import TaskFit
from svdjax.fit.tasks.multilabel import fit_multilabel
from svdjax.fit.tasks.regression import fit_regression
from svdjax.inputs import forms
from svdjax.inputs.label_forms import order_by_class
from svdjax.inputs.labels import check_class_names

__all__ = ["RobustClassifier", "RobustMultilabelClassifier", "RobustRegressor"]

_FLOATS = (np.float64, np.float32)


class _HeadEstimator(BaseEstimator):
    """The validation of features that the estimators share."""

    embed: bool | str
    head_: Any

    def _is_raw(self, X: Any) -> bool:
        return forms.is_table(X) or (bool(self.embed) and not forms.is_numeric(X))

    def _validate_features(self, X: Any, *, reset: bool) -> Any:
        """Raw inputs stay raw, unless a table's columns go by position as an array's do."""
        schema = None if reset else self.head_.encoding
        by_position = schema and schema.is_identity and not hasattr(self, "feature_names_in_")
        if not self._is_raw(X) or not (reset or schema) or (by_position and hasattr(X, "columns")):
            return validate_data(self, X, dtype=_FLOATS, accept_sparse="csr", reset=reset)
        if not hasattr(X, "columns"):
            return X
        return validate_data(self, X, skip_check_array=True, reset=reset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class RobustClassifier(ClassifierMixin, _HeadEstimator):
    """A classifier for labels of which some are wrong. It needs no scaler and no tuning.

    It takes arrays, sparse matrices, and data frames with categories and NaN. For candidate
    sets and sample weights, use `svdjax.fit_head`: scikit-learn reads a matrix as several true
    labels a row, and a weight as a repeated row, and `fit_head` does neither.

    Args:
        class_prior: The true classes' fractions, if known: a mapping from class to share, a
            sequence in the order of `classes_`, or "uniform".
        linear: Whether to fit only a linear head.
        lift: Whether to use RBF features whatever they cost.
        store_training_rows: Whether the head may hold training rows, for a vote of neighbours.
        embed: Whether texts and images, alone or in a table, are embedded, or the model for that.
        num_classes: The number of names in `y`, to confirm that ambiguous ones are all classes.

    Attributes:
        classes_: [c], the sorted classes.
        class_prior_: [c], the classes' fractions, which an empty text or unreadable image gets.
        head_: The `HeadFit`, whose class indices point into `classes_`.
        label_quality_: [n], a ranking of the training rows by how likely their label is correct.
        is_issue_: [n], whether that is below 0.5.
        is_suspect_: [n], those and the other rows that are suspect.
        suggested_label_: [n], each training row's likeliest class.
        alternative_label_: [n], its likeliest class other than its label.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> truth = np.arange(300) % 3
        >>> x = 5 * np.eye(3)[truth] + rng.normal(size=(300, 3))
        >>> y = np.array(["cat", "dog", "owl"])[truth]
        >>> y[0] = "owl"
        >>> model = RobustClassifier().fit(x, y)
        >>> bool(model.is_issue_[0]), str(model.suggested_label_[0])
        (True, 'cat')
    """

    def __init__(
        self,
        *,
        class_prior: Mapping[Any, float] | ArrayLike | None = None,
        linear: bool = False,
        lift: bool = False,
        store_training_rows: bool = False,
        embed: bool | str = False,
        num_classes: int | None = None,
    ) -> None:
        self.class_prior = class_prior
        self.linear = linear
        self.lift = lift
        self.store_training_rows = store_training_rows
        self.embed = embed
        self.num_classes = num_classes

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fits to features [n, d] and labels [n] of any type; `groups` as in `fit_head`."""
        if self._is_raw(X):
            features, labels = self._validate_features(X, reset=True), column_or_1d(y, warn=True)
            labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        else:
            features, labels = validate_data(self, X, y, dtype=_FLOATS, accept_sparse="csr")
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes[0]}; at least two are needed.")
        if classes.dtype.kind in "OUT" and self.num_classes != len(classes):
            check_class_names(list(map(str, classes)), len(labels), "y")
        head = fit_head(
            features,
            indices,
            class_prior=order_by_class(self.class_prior, classes.tolist(), "class_prior"),
            groups=groups,
            num_classes=len(classes),
            linear=self.linear,
            lift=self.lift,
            store_training_rows=self.store_training_rows,
            embed=self.embed,
        )
        self.classes_, self.head_ = classes, head
        self.class_prior_ = np.bincount(head.suggested_label, minlength=len(classes)) / len(labels)
        self.label_quality_, self.is_issue_ = head.label_quality, head.is_issue
        self.is_suspect_, self.alternative_label_ = head.is_suspect, classes[head.alternative_label]
        self.suggested_label_ = classes[head.suggested_label]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest class [n] of each row."""
        indices = self._compute_logits(X).argmax(axis=1)
        return self.classes_[indices]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability [n, c] of each true class, in the order of `classes_`."""
        return scipy.special.softmax(self._compute_logits(X), axis=1)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The logits [n, c]; for two classes, the log-odds [n] of the second."""
        logits = self._compute_logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def _compute_logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "head_")
        logits = np.array(self.head_.logits(self._validate_features(X, reset=False)))
        logits[np.isnan(logits).any(axis=1)] = np.log(self.class_prior_ + 1e-12)
        return logits


class _TaskEstimator(_HeadEstimator):
    def __init__(self, *, embed: bool | str = False) -> None:
        self.embed = embed

    def _fit_head(self, function: Callable[..., TaskFit], X: Any, y: Any) -> None:
        self.head_ = head = function(self._validate_features(X, reset=True), y, embed=self.embed)
        self.label_quality_, self.is_issue_ = head.label_quality, head.is_issue
        self.is_suspect_ = head.is_suspect

    def _prepare_features(self, X: Any) -> Any:
        check_is_fitted(self, "head_")
        return self._validate_features(X, reset=False)


class RobustRegressor(MultiOutputMixin, RegressorMixin, _TaskEstimator):
    """`svdjax.fit_regression`, with `head_`, `label_quality_`, `is_issue_` and `is_suspect_`."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits to features [n, d] and targets [n] or [n, c]."""
        targets = validate_data(self, y=y, multi_output=True, y_numeric=True)
        self._fit_head(fit_regression, X, targets)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns the targets [n, c], or [n] if there is one."""
        features = self._prepare_features(X)
        return self.head_.predict(features)


class RobustMultilabelClassifier(MultiOutputMixin, ClassifierMixin, _TaskEstimator):
    """`svdjax.fit_multilabel`, with `classes_` and the attributes of `RobustRegressor`."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits to features [n, d] and tags [n, c] of 0 and 1."""
        self._fit_head(fit_multilabel, X, y)
        self.classes_ = self.head_.classes
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns 1 for each tag that a row has, [n, c]."""
        return (self.predict_proba(X) > 0.5).astype(int)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Returns the probability [n, c] of each tag."""
        features = self._prepare_features(X)
        return self.head_.predict_proba(features)
