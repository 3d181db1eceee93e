"""Labels, candidate sets and votes from a file, in its own row order."""

import numpy as np
import pyarrow as pa

from svdjax.files import exports
from svdjax.files.alignment import RowKeys, find_ids
from svdjax.files.arrays import ArrayFile, convert_to_names
from svdjax.files.delimited import HEADER_HINT
from svdjax.files.reader import DEFAULT_NAMES, Reader
from svdjax.files.sources import PathLike, Source
from svdjax.files.tables import TableFile
from svdjax.inputs import parsing, tables
from svdjax.inputs.labels import INTEGER, ClassOrder, Labels
from svdjax.inputs.parsing import Column
from svdjax.inputs.strings import NUMERIC_NULL_TOKENS

_FLAGS = {"0", "1", "0.0", "1.0", "true", "false"}


def read_labels(
    reader: Reader,
    text: PathLike,
    separator: str = "",
    votes: bool = False,
    annotator: str | None = None,
) -> tuple[Labels, RowKeys, bool]:
    """The labels of each row of a source, its keys, and whether it has a row for each vote.

    The options are those of `read_examples`. Several columns are votes unless they hold 0 and 1.
    """
    annotators = _find_annotators(reader, text, annotator, votes)
    source, file = reader.open(text)
    if isinstance(file, ArrayFile):
        array = file.get_numbers(reader.select_name(source, file, "labels"))
        if votes:
            columns = (convert_to_names(item, str(source)) for item in np.atleast_2d(array.T))
            labels = _stack_votes({str(k): item for k, item in enumerate(columns)}, source)
        elif array.size in array.shape:
            cells = exports.split_cells(
                str(source), convert_to_names(array, str(source)), separator
            )
            labels = _build_labels(exports.extract_responses("", cells, {}.get), len(cells), source)
        else:
            labels = _convert_matrix(array, str(source))
    elif source.name and len(names := list(file.select(source.name))) > 1:
        reader.used |= {(source.path, name) for name in names}
        named = {name: file.get_names(name).filter(~file.is_empty) for name in names}
        values = {cell.lower() for cells in named.values() for cell in cells.unique().to_pylist()}
        if votes or not values <= _FLAGS:
            labels = _stack_votes({name: file.get_names(name) for name in names}, source)
        else:
            matrix = np.column_stack([parsing.parse_numbers(n, file.get_typed(n)) for n in names])
            labels = _convert_matrix(np.nan_to_num(matrix), str(source), names)
    else:
        labels = _read_column(reader, source, file, separator, votes)
    if annotators is not None:
        labels = labels._replace(annotators=np.asarray(annotators)[labels.rows])
    if votes and labels.annotators is None:
        raise ValueError(
            f"For votes, {source.path} needs the columns id, annotator and label, or --annotator; "
            f"or name a column for each annotator, as '{source.path}:a,b,c*'."
        )
    return labels, reader.read_keys(source, file, labels.row_count), annotators is not None


def transpose_matlab_labels(
    labels: Labels, keys: RowKeys, row_count: int
) -> tuple[Labels, RowKeys]:
    """A .mat file's matrix of candidates as [n, c], if it is [c, n] for n = `row_count`."""
    is_matlab = keys.source.path.suffix.lower() == ".mat" and labels.order == ClassOrder.POSITIONAL
    if not is_matlab or len(labels.names) != row_count:
        return labels, keys
    return _convert_matrix(labels.to_matrix().T, labels.source), RowKeys(
        keys.source, np.zeros(row_count, bool)
    )


def _find_annotators(
    reader: Reader, text: PathLike, name: str | None, votes: bool
) -> Column | None:
    """Each row's annotator, if the source is a table with a row for each vote.

    It is one if `name` is given; or if it has a default column of annotators, and `votes` or a
    repeated id.
    """
    source, file = reader.open(text)
    if name:
        name = reader.find_column([text], name)[2]
    if not isinstance(file, TableFile) or (source.name and len(file.select(source.name)) > 1):
        return None
    if not name:
        name = next(filter(None, map(file.find, DEFAULT_NAMES["annotators"])), None)
        if not name or not (id_name := reader.find_id_name(file)):
            return None
        ids = file.get_names(id_name).filter(~file.is_empty)
        if not votes and (find_ids(ids, ids) == np.arange(len(ids))).all():
            return None
    reader.reserve(text, [name])
    return file.get_names(name)


