"""What the two forms of `svdjax repair` share: reading the rows, and naming the head's outputs."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax import files
from svdjax.files import huggingface_directories
from svdjax.repairs.report import RepairReport


class RepairOutput(NamedTuple):
    """A repair, and what its findings are written from."""

    params: dict[str, Any]
    report: RepairReport
    rows: files.Examples
    classes: tuple[str, ...]
    kernels: tuple[Any, Any]


def read(arguments: Namespace, training: Any, validation: str | None) -> list[files.Examples]:
    """The training rows, and the validation rows if there are any."""
    examples = functools.partial(
        files.read_examples,
        id_column=arguments.id,
        separator=arguments.separator,
        form="raw" if arguments.inputs else "numbers",
    )
    train = examples(training, arguments.labels, ids=arguments.ids, show=arguments.show)
    if validation is None:
        return [train]
    labels, ids = arguments.validation_labels, arguments.validation_ids
    return [train, examples(validation, labels, ids=ids, columns=train.feature_names)]


def read_validation_answers(
    arguments: Namespace, validation: Sequence[files.Examples], classes: Sequence[str]
) -> np.ndarray | None:
    """The verified classes of the validation rows, which are none or one `Examples`."""
    sources = arguments.validation_verified
    return files.read_verified(sources, validation[0], classes) if validation else None


def read_class_names(arguments: Namespace, checkpoint: files.Checkpoint) -> tuple[str, ...] | None:
    """Those of --classes, or else a directory's `id2label` unless that only counts."""
    if arguments.classes:
        return files.read_classes(arguments.classes)
    if not huggingface_directories.is_model(checkpoint.path):
        return None
    config = checkpoint.path / huggingface_directories.CONFIG
    names = huggingface_directories.read_json(config).get("id2label") or {}
    counts = len(names) < 2 or all(name == f"LABEL_{k}" for k, name in names.items())
    return None if counts else files.read_classes(config)


def resolve_classes(
    outputs: int, named: tuple[str, ...] | None, given: Sequence[files.Examples]
) -> tuple[str, ...] | None:
    """The name of each of a head's columns; None if the labels are names of an unknown order."""
    count = max(outputs, 2)
    if named and len(named) != count:
        raise ValueError(f"The list names {len(named)} classes, but the head has {count}.")
    for prefix in () if named else ("", "LABEL_"):
        names = (name.removeprefix(prefix) for rows in given for name in rows.labels.names)
        if given[0].labels._replace(names=tuple(names)).are_indices:
            return tuple(f"{prefix}{k}" for k in range(count))
    return named
