"""`svdjax predict`."""

import contextlib
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from svdjax import files
from svdjax.arrays import checks
from svdjax.cli import findings, runtime
from svdjax.files import examples, joins
from svdjax.files.alignment import align_rows
from svdjax.files.heads import load_head
from svdjax.files.labels import read_labels
from svdjax.files.outputs import write_atomically
from svdjax.files.reader import Reader
from svdjax.files.results import OUTPUT_SUFFIXES
from svdjax.files.sources import Source
from svdjax.files.targets import TargetFormat
from svdjax.inputs.schema import CategoricalField, EmbeddedField, Schema

BLOCK = 8192


class _Rows(NamedTuple):
    """The n rows to predict, of which m are not empty."""

    features: np.ndarray  # [m, d].
    is_blank: np.ndarray  # [m], whether the row has no readable text or image.
    is_empty: np.ndarray  # [n].
    keys: dict[str, list[Any]]  # The output's first column.
    truth: np.ndarray | None  # [n, c].


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Classifies the rows a block at a time."""
    outputs = findings.check_outputs(arguments, OUTPUT_SUFFIXES, [arguments.head])
    head = load_head(arguments.head, embed=arguments.embed)
    classes = tuple(map(str, head.classes))
    if head.task != "classification" and (arguments.labels or arguments.probabilities):
        raise ValueError(f"--labels and --probabilities do not apply to a {head.task} head.")
    x, is_blank, is_empty, keys, truth = _read_rows(arguments, head.encoding, classes)
    if x.shape[1] != (width := len(head.kernel)):
        raise ValueError(f"{arguments.features} has {x.shape[1]} columns; the head takes {width}.")
    checks.check_finite(x, arguments.features)
    positions, blank = (~is_empty).cumsum() - 1, is_empty.copy()
    blank[~is_empty] = is_blank

    if head.task != "classification":
        values = head.predict(x).reshape(len(x), -1)[positions]
        form = TargetFormat(classes, is_numeric=head.task == "regression")
        table = _tabulate_targets(np.where(blank[:, None], np.nan, values), form)
        files.write_table(arguments.output, keys | table, overwrite=arguments.overwrite)
        count = int(np.sum(~blank))
        return findings.with_outputs(f"Predicted {count:,} rows.", {"rows": count}, outputs)

    runtime.use_compilation_cache()
    predicted, confidence = np.empty(len(blank), int), np.empty(len(blank))
    with files.together(), contextlib.ExitStack() as stack:
        advance = stack.enter_context(runtime.create_progress_bar("Scoring", "rows", len(blank)))
        probability_file = None
        if arguments.probabilities:
            partial = write_atomically(
                arguments.probabilities, [".npy"], overwrite=arguments.overwrite
            )
            probability_file = stack.enter_context(stack.enter_context(partial).open("wb"))
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(blank), len(classes))}
            np.lib.format.write_array_header_1_0(probability_file, header)
        for start in range(0, len(blank), BLOCK):
            rows = slice(start, start + BLOCK)
            p = np.where(blank[rows, None], np.nan, head.predict_proba(x[positions[rows]]))
            predicted[rows], confidence[rows] = p.argmax(axis=1), p.max(axis=1)
            if probability_file:
                probability_file.write(p.astype("<f4").tobytes())
            advance(len(p))
        stack.close()
        table = {
            **keys,
            "label": [
                None if is_missing else classes[k]
                for is_missing, k in zip(blank, predicted, strict=True)
            ],
            "probability": [None if np.isnan(p) else p for p in confidence.round(6).tolist()],
        }
        files.write_table(arguments.output, table, overwrite=arguments.overwrite)

    predicted, mean = predicted[~blank], float(confidence[~blank].mean())
    counts = dict(
        zip(classes, np.bincount(predicted, minlength=len(classes)).tolist(), strict=True)
    )
    text = f"Classified {len(predicted):,} rows, with a mean probability of {mean:.1%}."
    data = {"rows": len(predicted), "mean_probability": mean, "counts": counts}
    if truth is not None:
        right = truth[~blank][np.arange(len(predicted)), predicted].sum()
        known = truth[~blank].any(1).sum()
        data["accuracy"] = accuracy = float(right / max(known, 1))
        text += f"\n{accuracy:.1%} of the {known:,} rows with a label agree with it."
    return findings.with_outputs(text, data, outputs)


def _tabulate_targets(values: np.ndarray, form: TargetFormat) -> dict[str, list[Any]]:
    """A column of tags, or a column of numbers for each target."""
    if not form.is_numeric:
        return {"label": form.format_rows(values)}
    columns = np.ma.masked_invalid(values).T.tolist()
    return {f"predicted_{name}": column for name, column in zip(form.names, columns, strict=True)}


def _read_rows(arguments: Namespace, schema: Schema | None, classes: tuple[str, ...]) -> _Rows:
    fields = schema.fields if schema else ()
    names = [field.name for field in fields if isinstance(field, CategoricalField | EmbeddedField)]
    names += [condition.partition("=")[0] for condition in arguments.where]
    reader = Reader(
        arguments.id, [*names, arguments.labels and Source.parse(arguments.labels).name]
    )
    labels = read_labels(reader, arguments.labels) if arguments.labels else None
    ids = reader.read_names(arguments.ids, "ids") if arguments.ids else None
    x, keys = reader.read_features(arguments.features, schema)
    keys = joins.attach_ids(keys, ids)
    sources = [arguments.features, *filter(None, [arguments.labels])]
    rows = np.flatnonzero(joins.select_rows(reader, sources, arguments.where, keys))
    truth, is_empty = None, keys.is_empty[rows]
    if labels:
        targets = joins.invert_indices(align_rows(keys, labels[1])[rows], labels[1].row_count)
        truth = labels[0].move_rows(targets, len(rows)).match_classes(classes).to_matrix()
    if is_empty.all():
        raise ValueError(f"Every row of {arguments.features} is empty.")
    x, is_blank = joins.take_rows(x, rows[~is_empty]), np.zeros(len(rows) - is_empty.sum(), bool)
    if isinstance(x, pa.Table):
        x, is_blank = schema.encode(x) if schema else (examples.to_matrix(x), is_blank)
    column = {"row": rows.tolist()} if keys.ids is None else {"id": keys.ids.take(rows).to_pylist()}
    return _Rows(x, is_blank, is_empty, column, truth)
