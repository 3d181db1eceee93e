"""Tables of results, and writing them as CSV, JSON Lines or Parquet."""

import collections
import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from svdjax.arrays.checks import check_column_lengths
from svdjax.files.delimited import escape_formula
from svdjax.files.formats import format_cell
from svdjax.files.outputs import write_atomically
from svdjax.files.sources import PathLike
from svdjax.files.tables import TableFile
from svdjax.inputs.label_forms import encode_labels
from svdjax.inputs.strings import canonicalize_cell

if TYPE_CHECKING:
    from svdjax.fit.label_issues import LabelIssues

OUTPUT_SUFFIXES = (".csv", ".jsonl", ".parquet")
PAGE_SUFFIXES = (".html", ".htm")
ANSWER_COLUMN = "true_label"


def format_labels(labels: np.ndarray, names: Sequence[str] | None) -> list[str]:
    """The name of each class index [n], or of each row's candidates [n, c] joined by "|"."""
    sets = labels[:, None] if labels.ndim == 1 else map(np.flatnonzero, labels)
    return ["|".join(names[int(k)] if names else str(int(k)) for k in item) for item in sets]


def issue_table(
    issues: "LabelIssues",
    labels: Any,
    *,
    class_names: Sequence[object] | None = None,
    details: Mapping[str, Any] | None = None,
    most: int | None = None,
    top: int | None = None,
    numbers: np.ndarray | None = None,
) -> dict[str, list[Any]]:
    """The suspect rows as columns, the worst first. `is_issue` marks those probably wrong.

    Args:
        issues: `fit.issues` or `report.issues`.
        labels: As they were given. Candidates are joined by "|".
        class_names: c names. If the labels are names, `fit.classes`.
        details: Further columns [n], such as ids or the text of each row.
        most: The maximum number of rows.
        top: List this many of the worst rows, whether they are suspect or not.
        numbers: [n], the number of each row, if it is not its index.
    """
    given, rows = encode_labels(labels, class_names), issues.ranked(top)[:most]
    details = {str(key): np.fromiter(column, object) for key, column in (details or {}).items()}
    check_column_lengths(len(issues.is_issue), {"labels": given, **details})

    names = None if class_names is None else [str(name) for name in class_names]
    table: dict[str, list[Any]] = {
        "row": (rows if numbers is None else numbers[rows]).tolist(),
        "label": format_labels(given[rows], names),
        "suggested_label": format_labels(issues.suggested_label[rows], names),
        "label_quality": [float(f"{quality:.4g}") for quality in issues.label_quality[rows]],
        "alternative_label": format_labels(issues.alternative_label[rows], names),
        "is_issue": issues.is_issue[rows].tolist(),
        "is_suspect": issues.is_suspect[rows].tolist(),
    }
    for key, column in details.items():
        is_taken = key in table or is_answer_column(key)
        table[f"{key} (given)" if is_taken else key] = column[rows].tolist()
    return table


def write_table(path: PathLike, columns: Mapping[str, Any], *, overwrite: bool = False) -> None:
    """Writes columns to a .csv, .jsonl or .parquet file, unless that would lose answers.

    In a CSV, text that a spreadsheet would run as a formula gets a leading apostrophe, which svdjax
    removes when it reads the file. The other formats hold every text exactly.
    """
    with write_atomically(path, OUTPUT_SUFFIXES, overwrite=overwrite) as temporary:
        if temporary.suffix == ".parquet":
            pyarrow.parquet.write_table(pa.table(dict(columns)), temporary)
        else:
            lists = (c.to_pylist() if hasattr(c, "to_pylist") else c for c in columns.values())
            with temporary.open("w", encoding="utf-8", newline="") as file:
                write = _write_csv if temporary.suffix == ".csv" else _write_json_lines
                write(file, list(columns), zip(*lists, strict=True))
        check_answers_kept(Path(path).expanduser(), temporary)


def is_answer_column(name: str) -> bool:
    """Whether it is `ANSWER_COLUMN`, in any letter case and with or without the underscore."""
    return name.casefold().replace(" ", "_") == ANSWER_COLUMN


def check_answers_kept(path: Path, replacement: Path | None = None) -> None:
    """Raises if the table at `path` holds answers that its `replacement` lacks."""

    def count_answers(path: Path) -> collections.Counter[str]:
        try:
            file = TableFile(path)
            cells = (file.get_text(name) for name in file.names if is_answer_column(name))
            return collections.Counter(
                canonicalize_cell(c) for item in cells for c in item if c.strip()
            )
        except ValueError:  # A file in another encoding may hold answers too.
            with path.open("rb") as binary:
                header, _, body = binary.read(2**16).replace(b"\0", b"").lower().partition(b"\n")
            content = header + body if body.strip() else b""
            return collections.Counter([str(path)] * (ANSWER_COLUMN.encode() in content))

    answers = path.is_file() and count_answers(path)
    if answers and (replacement is None or answers - count_answers(replacement)):
        raise FileExistsError(f"{path} holds answers, so it is never replaced. Name a new file.")


def _write_csv(file: Any, names: list[str], rows: Any) -> None:
    def convert(cell: object) -> Any:
        is_number = cell is None or isinstance(cell, int | float | np.number | np.bool_)
        return cell if is_number else escape_formula(format_cell(cell) or "")

    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(convert, names))
    writer.writerows(map(convert, row) for row in rows)


def _write_json_lines(file: Any, names: list[str], rows: Any) -> None:
    def convert(cell: object) -> Any:
        return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else str(cell)

    for row in rows:
        record = {
            n: None if isinstance(c, float) and c != c else c
            for n, c in zip(names, row, strict=True)
        }
        file.write(json.dumps(record, ensure_ascii=False, default=convert) + "\n")
