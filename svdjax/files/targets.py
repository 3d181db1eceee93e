"""Tags and numeric targets from files, and as the text of a table's cells."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from svdjax.files import answers, reviews
from svdjax.files.examples import Examples
from svdjax.files.results import ANSWER_COLUMN
from svdjax.files.sources import PathLike
from svdjax.inputs.labels import Labels, check_class_names
from svdjax.inputs.strings import NUMERIC_NULL_TOKENS, format_values, match_names

if TYPE_CHECKING:
    from svdjax.fit.tasks.heads import TaskFit

SEPARATOR = "|"


@dataclasses.dataclass(frozen=True)
class TargetFormat:
    """The c outputs of a task. A cell holds a row's tags or numbers, joined by `SEPARATOR`."""

    names: tuple[str, ...]
    is_numeric: bool

    def format_rows(self, values: np.ndarray) -> list[str]:
        """Returns a cell for each row of [n, c]; an empty one for NaN."""
        if self.is_numeric:
            cells = (SEPARATOR.join(f"{value:.15g}" for value in row) for row in values)
        else:
            names = np.array(self.names, object)
            cells = (SEPARATOR.join(names[row == 1]) or answers.NO_CLASS for row in values)
        return [
            cell * is_known
            for cell, is_known in zip(cells, (values == values).all(1).tolist(), strict=True)
        ]

    def format_predictions(self, values: np.ndarray) -> list[str]:
        """Returns `format_rows`, with numbers rounded to six digits."""
        rounded = np.strings.mod("%.6g", values).astype(float) if self.is_numeric else values
        return self.format_rows(rounded)

    def parse_cell(self, cell: str, origin: str) -> np.ndarray:
        """Returns the row [c] that a cell stands for. `origin` locates it in an error."""
        parts = [part.strip() for part in cell.split(SEPARATOR)]
        if self.is_numeric:
            if len(parts) != len(self.names):
                raise ValueError(f"In {origin}, {cell!r} must be {len(self.names)} numbers.")
            return _parse_numbers(parts, origin)
        indices = match_names(parts, self.names)
        if (indices < 0).any() and cell.casefold() != answers.NO_CLASS:
            raise ValueError(
                f"In {origin}, {cell!r} must be {answers.NO_CLASS!r}, or some of the tags "
                f"{format_values(self.names)} joined by {SEPARATOR!r}."
            )
        return np.isin(np.arange(len(self.names)), indices)


def convert_labels(labels: Labels, task: str) -> tuple[np.ndarray, TargetFormat]:
    """Returns labels from a file as targets [n, c] for the task "multilabel" or "regression"."""
    if task == "multilabel":
        if labels.annotators is not None:
            raise ValueError(f"{labels.source} must be one column of tags, or columns of 0 and 1.")
        labels = labels.drop_names([answers.NO_CLASS, *NUMERIC_NULL_TOKENS])
        if len(labels.names) > 1:
            check_class_names(labels.names, labels.row_count, labels.source)
        return labels.to_matrix(), TargetFormat(labels.names, is_numeric=False)
    # Several columns are read as votes, with each column as an annotator.
    columns = [labels.source.rpartition(":")[2]] * len(labels.rows)
    names, indices = np.unique(
        columns if labels.annotators is None else labels.annotators, return_inverse=True
    )
    if len(np.unique(labels.rows * len(names) + indices)) < len(indices):
        raise ValueError(f"{labels.source} must hold one number in each cell.")
    values = np.full((labels.row_count, len(names)), np.nan)
    numbers = ["nan" if name in NUMERIC_NULL_TOKENS else name for name in labels.names]
    values[labels.rows, indices] = _parse_numbers(numbers, labels.source)[labels.codes]
    return values, TargetFormat(tuple(map(str, names)), is_numeric=True)


def read_verified_targets(
    sources: Sequence[PathLike], rows: Examples, given: np.ndarray, form: TargetFormat
) -> np.ndarray:
    """Returns the answers [n, c] of reviews, with NaN for other rows.

    Where files disagree, each output takes their median, and the given label breaks a tie.
    """
    verified = np.full(given.shape, np.nan)
    cells = answers.read_answer_cells(sources, rows, form.format_rows(given)) if sources else {}
    for row, by_origin in cells.items():
        votes = [form.parse_cell(cell, origin) for origin, cell in by_origin.items()]
        verified[row] = np.nanmedian(votes + [given[row]] * (len(votes) % 2 == 0), axis=0)
    if sources and not cells:
        raise ValueError(f"No answer is filled in, in {', '.join(map(str, sources))}.")
    return verified


def build_target_table(
    fit: "TaskFit", rows: Examples, form: TargetFormat, selected: np.ndarray, *, for_review: bool
) -> dict[str, list[Any]]:
    """Returns the `selected` rows as a review, or else with their scores."""
    own: dict[str, list[Any]] = {
        "label": form.format_rows(fit.given_label[selected]),
        "alternative_label": form.format_predictions(fit.alternative_label[selected]),
    }
    if for_review:
        own[ANSWER_COLUMN] = [""] * len(selected)
    else:
        own["label_quality"] = [float(f"{q:.4g}") for q in fit.label_quality[selected]]
        own |= {name: getattr(fit, name)[selected].tolist() for name in ("is_issue", "is_suspect")}
    return reviews.add_row_details(rows, selected, own, find_content=for_review)


def _parse_numbers(cells: Sequence[str], origin: str) -> np.ndarray:
    try:
        return np.array(cells, np.float64)
    except ValueError as error:
        raise ValueError(f"Expected numbers in {origin}: {error}.") from None
