"""Side information: votes, verified rows and other models' probabilities."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from svdjax.arrays import checks, shards
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.types import ArrayLike
from svdjax.fit.sparse import SparseRows
from svdjax.inputs import label_forms
from svdjax.inputs.labels import Labels
from svdjax.inputs.strings import find_spelling_variants, format_values

UNVERIFIED = -1


class Votes(NamedTuple):
    """Labels from several people, rules or models: three arrays with an entry for each vote.

    An annotator may skip any row, and a row may have no vote.

    Attributes:
        rows: The row's position among the features.
        annotators: Who voted, as a number or a name.
        labels: The class index or name. -1, None or NaN is an abstention, the same as no entry.
    """

    rows: Any
    annotators: Any
    labels: Any

    @staticmethod
    def from_columns(table: Any) -> "Votes":
        """From labels [n, annotators], with -1, None or NaN for no vote; or a data frame.

        Examples:
            >>> [part.tolist() for part in Votes.from_columns([[1, -1], [0, 0]])]
            [[0, 0, 1, 1], [0, 1, 0, 1], [1, -1, 0, 0]]
        """
        matrix = np.asarray(table)
        if matrix.ndim != 2:
            raise ValueError(f"Votes must have shape [n, annotators], not {matrix.shape}.")
        rows, columns = np.indices(matrix.shape).reshape(2, -1)
        names = np.asarray(getattr(table, "columns", np.arange(matrix.shape[1])))
        return Votes(rows, names[columns], matrix.ravel())


class SideInformation(NamedTuple):
    """Checked, and on the host. Each is indexed by a row's position, however the features arrive.

    Attributes:
        verified: [n], the true class or `UNVERIFIED`.
        votes: Sorted by row, with annotators numbered from 0.
        annotators: What those were called.
        probabilities: [n, c] from each of some other models.
        has_features: False if those stand in for the features.
        sparse: The features themselves, if the dense ones only sum them up.
        description_scores: [n, c], each row's similarity to each class's description.
        soft_labels: [n, c], if the labels only mark each row's likeliest classes.
    """

    verified: np.ndarray | None = None
    votes: Votes | None = None
    annotators: np.ndarray | None = None
    probabilities: tuple[np.ndarray, ...] = ()
    has_features: bool = True
    sparse: SparseRows | None = None
    description_scores: np.ndarray | None = None
    soft_labels: np.ndarray | None = None

    @property
    def classes(self) -> np.ndarray:
        """Those that a verified row or a vote names."""
        parts = [[-1], self.verified, self.votes and self.votes.labels]
        named = np.concatenate([part for part in parts if part is not None])
        return np.unique(named[named >= 0]).astype(np.intp)

    def check_shapes(self, size: int, num_classes: int) -> None:
        """Raises unless it is about that many rows and classes."""
        if self.verified is not None and len(self.verified) != size:
            raise ValueError(
                f"features has {size} rows but verified has {len(self.verified)}. Give an entry "
                "for every row, with -1 where nobody checked."
            )
        if (last := self.classes.max(initial=0)) >= num_classes:
            raise ValueError(
                f"Found the class {last} among the verified rows or votes, but the {num_classes} "
                f"classes are numbered 0 to {num_classes - 1}."
            )
        for item in self.probabilities:
            if item.shape != (size, num_classes):
                raise ValueError(
                    f"probabilities must have shape {size, num_classes}, with a column for each "
                    f"class in order, but has {item.shape}."
                )


class EncodedLabels(NamedTuple):
    """Labels and verified rows as indices, with the classes' names and number if that found any."""

    labels: Any
    verified: ArrayLike
    names: tuple[Any, ...] | None = None
    num_classes: int | None = None


def encode_labels(labels: Any, verified: Any, num_classes: int | None) -> EncodedLabels:
    """From labels in any of their forms. Complete arrays of numbers stay as they are."""
    votes = labels if isinstance(labels, Votes) else None
    given = label_forms.parse_labels(votes.labels if votes else labels)
    if given is None:
        return EncodedLabels(votes or label_forms.to_label_array(labels), verified)
    given = given.drop_names([-1]) if votes else given
    if not len(given.rows):
        raise ValueError("Votes holds no vote." if votes else "No row has a label.")
    names, classes = None, []
    if label_forms.is_numbered(given):
        count = validate_labels(np.array(given.names, np.float64), num_classes=num_classes)[1]
        named = SideInformation(validate_verified(verified)).classes
        classes = list(range(num_classes or max(count, named.max(initial=0) + 1)))
    else:
        if verified is not None:
            verified = label_forms.parse_labels(verified) or Labels.from_cells(verified)
            verified = verified.drop_names([-1])
        names = label_forms.infer_classes(given, verified, check=num_classes is None)
        if num_classes not in (None, len(names)):
            raise ValueError(
                f"num_classes is {num_classes}, but the labels have {len(names)} names."
            )
        classes, verified = list(names), verified and verified.reorder(names).to_indices()
    given = given.reorder(classes)
    labels = votes._replace(labels=given.to_indices()) if votes else given.values
    is_matrix = not votes and np.ndim(labels) > 1
    return EncodedLabels(labels, verified, names, len(classes) if names or is_matrix else None)


