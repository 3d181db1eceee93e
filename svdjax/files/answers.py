"""Reading a review's answers, and finding the row that each one is about."""

import collections
import difflib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from svdjax.files.examples import Examples
from svdjax.files.results import ANSWER_COLUMN, format_labels, is_answer_column
from svdjax.files.reviews import FINGERPRINT_COLUMN, compute_fingerprints
from svdjax.files.sources import PathLike, Source
from svdjax.files.tables import TableFile
from svdjax.inputs import tables
from svdjax.inputs.strings import NULL_TOKENS, canonicalize_cell, format_values, match_names

type Record = dict[str, str]
"""A row of a review, by its column names in lower case."""

_RESULT_COLUMNS = {
    *("row", "id", "label", "alternative_label", "suggested_label", "cleaned_label", "confidence"),
    *("label_quality", "is_issue", "is_suspect", "is_verified", "is_outlier", FINGERPRINT_COLUMN),
}


NO_CLASS = "none of these"
NEW_CLASS_PREFIX = "new: "
MIN_CONFIRMED_FRACTION = 0.1
"""Beside blank rows, fewer answers that confirm a label mean that a blank stood for "correct"."""


class Answers(NamedTuple):
    """What reviewers found.

    Attributes:
        verified: [n], each row's index in `classes`, or -1.
        classes: The given ones, and then those that the reviewers added.
        has_no_class: [n], whether the answer was `NO_CLASS`.
    """

    verified: np.ndarray
    classes: tuple[str, ...]
    has_no_class: np.ndarray


def read_verified(
    sources: Sequence[PathLike], rows: Examples, classes: Sequence[str]
) -> np.ndarray:
    """Returns `read_answers(...).verified`, for a model whose classes cannot change."""
    answers = read_answers(sources, rows, classes)
    if added := answers.classes[len(classes) :]:
        raise ValueError(f"The answers add {format_values(added)}, but the classes are fixed here.")
    return answers.verified


def read_answers(sources: Sequence[PathLike], rows: Examples, classes: Sequence[str]) -> Answers:
    """Reads reviews. Each file is a reviewer, and those who disagree on a row vote.

    The given label breaks a tie. A row that is still tied stays unverified, with a warning.

    Args:
        sources: Review files; or any table with ids or a column `row`, as FILE:COLUMN_OF_ANSWERS.
        rows: The data, in any order if the files have fingerprints.
        classes: c names.
    """
    index = _RowIndex(rows, lambda: format_labels(rows.labels.encoded(classes), classes))
    names = list(classes)
    votes = collections.defaultdict[int, collections.Counter[str | None]](collections.Counter)
    for source in dict.fromkeys(map(Source.parse, sources)):
        for row, name in _read_file(source, index, names).items():
            votes[row][name] += 1
    verified, tied = np.full(len(rows.row_numbers), -1), []
    has_no_class = np.zeros(len(verified), bool)
    for row, counts in votes.items():
        best = [name for name, count in counts.items() if count == max(counts.values())]
        if len(best) > 1 and len(best := [n for n in best if n == index.get_label(row)]) != 1:
            tied.append(int(rows.row_numbers[row]))
        elif best[0] is None:
            has_no_class[row] = True
        else:
            verified[row] = names.index(best[0])
    if tied:
        message = f"The reviewers' votes are tied on the rows {format_values(tied)}, so those are"
        warnings.warn(f"{message} not verified.", stacklevel=2)
    return Answers(verified, tuple(names), has_no_class)


def read_answer_cells(
    sources: Sequence[PathLike], rows: Examples, given: list[str]
) -> dict[int, dict[str, str]]:
    """Returns each answered row's cells by their origins. `given` has every row's label as text."""
    index, result = _RowIndex(rows, lambda: given), collections.defaultdict[int, dict](dict)
    for source in dict.fromkeys(map(Source.parse, sources)):
        for origin, (row, cell) in _locate_answers(source, index, NULL_TOKENS)[0].items():
            if row is not None:
                result[row][origin] = cell
    return result