def _convert_matrix(matrix: np.ndarray, source: str, names: list[str] | None = None) -> Labels:
    """From [n, c] with 1 for each candidate."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or ((matrix != 0) & (matrix != 1)).any():
        raise ValueError(
            f"{source} must hold one label a row, or a matrix [n, c] of 0 and 1, but is "
            f"{matrix.dtype} of shape {matrix.shape} with other values."
        )
    labels = Labels.from_array(
        np.asarray(matrix), names or [*map(str, range(matrix.shape[1]))], source
    )
    return labels if names else labels._replace(order=ClassOrder.POSITIONAL)


def _read_column(
    reader: Reader, source: Source, file: TableFile, separator: str, votes: bool
) -> Labels:
    name = reader.select_name(source, file, "labels")
    # An annotation tool puts the users and the suggestions for a question beside its responses.
    prefix = name.removesuffix(".responses").removesuffix(".value") + "."
    reader.reserve(source.path, [other for other in file.names if other.startswith(prefix)])
    with file.describe_errors():
        column = exports.split_cells(name, file.get_column(name), separator)
        responses = exports.extract_responses(
            name, column, lambda other: file.get_column(other) if other in file.names else None
        )
    labels = _build_labels(responses, file.row_count, source)
    if declared := file.get_class_names(name):
        return labels.reorder(declared)._replace(order=ClassOrder.DECLARED)
    if name in labels.names and name != "0":  # That heads a data frame's unnamed column.
        raise ValueError(f"In {source}, {name!r} is both the header and a label. {HEADER_HINT}")
    if labels.annotators is not None:
        is_shared = (np.diff(labels.rows) == 0) & (labels.annotators[1:] != labels.annotators[:-1])
        return labels if votes or is_shared.any() else labels._replace(annotators=None)
    sizes = np.bincount(labels.rows, minlength=file.row_count)
    is_flags = set(labels.names) <= _FLAGS and not separator
    if is_flags and tables.is_list_type(column.type) and sizes.min() == sizes.max() > 1:
        return _convert_matrix(parsing.parse_vectors(name, column), str(source))
    return labels


def _stack_votes(columns: dict[str, Column], source: Source) -> Labels:
    """From a column of strings for each annotator."""
    row_count = len(next(iter(columns.values())))
    order = np.arange(len(columns) * row_count).reshape(len(columns), -1).T.ravel()
    values = pa.concat_tables(pa.table({"vote": cells}) for cells in columns.values())[0].take(
        order
    )
    annotators = pa.array(list(columns)).take(order // row_count)
    return _build_labels(
        exports.Responses(order % row_count, values, annotators), row_count, source
    )


def _build_labels(responses: exports.Responses, row_count: int, source: Source) -> Labels:
    """With sorted names. If they are all whole numbers, 1.0 is 1, and they are sorted by value."""
    codes, cells = parsing.factorize(parsing.parse_names(str(source), responses.values))
    names = sorted(set(cells) - {""})
    if not names:
        raise ValueError(f"{source} holds no labels.")
    if all(INTEGER.fullmatch(name) or name in NUMERIC_NULL_TOKENS for name in names):
        cells = [cell.partition(".")[0] if INTEGER.fullmatch(cell) else cell for cell in cells]
        names = sorted(
            set(cells) - {""}, key=lambda n: (float(n) if INTEGER.fullmatch(n) else np.inf, n)
        )
    annotators = responses.annotators
    annotators = None if annotators is None else np.asarray(parsing.parse_names("", annotators))
    labels = Labels(
        responses.rows, codes, tuple(cells), row_count, str(source), annotators=annotators
    )
    return labels.drop_names([""]).reorder(names)