def validate_soft_labels(labels: Any) -> np.ndarray | None:
    """Returns a matrix [n, c] that holds fractions, and None for any other labels."""
    if len(getattr(labels, "shape", ())) != 2 or scipy.sparse.issparse(labels):
        return None
    matrix = np.asarray(labels) if hasattr(labels, "columns") else labels
    if matrix.dtype.kind != "f" or not ((matrix > 0) & (matrix < 1)).any():
        return None
    matrix = shards.to_host(matrix)
    if not (is_valid := (matrix >= 0).all(axis=1) & (abs(matrix.sum(axis=1) - 1) < 0.03)).all():
        raise ValueError(
            "A label matrix must hold only 0 and 1, or soft labels that are at least 0 and sum to "
            f"1, but row {is_valid.argmin()} does not. For numeric targets, call fit_regression."
        )
    return matrix


def look_like_votes(matrix: np.ndarray) -> bool:
    """Whether 0/1 columns agree with each other as annotators' do. Classes exclude each other."""
    counts, c = np.count_nonzero(matrix, axis=1), matrix.shape[1]

    def measure_spread(counts: np.ndarray) -> float:
        """Over that of independent columns."""
        return float(counts.var() / max(counts.mean() * (1 - counts.mean() / c), 1e-9))

    if min(np.sum(counts == 0), np.sum(counts == c)) < 2 or measure_spread(counts) < 1.2:
        return False
    # Many rows without a label make candidate sets agree too, but only in that.
    subset = counts[counts > 0]
    return bool(np.mean(subset > 1) > 0.25 and (c == 2 or measure_spread(subset) > 0.8))


def _validate_indices(values: Any, name: str, minimum: int) -> np.ndarray:
    """Whole numbers [n] from `minimum`. If that is -1, None and NaN stand for it."""
    array = shards.to_host(values)
    if array.dtype == bool and name == "verified":
        raise ValueError(
            "verified must hold each checked row's true class and else -1, not a mask."
        )
    try:
        numbers = np.asarray(array, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold whole numbers, but has dtype {array.dtype}.") from None
    numbers = np.where(np.isnan(numbers), UNVERIFIED, numbers)
    if numbers.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {numbers.shape}.")
    if (bad := (numbers < minimum) | (numbers >= 2**31) | (numbers != numbers.round())).any():
        raise ValueError(f"{name} must hold whole numbers from {minimum}, not {numbers[bad][0]:g}.")
    return numbers.astype(np.int32)


def validate_verified(verified: ArrayLike | None) -> np.ndarray | None:
    """[n], or None if no row is verified."""
    classes = (
        np.zeros(0) if verified is None else _validate_indices(verified, "verified", UNVERIFIED)
    )
    return classes if (classes >= 0).any() else None


def validate_votes(votes: Votes) -> tuple[Votes, np.ndarray]:
    """The votes as `SideInformation` holds them, and the annotators' names."""
    rows = _validate_indices(votes.rows, "votes.rows", 0)
    labels = _validate_indices(votes.labels, "votes.labels", -1)
    annotators = np.asarray(votes.annotators)
    if not rows.shape == annotators.shape == labels.shape:
        raise ValueError(
            "Votes needs three arrays with an entry for each vote, but their shapes are "
            f"{rows.shape}, {annotators.shape} and {labels.shape}."
        )
    names, annotators = np.unique(
        annotators.astype("T") if annotators.dtype == object else annotators, return_inverse=True
    )
    if variants := find_spelling_variants(map(str, names)):
        raise ValueError(
            f"The annotators {format_values(variants)} differ only in spelling. Use one."
        )
    # A vote that is listed twice was cast once.
    distinct = np.unique(np.stack([rows, annotators, labels], axis=1)[labels >= 0], axis=0)
    if not len(distinct):
        raise ValueError("Votes holds no vote.")
    return Votes(*np.ascontiguousarray(distinct.T)), names


def validate_probabilities(probabilities: Any, names: Any = None) -> tuple[np.ndarray, ...]:
    """One matrix [n, c] or a list of them. A vector is the probability of class 1 of 2.

    A data frame whose columns are the classes' `names` is read by those.
    """
    if probabilities is None:
        return ()
    is_multiple = isinstance(probabilities, list | tuple) and all(
        np.ndim(p) > 1 for p in probabilities
    )
    result = []
    for item in probabilities if is_multiple else [probabilities]:
        if names and set(getattr(item, "columns", ())) == set(names):
            item = item[list(names)]
        p = checks.as_real_array(shards.to_host(item), "probabilities")
        p = np.column_stack([1 - p, p]) if p.ndim == 1 or p.shape[1:] == (1,) else p
        checks.check_finite(
            checks.validate_matrix_shape(p, "probabilities", "[n, c]"), "probabilities"
        )
        totals = p.sum(axis=1, dtype=np.float64)
        # Each entry may have been rounded to two places.
        if (bad := (p.min(axis=1) < 0) | (abs(totals - 1) > min(0.01 * p.shape[1], 0.3))).any():
            raise ValueError(
                f"Row {bad.argmax()} of probabilities has a sum of {totals[bad.argmax()]:.3g} and "
                f"a least entry of {p[bad.argmax()].min():.3g}. If they are logits, take a softmax."
            )
        result.append(np.asarray(p))
    if len(shapes := {p.shape for p in result}) > 1:
        raise ValueError(f"All probabilities must have one shape, but have {sorted(shapes)}.")
    return tuple(result)
