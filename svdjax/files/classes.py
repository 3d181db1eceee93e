"""Files about the classes: their names in the order of a head's columns, and their fractions."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from svdjax.files.formats import read_text
from svdjax.files.reader import Reader
from svdjax.files.sources import ARRAY_SUFFIXES, TABLE_SUFFIXES, PathLike, Source, validate_suffix
from svdjax.files.tables import TableFile
from svdjax.inputs import parsing
from svdjax.inputs.strings import format_values, match_names, normalize_text


def read_classes(source: PathLike) -> tuple[str, ...]:
    """The name of each column of a head.

    Args:
        source: A .txt file with one name a line; a .json file with a list, a mapping from name to
            column, or a Hugging Face `id2label`; or a column or array, as FILE:NAME.
    """
    path, column = Source.parse(source)
    suffix = validate_suffix(path, (".txt", *ARRAY_SUFFIXES, *TABLE_SUFFIXES))
    if suffix == ".txt":
        names = [normalize_text(line) for line in read_text(path).strip().splitlines()]
    elif suffix == ".json" and not column:
        names = _read_json_classes(path)
    else:
        names = Reader().read_names(source, "classes").to_pylist()
    if "" in names:
        raise ValueError(f"In {path}, the name of class {names.index('')} is blank.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"{path} must name each class once, but repeats {format_values(repeated)}."
        )
    if len(names) < 2:
        raise ValueError(
            f"{path} must name two classes or more, one a line, not {format_values(names)}."
        )
    return tuple(names)


def _read_json_classes(path: Path) -> list[str]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON ({error}).") from error
    if isinstance(content, dict):
        pairs = content.get("id2label", content)
        if isinstance(pairs, dict) and all(type(value) is int for value in pairs.values()):
            pairs = {str(column): name for name, column in pairs.items()}
        columns = [str(column) for column in range(len(pairs))]
        content = [pairs[column] for column in columns] if set(pairs) == set(columns) else None
    if not isinstance(content, list) or not all(type(name) in (str, int) for name in content):
        raise ValueError(
            f"{path} must hold a list of names, or a mapping between names and the columns 0, 1, "
            "2, ... in either direction."
        )
    return [normalize_text(str(name)) for name in content]


def read_class_prior(path: PathLike, classes: Sequence[str]) -> np.ndarray:
    """The fraction or count [c] of each of `classes`, from the columns class and share."""
    file, indices = _match_rows(path, classes)
    with file.describe_errors():
        fractions = file.get_column(file.require("share")).filter(~file.is_empty)
        return parsing.parse_vectors("share", fractions)[indices, 0]


def read_class_descriptions(path: PathLike, classes: Sequence[str]) -> list[str]:
    """The phrase for each of `classes`, from the columns class and description."""
    file, indices = _match_rows(path, classes)
    return np.array(file.get_text(file.require("description")))[~file.is_empty][indices].tolist()


def _match_rows(path: PathLike, classes: Sequence[str]) -> tuple[TableFile, np.ndarray]:
    """A table, and each class's index among its rows that are not empty."""
    file = TableFile(Path(path).expanduser())
    names = file.get_names(file.require("class")).filter(~file.is_empty).to_pylist()
    indices = match_names(classes, names)
    differing = [name for name, index in zip(classes, indices, strict=True) if index < 0]
    if differing := differing + np.delete(np.array(names, object), indices[indices >= 0]).tolist():
        raise ValueError(
            f"{path} must have one row a class, but differs at {format_values(differing)}."
        )
    return file, indices
