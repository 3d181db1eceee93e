"""`Labels`: class names, candidate sets and votes, and their checks and encoding as indices."""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays.checks import MAX_FITTED_CLASSES, check_class_count
from svdjax.inputs.strings import (
    AMBIGUOUS_NULL_TOKENS,
    NULL_TOKENS,
    NUMERIC_NULL_TOKENS,
    find_spelling_variants,
    format_values,
    match_names,
)

MAX_MATRIX_SIZE = 2**32
"""Of the matrix [n, c] that holds candidate sets or missing labels."""
CONFIRM_CLASSES = "To confirm them, list the classes for --classes, or in Python pass num_classes."
INTEGER = re.compile(r"[-+]?\d+(\.0*)?")
_INDEX = re.compile(r"(0|[1-9]\d*)(\.0*)?")
COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


class ClassOrder(enum.Enum):
    """Where the names of `Labels` come from."""

    OBSERVED = enum.auto()  # The distinct labels.
    DECLARED = enum.auto()  # A list of all classes that came with the data.
    POSITIONAL = enum.auto()  # The column numbers of a matrix without a header.


class Labels(NamedTuple):
    """A sparse matrix of rows and classes, with an entry for each label, candidate or vote.

    Attributes:
        rows: [m], ascending.
        codes: [m], indices into `names`.
        names: The labels as they were given.
        row_count: n.
        source: Where they came from, for errors.
        order: What `names` lists.
        annotators: [m], if the entries are votes.
    """

    rows: np.ndarray
    codes: np.ndarray
    names: tuple[Any, ...]
    row_count: int
    source: str = "labels"
    order: ClassOrder = ClassOrder.OBSERVED
    annotators: np.ndarray | None = None

    @staticmethod
    def from_cells(cells: Iterable[Any]) -> "Labels":
        """From a label, a missing value or a collection of labels for each row."""
        items = list(cells)
        rows = np.arange(row_count := len(items))
        if any(issubclass(kind, COLLECTION_TYPES) for kind in set(map(type, items))):
            sets = [cell if isinstance(cell, COLLECTION_TYPES) else [cell] for cell in items]
            rows, items = np.repeat(rows, list(map(len, sets))), [a for s in sets for a in s]
        indices: dict[Any, int] = {}
        try:
            codes = np.array([indices.setdefault(item, len(indices)) for item in items], np.int32)
        except TypeError as error:
            raise ValueError(f"A label must be a name or a number ({error}).") from None
        names = tuple(name.item() if isinstance(name, np.generic) else name for name in indices)
        missing = (name for name in names if name is None or str(name).strip() in NULL_TOKENS)
        return Labels(rows, codes, names, row_count).drop_names(missing)

    @staticmethod
    def from_array(values: np.ndarray, names: Sequence[str], source: str) -> "Labels":
        """From indices [n] into `names`, or a boolean matrix [n, len(names)]."""
        rows, codes = (np.arange(len(values)), values) if values.ndim == 1 else values.nonzero()
        return Labels(rows, codes, tuple(names), len(values), source)

    @property
    def values(self) -> np.ndarray:
        """Indices [n] into `names` if each row has one entry, and else a boolean matrix."""
        if np.array_equal(self.rows, np.arange(self.row_count)):
            return self.codes.astype(np.int32)
        return self.to_matrix()

    def to_matrix(self) -> np.ndarray:
        """[n, len(names)], true for each entry."""
        class_count = len(self.names)
        if class_count > MAX_FITTED_CLASSES or self.row_count * class_count > MAX_MATRIX_SIZE:
            raise ValueError(
                f"{class_count:,} different labels in {self.row_count:,} rows are above the limit "
                "for missing labels or candidate sets. Are they the right column?"
            )
        matrix = np.zeros((self.row_count, class_count), bool)
        matrix[self.rows, self.codes] = True
        return matrix

    def to_indices(self) -> np.ndarray:
        """[n] indices into `names`, with -1 for a row without a label."""
        if (is_repeated := np.diff(self.rows) == 0).any():
            raise ValueError(
                f"Entry {self.rows[is_repeated.argmax()]} must be one class, not several."
            )
        indices = np.full(self.row_count, -1, np.int32)
        indices[self.rows] = self.codes
        return indices

    def recode(self, indices: np.ndarray, names: Iterable[Any]) -> "Labels":
        """With `self.names[k]` replaced by `names[indices[k]]`, or dropped if that index is -1."""
        recoded = self._replace(codes=np.asarray(indices, np.int32)[self.codes], names=tuple(names))
        return recoded._select_entries(recoded.codes >= 0)

    def reorder(self, names: Sequence[Any]) -> "Labels":
        """With these `names`, which must include all of its own."""
        indices = {name: index for index, name in enumerate(names)}
        if unknown := [name for name in self.names if name not in indices]:
            raise ValueError(
                f"{format_values(unknown, 3)} is not among the classes {format_values(names)}."
            )
        return self.recode(np.array([indices[name] for name in self.names]), names)

    def drop_names(self, names: Iterable[Any]) -> "Labels":
        """Without the entries that have these names."""
        dropped = set(names)
        is_kept = np.array([name not in dropped for name in self.names], bool)
        retained = (name for name in self.names if name not in dropped)
        return self.recode(is_kept.cumsum() * is_kept - 1, retained)

    def move_rows(self, targets: np.ndarray, row_count: int) -> "Labels":
        """With row k moved to `targets[k]`, or dropped if that is -1, and without unused names."""
        moved = self._replace(rows=targets[self.rows], row_count=row_count)
        order = np.argsort(moved.rows, kind="stable")
        moved = moved._select_entries(order[np.count_nonzero(moved.rows < 0) :])
        if self.order != ClassOrder.OBSERVED or len(moved.rows) == len(self.rows):
            return moved
        unused = np.flatnonzero(np.bincount(moved.codes, minlength=len(self.names)) == 0)
        return moved.drop_names(self.names[index] for index in unused)

    def _select_entries(self, selection: np.ndarray) -> "Labels":
        annotators = None if self.annotators is None else self.annotators[selection]
        return self._replace(
            rows=self.rows[selection], codes=self.codes[selection], annotators=annotators
        )

    @property
    def observed_names(self) -> tuple[str, ...]:
        """The strings `names`, less those such as NaN that stand for a missing label."""
        others = [name for name in self.names if name not in NUMERIC_NULL_TOKENS]
        if len(others) > 1 and all(map(INTEGER.fullmatch, others)):
            return tuple(others)
        return tuple(name for name in self.names if name not in NULL_TOKENS)

    @property
    def are_indices(self) -> bool:
        """Whether every string is a whole number of at least 0, without leading zeros."""
        return all(_INDEX.fullmatch(n) for n in self.names if n not in NUMERIC_NULL_TOKENS)

    def classes(self) -> tuple[str, ...]:
        """The classes of a new head, for labels from a file. Raises if they look like a mistake."""
        if self.order != ClassOrder.OBSERVED:
            return self.names
        names = self.observed_names
        if self.annotators is not None and names[:2] == ("-1", "0"):
            self._check_abstentions()
            names = names[1:]
        check_class_names(names, max(len(self.rows), self.row_count), self.source)
        are_integers = len(names) > 2 and all(map(INTEGER.fullmatch, names))
        if are_integers and float(names[0]) < 0 <= float(names[1]):
            raise ValueError(
                f"{self.source} has the label {names[0]}. If that means no label, leave it empty "
                f"or NaN. {CONFIRM_CLASSES}"
            )
        return names

    def _check_abstentions(self) -> None:
        """Raises if annotators agree on -1 as they would on a class."""
        is_negative, counts = self.codes == 0, np.bincount(self.rows)
        is_unanimous = np.bincount(self.rows, is_negative) == counts
        _, who = np.unique(np.asarray(self.annotators), return_inverse=True)
        rates = np.bincount(who, is_negative) / np.bincount(who)
        chance = np.exp(np.bincount(self.rows, np.log(rates + 1e-12)[who]))
        are_rules = len(np.unique(who * len(self.names) + self.codes)) <= 2 * len(rates)
        excess = (is_unanimous - 2 * chance)[counts > 1]
        if not are_rules and excess.sum() > 0.01 * len(excess):
            raise ValueError(
                f"The annotators in {self.source} agree on -1 as on a class, though it usually "
                "means no vote. List the classes for --classes, with or without -1."
            )

    def encoded(self, classes: Sequence[str], *, spanning: bool = False) -> np.ndarray:
        """Labels from a file as indices [n] or candidate sets [n, c] for a head's `classes`.

        The options are those of `match_classes`.

        Examples:
            >>> Labels.from_cells(["dog", "Cat", "dog"]).encoded(["dog", "owl", "cat"]).tolist()
            [0, 2, 0]
        """
        return self.match_classes(classes, spanning=spanning).values

    def match_classes(self, classes: Sequence[str], *, spanning: bool = False) -> "Labels":
        """With `classes` as its names. The labels must all be among those, or all be indices.

        A label such as NaN or NA, or a vote of -1, is missing unless it is among `classes`.

        Args:
            classes: c names.
            spanning: Whether indices must include 0 and c - 1. That rules out counting from 1
                where there is no model to check the labels against.
        """
        missing = NUMERIC_NULL_TOKENS | (set() if self.annotators is None else {"-1"})
        labels, class_count = self.drop_names(missing - set(classes)), len(classes)
        if not labels.names:
            raise ValueError(f"{self.source} holds no labels.")
        indices = match_names(labels.names, classes)
        is_counted = list(classes) == [str(index) for index in range(class_count)]
        if self.order == ClassOrder.POSITIONAL or (
            self.order == ClassOrder.DECLARED and is_counted and (indices < 0).all()
        ):
            if len(self.names) != class_count:
                raise ValueError(
                    f"{self.source} has {len(self.names)} classes, but there are {class_count}."
                )
            return self._replace(names=tuple(classes))
        if (indices >= 0).all():
            return labels.recode(indices, classes)
        positions = np.array(
            [int(n.partition(".")[0]) for n in labels.names if _INDEX.fullmatch(n)]
        )
        if not labels.are_indices or ((indices >= 0) & (indices != positions)).any():
            unknown = (name for name, k in zip(labels.names, indices, strict=True) if k < 0)
            raise ValueError(
                f"{self.source} has labels that are not among the classes "
                f"({format_values(classes, 3)}): {format_values(unknown, 3)}."
            )
        low, high = positions.min(), positions.max()
        if high >= class_count or (spanning and (low, high) != (0, class_count - 1)):
            raise ValueError(
                f"The labels in {self.source} run from {low} to {high}, but the {class_count} "
                f"classes are numbered 0 to {class_count - 1}. If they count from 1 or skip a "
                "class, give --classes a file that lists the label of each class in order, one a "
                "line, with no header."
            )
        return labels.recode(positions, classes)