def _locate_answers(
    source: Source, index: "_RowIndex", missing: Set[str]
) -> tuple[dict[str, tuple[int | None, str]], int]:
    """Each answer's row and cell by its origin, and the number of blank rows before the last."""
    file = TableFile(source.path)
    column = file.require(source.name or next(filter(is_answer_column, file.names), ANSWER_COLUMN))
    cells = file.get_names(column).to_pylist()
    lines = {
        f"data row {k + 1} of {source.path}": k for k, c in enumerate(cells) if c not in missing
    }
    others = [n for n in file.names if n != column and tables.is_scalar_type(file.get_type(n))]
    texts = {name.casefold(): file.get_text(name) for name in others}
    records = {key: {n: v[line].strip() for n, v in texts.items()} for key, line in lines.items()}
    rows = dict(zip(records, index.locate(records, check_labels=not source.name), strict=True))
    lost = [origin for origin, row in rows.items() if row is None]
    if lost:
        warnings.warn(
            f"{len(lost):,} answers are for rows that are no longer in the data, or have "
            f"changed, and are not used. The first is in {lost[0]}.",
            stacklevel=3,
        )
    blank_count = sum(~file.is_empty[: max(lines.values(), default=0)]) + 1 - len(lines)
    return {origin: (rows[origin], cells[line]) for origin, line in lines.items()}, blank_count


def _read_file(source: Source, index: "_RowIndex", names: list[str]) -> dict[int, str | None]:
    """Each answered row's class, or None for `NO_CLASS`. New classes are appended to `names`."""
    located, blank_count = _locate_answers(source, index, NULL_TOKENS - set(names))
    answers = _parse_answers({origin: cell for origin, (_, cell) in located.items()}, names)
    by_row, origins = dict[int, str | None](), dict[int, str]()
    for origin, (row, _) in located.items():
        if row is None:
            continue
        if by_row.setdefault(row, answers[origin]) != answers[origin]:
            raise ValueError(
                f"The same row is {by_row[row] or NO_CLASS!r} in {origins[row]}, but "
                f"{answers[origin] or NO_CLASS!r} in {origin}. Correct or clear one of them."
            )
        origins[row] = origin
    confirmed = sum(f"|{name}|" in f"|{index.get_label(row)}|" for row, name in by_row.items())
    if blank_count > 0 and 0 < confirmed < MIN_CONFIRMED_FRACTION * len(by_row):
        raise ValueError(
            f"In {source.path}, {len(by_row) - confirmed} of {len(by_row)} answers are "
            "corrections, and rows between them are blank. A blank is no answer: fill in "
            f"{source.name or ANSWER_COLUMN} also where the label is correct."
        )
    return by_row


def _parse_answers(cells: dict[str, str], names: list[str]) -> dict[str, str | None]:
    """The class of each cell, by its origin."""
    prefix = NEW_CLASS_PREFIX.strip()
    for cell in dict.fromkeys(cells.values()):
        name = cell[len(prefix) :].strip() if cell.casefold().startswith(prefix) else ""
        if name and (match_names([cell, name], names) < 0).all():
            names.append(name)
    answers: dict[str, str | None] = {}
    for (origin, cell), code in zip(cells.items(), match_names(cells.values(), names), strict=True):
        if code < 0 and cell.casefold().startswith(prefix):
            code = match_names([cell[len(prefix) :].strip()], names)[0]
        if code < 0 and cell.casefold() != NO_CLASS:
            similar = difflib.get_close_matches(cell, names, 1)
            hint = f"Is it {similar[0]!r}?" if similar else f"They are {format_values(names)}."
            raise ValueError(
                f"In {origin}, {cell!r} is not a class. {hint} To add it, write "
                f"'{NEW_CLASS_PREFIX}NAME'; for a row of no class, {NO_CLASS!r}."
            )
        answers[origin] = None if code < 0 else names[code]
    return answers


