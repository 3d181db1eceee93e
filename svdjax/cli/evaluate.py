"""`svdjax evaluate`."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from svdjax import files
from svdjax.cli import findings
from svdjax.files import huggingface_directories, reviews
from svdjax.files.answers import read_answers
from svdjax.files.sources import ARRAY_SUFFIXES, Source, get_suffix
from svdjax.fit.accuracy import estimate_accuracy, select_evaluation_rows
from svdjax.inputs.labels import Labels
from svdjax.inputs.strings import canonicalize_cell


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Estimates the true accuracy, and writes the rows to verify next."""
    outputs = findings.check_outputs(arguments, inputs=[arguments.predictions])
    rows, classes, predictions, images = _read_predictions(arguments)
    labels = rows.labels.match_classes(classes).to_indices()
    answers = read_answers(arguments.verified, rows, classes)
    # Every prediction is wrong on a row of no class.
    verified = np.where(answers.has_no_class, len(answers.classes), answers.verified)
    estimate = estimate_accuracy(predictions, labels, verified=verified)
    predicted = predictions if predictions.ndim == 1 else predictions.argmax(axis=1)
    agreement = float(np.mean((predicted == labels)[labels >= 0]))
    count = int(np.sum(verified >= 0))

    lines = [f"The predictions agree with {agreement:.1%} of {np.sum(labels >= 0):,} labels."]
    if count:
        lines.append(f"True accuracy is {estimate}, at 90% from {count:,} verified rows.")
    else:
        lines.append("True accuracy is unknown until some rows are verified.")
    if arguments.review:
        selected = select_evaluation_rows(
            predictions, labels, arguments.review_rows, verified=verified
        )
        alternatives = np.where(predicted == labels, -1, predicted)
        table = reviews.build_review_table(rows, classes, selected, alternatives)
        if not arguments.inputs:  # Predictions do not identify a row.
            del table[reviews.FINGERPRINT_COLUMN]
        lines.append(
            findings.write_review(
                arguments, table, classes, () if images is None else images[selected]
            )
        )
    elif not count:
        lines.append("Pass --review review.html to choose them.")
    accuracy = estimate._asdict() if count else None
    data = {"rows": len(labels), "agreement": agreement, "verified": count, "accuracy": accuracy}
    return findings.with_outputs("\n".join(lines), data, outputs)


def _read_predictions(
    arguments: Namespace,
) -> tuple[files.Examples, tuple[str, ...], np.ndarray, Any]:
    """The rows, the classes, class indices [n] or probabilities [n, c], and any images' paths."""
    path = Source.parse(arguments.predictions).path
    if huggingface_directories.is_model(path) != bool(arguments.inputs):
        raise ValueError("A save_pretrained directory needs --inputs, and only that takes them.")
    is_array = get_suffix(path) in ARRAY_SUFFIXES
    rows = files.read_examples(
        arguments.inputs or arguments.predictions,
        arguments.labels,
        ids=arguments.ids,
        id_column=arguments.id,
        separator=arguments.separator,
        show=arguments.show,
        where=arguments.where,
        form="numbers" if is_array else "raw",
    )
    if arguments.inputs:
        from svdjax.cli.repair_huggingface import predict_directory

        classes, p, images = predict_directory(arguments, Path(path), rows)
        cells = dict(zip(rows.feature_names or (), rows.features.T, strict=True))
        return dataclasses.replace(rows, details=rows.details | cells), classes, p, images
    classes = files.read_classes(arguments.classes) if arguments.classes else rows.labels.classes()
    if rows.features.shape[1] > 1:
        if not is_array or rows.features.shape[1] != len(classes):
            raise ValueError(
                f"{arguments.predictions} must name one column of classes, or an array with the "
                f"probabilities of the {len(classes)} classes; it has {rows.features.shape[1]}."
            )
        return rows, classes, np.asarray(rows.features), None
    predicted = Labels.from_cells(map(str, rows.features[:, 0]))._replace(source=str(path))
    if not arguments.classes:  # A model may predict a class that no label has.
        known = {canonicalize_cell(name) for name in classes}
        classes += tuple(name for name in predicted.names if canonicalize_cell(name) not in known)
    return rows, classes, predicted.match_classes(classes).to_indices(), None