def check_class_names(names: Sequence[str], label_count: int, source: str) -> None:
    """Raises if the distinct `names` among `label_count` labels look like a mistake."""

    def raise_error(suspects: Sequence[str], advice: str) -> None:
        if suspects:
            raise ValueError(
                f"{source} has {format_values(suspects, 3)}. {advice} {CONFIRM_CLASSES}"
            )

    if len(names) < 2:
        raise ValueError(f"{source} must hold two classes or more, not {format_values(names)}.")
    check_class_count(len(names))
    raise_error([name for name in names if "\n" in name], "Is a quotation mark left open?")
    nested = [name for name in names if re.match(r"""\[?[\[{]["']""", name)]
    raise_error(nested, "Give each row one name, or a list of candidates in JSON or Parquet.")
    known = set(names)
    for mark in "|;,":
        joined = (name for name in names if mark in name)
        raise_error(
            [n for n in joined if mark == "|" or known.issuperset(map(str.strip, n.split(mark)))],
            f"If those are candidate sets, pass --separator '{mark}', or in Python lists.",
        )
    if len(names) > max(label_count // 2, 20):
        raise_error(
            names,
            f"Is it the right column? It has only {label_count:,} labels. For a numeric target, "
            "use fit_regression or --task regression.",
        )
    raise_error(find_spelling_variants(names), "Spell one class one way.")
    raise_error(
        sorted(AMBIGUOUS_NULL_TOKENS & known),
        "If that means no label, leave it empty, or list only the other classes for --classes.",
    )
