"""`svdjax repair --inputs`: a Hugging Face directory, run on the user's texts or images."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.special

from svdjax import extras, files
from svdjax.adapters import capture
from svdjax.adapters.base import OUTPUT, FunctionalModel, HookSpec
from svdjax.cli import repair_data, runtime
from svdjax.cli.repair_data import RepairOutput
from svdjax.files import huggingface_directories
from svdjax.files.sources import Source
from svdjax.files.tables import TableFile
from svdjax.inputs.strings import format_values
from svdjax.repairs.problem import RepairOptions
from svdjax.repairs.repair_model import ModelOptions, repair_wrapped_model
from svdjax.trees.layers import find_layer

ROWS_PER_CLASS = 30
"""So many rows of each label show which output it is, if the model does not name them."""


def from_inputs(arguments: Namespace, checkpoint: files.Checkpoint) -> RepairOutput:
    """Loads the model and repairs it."""
    if not huggingface_directories.is_model(checkpoint.path):
        raise ValueError(
            f"--inputs needs a save_pretrained directory, with its config.json. For "
            f"{checkpoint.path}, give activations as --features."
        )
    if arguments.logits:
        raise ValueError("--logits goes with --features; with --inputs the model itself is run.")
    sources = arguments.inputs, arguments.validation_inputs
    given = repair_data.read(arguments, *sources)
    model, raw, classes, _ = _load_model(arguments, checkpoint, given, sources)
    train = given[0]
    rows, *validation = (
        (x, item.labels.encoded(classes)) for x, item in zip(raw, given, strict=True)
    )

    truth = repair_data.read_validation_answers(arguments, given[1:], classes)
    verified = files.read_verified(arguments.verified, train, classes)

    with runtime.create_progress_bar("Repairing", "steps") as advance:
        clean, trust = arguments.clean_validation, arguments.trust_classes
        options = RepairOptions(clean, classes, trust, advance, verified, truth)
        choices = ModelOptions(arguments.head, filter_kernels=not arguments.head_only)
        params, report = repair_wrapped_model(
            model, rows, validation[0] if validation else False, choices, options
        )
    layer = find_layer(params, report.head)
    details = train.details | dict(zip(train.feature_names or (), train.features.T, strict=True))
    kernels = layer.kernel(model.params), layer.kernel(params)
    train = dataclasses.replace(train, details=details)
    return RepairOutput(model.merge_params(params), report, train, classes, kernels)


def predict_directory(
    arguments: Namespace, directory: Path, rows: files.Examples
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray | None]:
    """Returns the model's classes, its probabilities [n, c], and the paths of any images."""
    checkpoint = files.read_checkpoint(directory)
    model, (raw,), classes, is_image = _load_model(
        arguments, checkpoint, [rows], [arguments.inputs]
    )
    with runtime.create_progress_bar("Predicting", "rows", len(raw)) as advance:
        logits = _compute_logits(model, raw, advance)
    logits = np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits
    return classes, scipy.special.softmax(logits, axis=1), raw[:, 0] if is_image else None


def _load_model(
    arguments: Namespace,
    checkpoint: files.Checkpoint,
    given: Sequence[files.Examples],
    sources: Sequence[str],
) -> tuple[FunctionalModel, list[np.ndarray], tuple[str, ...], bool]:
    """The model, its inputs from each source, its classes, and whether it takes images."""
    named = repair_data.read_class_names(arguments, checkpoint)
    huggingface = extras.require("svdjax.adapters.huggingface", extra="hf")
    network = huggingface.load_classifier(checkpoint.path)
    model, outputs = huggingface.wrap_model(network, checkpoint), network.config.num_labels
    is_image = type(network) is huggingface.ImageClassifierAdapter
    pairs = zip(given, sources, strict=False)
    raw = [_resolve_inputs(rows, Source.parse(source), is_image) for rows, source in pairs]
    if raw[0].shape[1] != raw[-1].shape[1]:
        raise ValueError(f"{sources[0]} and {sources[1]} must name as many columns.")
    classes = repair_data.resolve_classes(outputs, named, given)
    return model, raw, classes or _infer_class_order(model, raw[0], given[0], outputs), is_image


def _compute_logits(
    model: FunctionalModel, raw: np.ndarray, advance: Callable[[int], object] = int
) -> np.ndarray:
    size = model.network.choose_batch_size(model.params, len(raw))
    batches = (raw[start : start + size] for start in range(0, len(raw), size))
    hooks = [HookSpec("logits", OUTPUT)]
    return capture.collect(model.network, model.params, batches, hooks, advance)[0].astype("f4")


def _resolve_inputs(rows: files.Examples, source: Source, is_image: bool) -> np.ndarray:
    """Texts as they are. An image's path counts from the table's directory, or else from here."""
    cells = rows.features
    if cells.shape[1] > (1 if is_image else 2):
        takes = "one column of images' paths" if is_image else "one or two columns of text"
        raise ValueError(f"The model takes {takes}, but {source} names {cells.shape[1]}.")
    if not is_image:
        return cells
    assert rows.feature_names
    paths = np.asarray(TableFile(source.path).get_paths(rows.feature_names[0]))[rows.row_numbers]
    if missing := [row for row, path in enumerate(paths) if not Path(path).is_file()]:
        raise ValueError(
            f"{len(missing):,} images of {source} do not exist; the first is "
            f"{format_values(cells[missing[0]])}, in data row {missing[0] + 1}."
        )
    return paths[:, None]


def _infer_class_order(
    model: FunctionalModel, raw: np.ndarray, rows: files.Examples, outputs: int
) -> tuple[str, ...]:
    """The label that each output stands for, as the model's answers for its training rows show."""
    names = rows.labels.observed_names
    probability_files = "Pass --classes, a file that lists them in order."
    if len(names) != max(outputs, 2) or outputs == 1:
        raise ValueError(
            f"{rows.labels.source} has {len(names)} names for the model's {outputs} outputs, and "
            f"the model does not say which is which. {probability_files}"
        )
    given = rows.labels.encoded(names)
    given = np.eye(outputs, dtype=bool)[given] if given.ndim == 1 else given
    rng = np.random.default_rng(0)
    chosen = np.unique(
        np.hstack([rng.permutation(np.flatnonzero(k))[:ROWS_PER_CLASS] for k in given.T])
    )
    logits = _compute_logits(model, raw[chosen])
    scores = logits - logits.mean(axis=1, keepdims=True)
    # How far each output rises on each label's rows. A class that is never predicted still does.
    logit_shifts = (scores - scores.mean(axis=0)).T @ given[chosen] / given[chosen].sum(axis=0)
    order = scipy.optimize.linear_sum_assignment(logit_shifts, maximize=True)[1]
    is_ambiguous = (logit_shifts.argmax(axis=1) != order) & (
        logit_shifts.argmax(axis=0)[order] != np.arange(outputs)
    )
    if is_ambiguous.any():
        raise ValueError(
            "The model does not name its outputs, and its answers do not show which of them is "
            f"{format_values((names[k] for k in order[is_ambiguous]), 3)}. {probability_files}"
        )
    return tuple(names[k] for k in order)
