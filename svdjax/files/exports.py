"""The nested labels that Label Studio and Argilla export."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.inputs import parsing, tables
from svdjax.inputs.parsing import Column

_RESPONSE_FIELDS = {"users": "user_id", "status": "status"}
"""Argilla's suffixes of flattened columns, and the fields of a response that they hold."""


class Responses(NamedTuple):
    """A column of labels as a flat list: each one's row [m], its value, and any annotator."""

    rows: np.ndarray
    values: Column
    annotators: Column | None = None


def flatten_label_studio(tasks: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict]:
    """Label Studio's tasks as records with a list of responses for each control, and metadata.

    Any other records are unchanged.
    """
    if not all(isinstance(task.get("data"), dict) and "annotations" in task for task in tasks):
        return tasks, {}
    records, controls = [], set()
    for task in tasks:
        responses: dict[str, list[dict[str, Any]]] = {}
        for annotation in (a for a in task["annotations"] if not a.get("was_cancelled")):
            user = annotation.get("completed_by")
            user = user.get("email") or user.get("id") if isinstance(user, dict) else user
            for result in annotation.get("result") or ():
                if choices := result.get("value", {}).get("choices"):
                    response = {"user_id": str(user), "value": choices}
                    responses.setdefault(result.get("from_name", "label"), []).append(response)
        controls |= responses.keys()
        records.append({"id": task.get("id"), **task["data"], **responses})
    for task, record in zip(tasks, records, strict=True):
        # A field of the imported data may have a control's name.
        for name in controls & task["data"].keys():
            record[f"data.{name}"] = task["data"][name]
            record[name] = None if record[name] is task["data"][name] else record[name]
    return records, {"labels": controls.pop()} if len(controls) == 1 else {}


def split_cells(name: str, column: Column, separator: str = "") -> Column:
    """Text as lists, if `separator` is given or some cell is JSON: a list, or {"choices": list}."""

    def split(cell: str) -> list[Any]:
        with contextlib.suppress(ValueError, KeyError):
            if cell.startswith(("[", "{")):
                return json.loads(cell)["choices"] if cell[0] == "{" else json.loads(cell)
        return cell.split(separator) if separator else [cell] * bool(cell)

    if not tables.is_string_type(column.type):
        return column
    codes, cells = parsing.factorize(column.fill_null(""))
    if not separator and all(split(cell) == [cell] for cell in cells if cell):
        return column
    lists = list(map(split, cells))
    try:
        return pa.array(lists).take(codes)
    except pa.ArrowException as error:
        raise ValueError(f"The lists in column {name!r} mix types ({error}).") from None


def extract_responses(name: str, column: Column, find: Callable[[str], Column | None]) -> Responses:
    """From one label a row, lists of labels, or lists of responses with a value and a user_id.

    `find` gives the table's column of a name, since a response's fields may be columns.
    """
    rows, fields = np.arange(len(column)), {"value": column}
    if tables.is_list_type(column.type):
        rows, fields["value"] = _flatten(rows, column)
        if pa.types.is_struct(struct := fields["value"].type) and "value" in struct.names:
            fields = {key: pc.struct_field(fields["value"], key) for key in struct.names}
        for suffix, key in _RESPONSE_FIELDS.items():
            for other in f"{name}.{suffix}", f"{name.removesuffix('.value')}.{key}":
                if (sibling := find(other)) is not None and not pa.types.is_null(sibling.type):
                    fields[key] = pc.list_flatten(split_cells(other, sibling))
                    if len(fields[key]) != len(rows):
                        raise ValueError(f"The lists in {name!r} and {other!r} differ in length.")
    entries, values = np.arange(len(rows)), fields["value"]
    if "status" in fields:
        statuses = parsing.parse_text(name, fields["status"])
        entries = np.flatnonzero(pc.is_in(statuses, pa.array(["submitted", ""], statuses.type)))
        values = values.take(entries)
    if tables.is_list_type(values.type):
        entries, values = _flatten(entries, values)
    annotators = fields["user_id"].take(entries) if "user_id" in fields else None
    return Responses(rows[entries], values, annotators)


def _flatten(indices: np.ndarray, lists: Column) -> tuple[np.ndarray, Column]:
    lists = parsing.get_storage(lists)
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    return np.repeat(indices, lengths), pc.list_flatten(lists)
