"""The page on which a person verifies rows, one key for each."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from svdjax.files.answers import NEW_CLASS_PREFIX, NO_CLASS
from svdjax.files.results import ANSWER_COLUMN
from svdjax.files.reviews import FINGERPRINT_COLUMN
from svdjax.report.page import Page, load_template
from svdjax.report.tables import encode_thumbnail, format_cell

IMAGE_SIZE = 512
"""The most pixels along an image's longer side."""
_RECORD_COLUMNS = ("row", "id", "label", "alternative_label", FINGERPRINT_COLUMN)


def render_review(
    table: Mapping[str, Sequence[Any]],
    classes: Sequence[str],
    *,
    images: Sequence[object] = (),
    task: str = "classification",
) -> Page:
    """Makes a self-contained review page, whose downloaded answers `files.read_verified` reads.

    Args:
        table: The columns of `files.review_table`. Any further ones are shown too.
        classes: The c names that the reviewer can choose from.
        images: For each row of the table, a path, a PIL image or an array of pixels.
        task: With "multilabel" or "regression", an answer is tags or numbers joined by "|".

    Examples:
        >>> table = {"row": [7], "text": ["purrs"], "label": ["dog"], "alternative_label": ["cat"]}
        >>> "purrs" in render_review(table, ["cat", "dog"]).html
        True
    """
    names, rows = list(map(str, classes)), []
    hidden = {*_RECORD_COLUMNS, ANSWER_COLUMN} - {"id"}
    for index in range(len(table["row"])):
        cells = {name: format_cell(column[index]) for name, column in table.items()}
        label = cells["label"]
        is_whole = label in names or (label and task != "classification")
        candidates = [label] if is_whole else [n for n in label.split("|") if n in names]
        choices = list(dict.fromkeys([*candidates[:2], cells["alternative_label"]]))
        thumbnail = encode_thumbnail(images[index], IMAGE_SIZE) if len(images) else None
        rows.append(
            {
                "record": {name: cells[name] for name in _RECORD_COLUMNS if name in cells},
                "cells": [[name, text] for name, text in cells.items() if name not in hidden],
                "choices": [*choices, ""][:2],
                "image": thumbnail and f"data:image/jpeg;base64,{thumbnail}",
            }
        )
    # The browser stores answers under this digest, so that no other review can pick them up.
    digest = hashlib.sha256(json.dumps([names, rows]).encode()).hexdigest()[:24]
    review = {"rows": rows, "classes": names, "digest": digest, "task": task}
    review |= {"noClass": NO_CLASS, "newPrefix": NEW_CLASS_PREFIX}
    html = load_template("review.html").render(review=review)
    return Page(html, permissions="allow-scripts allow-downloads")
