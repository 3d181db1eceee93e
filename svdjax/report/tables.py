"""What the page's tables hold."""

import base64
import collections
import functools
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays.checks import check_column_lengths
from svdjax.files.results import format_labels
from svdjax.fit.label_issues import LabelIssues
from svdjax.inputs import images
from svdjax.inputs.strings import replace_surrogates

MAX_CONFUSIONS = 10
MAX_DUPLICATES = 5
"""Of one group, how many rows are named."""
THUMBNAIL_SIZE = 224
"""The most pixels along a thumbnail's longer side."""


class Row(NamedTuple):
    """One example, as the page shows it."""

    number: int
    details: list[str]
    thumbnail: str | None  # A JPEG in base 64.
    label: str
    alternative: str
    is_issue: bool
    quality: float


class ClassRow(NamedTuple):
    """The rows that were given one label."""

    name: str
    rows: int
    issues: int
    suspects: int  # With the issues.
    top_confusion: str  # The commonest alternative of the suspects.


class DuplicateGroup(NamedTuple):
    """Rows that duplicate each other."""

    first: Row
    rows: int
    numbers: list[int]  # Of the first few.
    labels: list[str]


class RowContent:
    """What a reader needs to recognise each of n rows."""

    def __init__(
        self, row_count: int, details: Mapping[str, Any], pictures: Any, numbers: np.ndarray | None
    ) -> None:
        self._details = {str(key): list(column) for key, column in details.items()}
        self._images = None if pictures is None else list(pictures)
        self._numbers = np.arange(row_count) if numbers is None else numbers
        check_column_lengths(row_count, {"pictures": self._images, **self._details})
        if self._details.get("id") == list(map(str, self._numbers)):
            del self._details["id"]
        self.columns, self.has_images = list(self._details), pictures is not None

    @property
    def header(self) -> list[tuple[str, str]]:
        """The titles and styles of the columns that identify a row."""
        return [*[("", "")] * self.has_images, ("row", "figure"), *((c, "") for c in self.columns)]

    def describe_rows(
        self, indices: np.ndarray, labels: list[str], alternatives: list[str], scores: Any
    ) -> list[Row]:
        """Returns these rows, with `is_issue` and `label_quality` [n] from `scores`."""
        return [
            Row(
                int(self._numbers[row]),
                [format_cell(column[row]) for column in self._details.values()],
                encode_thumbnail(self._images[row], THUMBNAIL_SIZE) if self._images else None,
                label,
                alternative,
                bool(scores.is_issue[row]),
                float(scores.label_quality[row]),
            )
            for row, label, alternative in zip(indices, labels, alternatives, strict=True)
        ]


class Tables(RowContent):
    """The label issues of n rows, by row, by class and by group of duplicates."""

    def __init__(
        self,
        issues: LabelIssues,
        labels: np.ndarray,
        names: Sequence[str],
        details: Mapping[str, Any],
        pictures: Any,
        numbers: np.ndarray | None,
    ) -> None:
        check_column_lengths(len(issues.is_issue), {"labels": labels})
        super().__init__(len(labels), details, pictures, numbers)
        self._issues, self._labels, self._names = issues, labels, names

    def list_rows(self, positions: Sequence[int] | np.ndarray) -> list[Row]:
        """Returns these rows."""
        names, indices = [*self._names, ""], np.asarray(positions, int)
        alternatives = [names[k] for k in self._issues.alternative_label[indices]]
        labels = format_labels(self._labels[indices], self._names)
        return self.describe_rows(indices, labels, alternatives, self._issues)

    def _list_label_pairs(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each label that the rows of a mask [n] have, and the row that has it."""
        rows = np.flatnonzero(mask)
        if self._labels.ndim == 1:
            return self._labels[rows].astype(int), rows
        indices, given = np.nonzero(self._labels[rows])
        return given, rows[indices]

    @functools.cached_property
    def _confusion_counts(self) -> list[tuple[tuple[int, int], int]]:
        given, rows = self._list_label_pairs(self._issues.is_suspect)
        others = self._issues.alternative_label[rows]
        return collections.Counter(zip(given.tolist(), others.tolist(), strict=True)).most_common()

    def list_classes(self) -> list[ClassRow]:
        """Those with the greatest smoothed fraction of suspects first."""
        issues, names = self._issues, self._names
        masks = np.ones_like(issues.is_issue), issues.is_issue, issues.is_suspect
        counts = np.array(
            [np.bincount(self._list_label_pairs(m)[0], minlength=len(names)) for m in masks]
        )
        top_confusions = {
            given: names[other] for (given, other), _ in reversed(self._confusion_counts)
        }
        order = np.argsort(-counts[2] / (counts[0] + 5), kind="stable").tolist()
        return [
            ClassRow._make([names[k], *counts[:, k].tolist(), top_confusions.get(k, "")])
            for k in order
        ]

    def list_confusions(self) -> list[tuple[str, str, int, float]]:
        """A label, the class that its suspects look like, their number and their fraction of it."""
        all_rows, names = np.ones_like(self._issues.is_issue), self._names
        sizes = np.bincount(self._list_label_pairs(all_rows)[0])
        result = self._confusion_counts[:MAX_CONFUSIONS]
        return [(names[j], names[k], count, count / sizes[j]) for (j, k), count in result]

    def list_duplicates(
        self, duplicate_of: np.ndarray, most: int
    ) -> tuple[list[DuplicateGroup], int]:
        """Some groups, those whose labels differ first; and in how many of all they differ."""
        groups = collections.defaultdict(list)
        for row in np.flatnonzero(duplicate_of >= 0).tolist():
            groups[int(duplicate_of[row])].append(row)
        members = [[first, *others] for first, others in groups.items()]
        labels = [sorted(set(format_labels(self._labels[m], self._names)) - {""}) for m in members]
        order = sorted(range(len(members)), key=lambda k: (len(labels[k]) < 2, -len(members[k])))
        displayed = [
            DuplicateGroup(
                self.list_rows(members[k][:1])[0],
                len(members[k]),
                self._numbers[members[k][:MAX_DUPLICATES]].tolist(),
                labels[k],
            )
            for k in order[:most]
        ]
        return displayed, sum(len(item) > 1 for item in labels)


def format_cell(cell: object) -> str:
    text = "" if cell is None else os.fspath(cell) if isinstance(cell, os.PathLike) else str(cell)
    return replace_surrogates(text)


def encode_thumbnail(item: object, size: int) -> str | None:
    """Returns a JPEG in base 64. It is re-encoded, so that only pixels reach the page."""
    try:
        image = images.convert_to_rgb(item)
    except ValueError:
        return None
    image.thumbnail((size, size))
    image.info.clear()
    image.save(file := io.BytesIO(), "JPEG", quality=80 if min(image.size) > 112 else 95)
    return base64.b64encode(file.getvalue()).decode()
