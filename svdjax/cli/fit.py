"""`svdjax fit`."""

import dataclasses
import warnings
from argparse import Namespace
from typing import Any

import numpy as np

from svdjax import files
from svdjax.cli import content, findings, fit_task, runtime
from svdjax.errors import BlankInputWarning, MultilabelWarning, NoSignalWarning
from svdjax.files.reviews import build_review_table
from svdjax.files.sources import ARRAY_SUFFIXES, Source, get_suffix
from svdjax.fit.annotations import Votes, look_like_votes, validate_votes
from svdjax.fit.dawid_skene import aggregate_votes
from svdjax.fit.fitting import fit_head
from svdjax.fit.result import NO_SIGNAL
from svdjax.inputs.labels import INTEGER, ClassOrder
from svdjax.inputs.strings import format_values


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Fits a head, and writes it and its findings."""
    if arguments.labels is None:
        path = Source.parse(arguments.features).path
        if get_suffix(path) in ARRAY_SUFFIXES or arguments.features == "-":
            raise ValueError("Give the labels after the features. See svdjax fit --help.")
        arguments.labels = str(path)
    outputs, featureless = findings.check_outputs(arguments, [".npz"]), arguments.features == "-"
    if arguments.task != "classification":
        return fit_task.run(arguments, outputs)
    has_only_votes = featureless and not arguments.probability_files
    if has_only_votes and arguments.output:
        raise ValueError(
            "With - for the features and no --probabilities, there is no head to save."
        )
    rows = files.read_examples(
        _get_feature_source(arguments),
        arguments.labels,
        weights=arguments.weights,
        ids=arguments.ids,
        id_column=arguments.id,
        separator=arguments.separator,
        show=arguments.show,
        groups=arguments.groups,
        where=arguments.where,
        votes=arguments.votes,
        annotator=arguments.annotator,
        probabilities=arguments.probability_files,
        form="identifiers" if has_only_votes else "any",
    )
    classes = files.read_classes(arguments.classes) if arguments.classes else _infer_classes(rows)
    given, votes = rows.labels.match_classes(classes, spanning=True), None
    if has_only_votes and given.annotators is None:
        raise ValueError("With - for the features, give --probabilities, or votes as the labels.")
    if given.annotators is not None:
        votes = Votes(given.rows, given.annotators, given.codes)
        labels = aggregate_votes(validate_votes(votes)[0], given.row_count, len(classes))
        rows = dataclasses.replace(
            rows, labels=files.Labels.from_array(labels, classes, given.source)
        )
    verified, classes, has_no_class = files.read_answers(arguments.verified, rows, classes)
    if arguments.verified and (verified < 0).all() and not has_no_class.any():
        raise ValueError(f"No answer is filled in, in {', '.join(arguments.verified)}.")
    weights = rows.weights
    if has_no_class.any() or has_only_votes:
        weights = ~has_no_class * (1.0 if weights is None else weights)
    descriptions = arguments.describe_classes
    descriptions = descriptions and dict(
        enumerate(files.read_class_descriptions(descriptions, classes))
    )
    prior = arguments.class_prior
    if prior not in (None, "uniform"):
        prior = files.read_class_prior(prior, classes)

    probability_files = [_sort_columns_by_class(*item, classes) for item in rows.probabilities]
    names, features = rows.feature_names, rows.inputs
    if featureless:
        names, features = probability_files[0][1] if len(probability_files) == 1 else None, None
    elif isinstance(features, np.ndarray):
        features = runtime.load_if_small([features])[0]

    is_numeric = all(map(INTEGER.fullmatch, classes)) and given.order == ClassOrder.OBSERVED
    is_confirmed = arguments.classes or votes or not (is_numeric or given.values.ndim == 2)
    runtime.use_compilation_cache()
    with runtime.create_progress_bar("Fitting", "iterations") as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", NoSignalWarning)  # It becomes an error below.
        warnings.simplefilter("error", MultilabelWarning)
        if rows.row_numbers[-1] >= len(rows.row_numbers):  # Its row numbers would be wrong.
            warnings.simplefilter("ignore", BlankInputWarning)
        fit = fit_head(
            features,
            votes or given.reorder(classes).values,
            verified=verified,
            probabilities=[p for p, _ in probability_files],
            # Without it, fit_head checks that the labels are not another task's.
            num_classes=len(classes) if is_confirmed else None,
            class_prior=prior,
            sample_weights=weights,
            class_descriptions=descriptions,
            groups=rows.groups,
            linear=arguments.linear,
            lift=arguments.lift,
            store_training_rows=arguments.store_training_rows,
            embed=arguments.embed,
            progress=advance,
        ).with_rejections(has_no_class)
    if not fit.has_signal:
        raise ValueError(f"{NO_SIGNAL} Nothing was written.")
    overwrite = arguments.overwrite
    displayed, image_items = content.get_embedded_content(fit, rows, arguments.features)
    rows = dataclasses.replace(rows, details=rows.details | displayed)
    next_step = ""
    if not fit.is_verified.any():
        next_step = "Next, verify 50 rows with --review review.html."
    with files.together():
        if arguments.output:
            files.write_head(
                arguments.output, fit, class_names=classes, feature_names=names, overwrite=overwrite
            )
        if arguments.review:
            selected = fit.to_review(arguments.review_rows)
            table = build_review_table(rows, classes, selected, fit.issues.alternative_label)
            if findings.is_page(arguments.review) and not featureless:
                table = content.list_cells(rows, selected) | table
            images = [image_items[row] for row in selected] if image_items else ()
            next_step = findings.write_review(arguments, table, classes, images)
        if arguments.relabelled:
            table = files.relabelled_table(fit, rows, classes)
            files.write_table(arguments.relabelled, table, overwrite=overwrite)
        findings.write_findings(arguments, fit, rows, classes, pictures=image_items)
    hint = "" if outputs else "\nTo keep the results, pass -o, --issues or --report."
    if arguments.output and arguments.store_training_rows and "neighbours" in fit.experts:
        hint = "\nThe head holds training rows. Share it only with those who may see the data."
    if (verified >= 0).any() and not fit.noise.verified and not has_only_votes:
        hint += "\nNo answer confirms a label, so only the answered rows were corrected."
    hint += f"\n{next_step}" * bool(next_step)
    data = fit.to_dict() | {"class_names": classes}
    if fit.is_blank.any():
        data["blank_rows"] = rows.row_numbers[fit.is_blank].tolist()
        hint = f"\nThose left out are the rows {format_values(data['blank_rows'])}.{hint}"
    return findings.with_outputs(f"{fit}{hint}", data, outputs)


def _get_feature_source(arguments: Namespace) -> str:
    """Without features, the probabilities or the votes' own columns identify the rows."""
    if arguments.features != "-":
        return arguments.features
    if arguments.probability_files:
        return arguments.probability_files[0]
    source = Source.parse(arguments.labels)
    is_wide = findings.has_several_columns(arguments.labels) and not arguments.annotator
    return arguments.labels if is_wide else f"{source.path}:{arguments.id or 'id'}"


def _infer_classes(rows: files.Examples) -> tuple[str, ...]:
    labels = rows.labels
    if labels.annotators is None and labels.values.ndim == 2 and look_like_votes(labels.values):
        raise ValueError(
            f"The columns of {rows.labels.source} agree with each other, as annotators' votes for "
            "0 or 1 do. If so, pass --votes. If they are classes, list them for --classes."
        )
    return rows.labels.classes()


def _sort_columns_by_class(
    p: np.ndarray, columns: tuple[str, ...] | None, classes: tuple[str, ...]
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """A table's columns go by the classes' names if they end in those, and else by their order."""
    if columns is None:
        return p, None
    for cut in range(min(map(len, columns))):
        names = [name[cut:] for name in columns]
        if sorted(names) == sorted(classes):
            order = [names.index(name) for name in classes]
            return p[:, order], tuple(columns[k] for k in order)
    return p, columns