class _RowIndex:
    """Finds rows by their fingerprints, or else by their ids or numbers."""

    def __init__(self, rows: Examples, format_given: Callable[[], list[str]]) -> None:
        self._rows, self._format_given = rows, format_given
        self._get_column = functools.cache(self._read_column)
        self._get_lookup = functools.cache(
            lambda name: _group_rows(map(canonicalize_cell, self._get_column(name) or ()))
        )

    @functools.cached_property
    def _by_fingerprint(self) -> dict[str, list[int]]:
        fingerprints = compute_fingerprints(self._rows, np.arange(len(self._rows.row_numbers)))
        return _group_rows(item.partition("-")[0] for item in fingerprints)

    def get_label(self, row: int) -> str:
        """Returns a row's given label, with candidates joined by "|"."""
        return (self._get_column("label") or [])[row]

    def locate(self, records: dict[str, Record], *, check_labels: bool) -> list[int | None]:
        """The row of each record, by its origin; None if the data no longer has it."""
        keys = [record.get(FINGERPRINT_COLUMN, "").partition("-")[0] for record in records.values()]
        matches = [self._by_fingerprint.get(key, []) if key else [] for key in keys]
        has_matches, located, taken = any(matches), [], set()
        content = [] if has_matches and all(keys) else self._find_content_columns(records)
        for (origin, record), key, candidates in zip(records.items(), keys, matches, strict=True):
            if key and has_matches:
                located.append(self._choose_duplicate(candidates, record, taken))
                taken.add(located[-1])
                continue
            row = self._find_row(record, origin)
            has_id = "id" in record and self._get_column("id") is not None
            if key and not (has_id or content):
                self._check_order(record, origin)
            for name in [
                *content,
                *["label"] * (check_labels and "label" in record and not has_id),
            ]:
                if not self._matches(record, name, row):
                    cell, number = (self._get_column(name) or [])[row], self._rows.row_numbers[row]
                    raise ValueError(
                        f"In {origin}, {name} is {format_values([record[name]])}, but row {number} "
                        f"of the data has {format_values([cell])}. Answers go in {ANSWER_COLUMN}, "
                        "and the data must keep its order."
                    )
            located.append(row)
        return located

    def _read_column(self, name: str) -> list[str] | None:
        """[n], the data's cells for a column of a review; None if it has no such column."""
        rows = self._rows
        if name == "label":
            return self._format_given()
        if name in ("row", "nonempty row"):
            skipped = rows.is_empty.cumsum()[rows.row_numbers] * (name != "row")
            return list(map(str, (rows.row_numbers - skipped).tolist()))
        if own := tables.find_column(list(rows.details), name):
            return rows.details[own].tolist()
        file = rows.label_file
        if file and (own := file.find(name)) and tables.is_scalar_type(file.get_type(own)):
            return rows.get_label_column(own).tolist()
        return None

    def _matches(self, record: Record, name: str, row: int) -> bool:
        cells = self._get_column(name) if name in record else None
        return cells is not None and canonicalize_cell(cells[row]) == canonicalize_cell(
            record[name]
        )

    def _find_content_columns(self, records: dict[str, Record]) -> list[str]:
        """Those that svdjax copied from the data, unless a spreadsheet has changed all cells."""
        first = next(iter(records.values()), {})
        names = first.keys() - _RESULT_COLUMNS if "alternative_label" in first else ()
        return [
            name
            for name in sorted(names)
            if self._get_column(name) is not None
            and any(canonicalize_cell(r[name]) in self._get_lookup(name) for r in records.values())
        ]

    def _choose_duplicate(self, candidates: list[int], record: Record, taken: set) -> int | None:
        """Among rows of equal features, the one that agrees most with the record."""

        def score(row: int) -> tuple:
            content = sum(self._matches(record, n, row) for n in record.keys() - _RESULT_COLUMNS)
            by_id, by_label, by_row = (
                self._matches(record, n, row) for n in ("id", "label", "row")
            )
            return content, by_label, by_id, by_row, row not in taken

        return candidates[0] if len(candidates) == 1 else max(candidates, key=score, default=None)

    def _find_row(self, record: Record, origin: str) -> int:
        """By its id if both sides have one. Its number then tells apart ids that look the same."""
        # Reviews without fingerprints did not count empty rows.
        is_old = "alternative_label" in record and FINGERPRINT_COLUMN not in record
        numbers = self._get_lookup("nonempty row" if is_old else "row")
        numbered = numbers.get(canonicalize_cell(record.get("row", "")), [])[-1:]
        if "id" in record and (ids := self._get_column("id")) is not None:
            similar = self._get_lookup("id").get(canonicalize_cell(record["id"]), [])
            rows = [row for row in numbered if row in similar]
            rows = rows or [row for row in similar if ids[row] == record["id"]] or similar
            if len(rows) != 1:
                raise ValueError(
                    f"In {origin}, {len(rows) or 'no'} rows have the id {record['id']!r}."
                )
            return rows[0]
        if not numbered:
            problem = f"is for row {record['row']!r}" if "row" in record else "has no id or row"
            first, last = self._rows.row_numbers[[0, -1]]
            raise ValueError(
                f"The answer in {origin} {problem}; the rows are numbered {first} to {last}."
            )
        return numbered[0]

    def _check_order(self, record: Record, origin: str) -> None:
        """With other features, a row's number holds only if all labels are in the same order."""
        (expected,) = compute_fingerprints(self._rows, np.zeros(1, int))
        if record[FINGERPRINT_COLUMN].partition("-")[2] != expected.partition("-")[2]:
            raise ValueError(
                f"Both the features and the order of the labels have changed since {origin} was "
                "written, so its row cannot be found. Use the same features, or give the rows ids."
            )


def _group_rows(cells: Iterable[str]) -> dict[str, list[int]]:
    groups = collections.defaultdict(list)
    for row, cell in enumerate(cells):
        groups[cell].append(row)
    return groups
