"""The tables that a review starts and ends with: the rows to verify, and the relabelled data."""

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from svdjax.files import fingerprints
from svdjax.files.examples import Examples
from svdjax.files.results import ANSWER_COLUMN, format_labels
from svdjax.inputs import tables

if TYPE_CHECKING:
    from svdjax.fit.result import HeadFit

FINGERPRINT_COLUMN = "fingerprint"
_CONTENT_PREFIXES = (
    "text",
    "sentence",
    "question",
    "content",
    "title",
    "path",
    "image",
    "file",
    "url",
)


def review_table(
    fit: "HeadFit", rows: Examples, classes: Sequence[str], count: int
) -> dict[str, list[Any]]:
    """The `count` rows most worth verifying, with their content and an empty column for answers."""
    return build_review_table(rows, classes, fit.to_review(count), fit.issues.alternative_label)


def build_review_table(
    rows: Examples, classes: Sequence[str], selected: np.ndarray, alternatives: np.ndarray
) -> dict[str, list[Any]]:
    """The review of the `selected` rows, given every row's alternative class [n] or -1."""
    own = {
        "label": format_labels(rows.labels.encoded(classes)[selected], classes),
        "alternative_label": np.array([*classes, ""], object)[alternatives[selected]].tolist(),
        ANSWER_COLUMN: [""] * len(selected),
    }
    return add_row_details(rows, selected, own, find_content=True)


def add_row_details(
    rows: Examples, selected: np.ndarray, columns: dict[str, list[Any]], *, find_content: bool
) -> dict[str, list[Any]]:
    """Returns the `selected` rows' columns, with their numbers, details and fingerprints."""
    details = dict(rows.details)
    if find_content and details.keys() <= {"id"}:
        details |= {name: rows.get_label_column(name) for name in _find_content_columns(rows)}
    own = columns | {FINGERPRINT_COLUMN: compute_fingerprints(rows, selected)}
    displayed = {
        f"{k} (given)" if k in (*own, "row", ANSWER_COLUMN) else k: list(v[selected])
        for k, v in details.items()
    }
    return {"row": rows.row_numbers[selected].tolist(), **displayed, **own}


def compute_fingerprints(rows: Examples, indices: np.ndarray) -> list[str]:
    """For each of these rows, "x", a hash of its features, "-" and a hash of all rows' labels."""
    labels = rows.labels
    digest = hashlib.blake2b(np.stack([labels.rows, labels.codes]).astype("<i8"), digest_size=3)
    return [f"x{own}-{digest.hexdigest()}" for own in fingerprints.hash_rows(rows.inputs, indices)]


def _find_content_columns(rows: Examples) -> list[str]:
    """The columns that hold a row's text or path: by name, or else the one of longest texts."""
    if not (file := rows.label_file):
        return []
    names = [name for name in file.names if name != rows.labels.source.rpartition(":")[2]]
    names = [name for name in names if tables.is_string_type(file.get_type(name))]
    if named := [name for name in names if name.casefold().startswith(_CONTENT_PREFIXES)]:
        return named
    lengths = {name: np.mean([len(cell) for cell in file.get_text(name)[:1000]]) for name in names}
    return [name for name, length in lengths.items() if length == max(lengths.values()) > 20]


def relabelled_table(fit: "HeadFit", rows: Examples, classes: Sequence[str]) -> dict[str, Any]:
    """The labels' own table, with each row's likeliest class and its probability."""
    # A single label stands unless it is more likely wrong than right.
    cleaned = fit.issues.suggested_label if fit.annotators is None else fit.consensus_index
    cleaned = np.where(fit.is_outlier & fit.is_verified & ~fit.is_blank, -1, cleaned)  # No class.
    added = {
        "cleaned_label": np.array([*classes, ""], object)[cleaned],
        "label_quality": fit.label_quality.astype(float).round(4),
        "confidence": fit.confidence.astype(float).round(4),
        "is_verified": fit.is_verified,
        "is_outlier": fit.is_outlier,
    }
    return extend_label_table(
        rows,
        lambda: format_labels(rows.labels.encoded(classes), classes),
        {name: values.tolist() for name, values in added.items()},
    )


def extend_label_table(
    rows: Examples, format_given: Callable[[], list[str]], added: dict[str, list[Any]]
) -> dict[str, Any]:
    """Returns the labels' table with `added` columns [n]; without one, ids and `format_given()`."""
    columns: dict[str, Any]
    if rows.label_file:
        original, indices = rows.label_file.get_original(), rows.label_rows
        columns = dict(zip(original.column_names, original.columns, strict=True))
    else:
        key = {"id": rows.details["id"]} if "id" in rows.details else {"row": rows.row_numbers}
        columns = {name: values.tolist() for name, values in key.items()}
        columns["label"] = format_given()
        indices = np.arange(len(rows.row_numbers))
    for name, values in added.items():
        while name in columns:
            name += "_new"
        columns[name] = np.array([*values, None], object)[indices].tolist()
    return columns
