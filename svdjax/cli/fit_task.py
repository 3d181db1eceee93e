"""`svdjax fit --task multilabel` and `--task regression`."""

import dataclasses
from argparse import Namespace
from typing import Any

from svdjax import files
from svdjax.cli import content, findings
from svdjax.files import reviews, targets
from svdjax.fit.tasks.multilabel import fit_multilabel
from svdjax.fit.tasks.regression import fit_regression

_CLASSIFICATION_OPTIONS = (
    *("lift", "store_training_rows", "groups", "classes", "class_prior", "votes"),
    *("describe_classes", "annotator", "probability_files"),
)


def run(arguments: Namespace, outputs: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """Fits a head, and writes it and its findings to the checked `outputs`."""
    if unused := [name for name in _CLASSIFICATION_OPTIONS if getattr(arguments, name)]:
        flag = unused[0].replace("probability_files", "probabilities").replace("_", "-")
        raise ValueError(f"--{flag} does not apply to --task {arguments.task}.")
    is_numeric, overwrite = arguments.task == "regression", arguments.overwrite
    rows = files.read_examples(
        arguments.features,
        arguments.labels,
        weights=arguments.weights,
        ids=arguments.ids,
        id_column=arguments.id,
        separator=arguments.separator or targets.SEPARATOR * (not is_numeric),
        show=arguments.show,
        where=arguments.where,
        votes=is_numeric and findings.has_several_columns(arguments.labels),
    )
    given, form = targets.convert_labels(rows.labels, arguments.task)
    fit = (fit_regression if is_numeric else fit_multilabel)(
        rows.inputs,
        given,
        verified=targets.read_verified_targets(arguments.verified, rows, given, form),
        sample_weights=rows.weights,
        embed=arguments.embed,
    )
    displayed, images = content.get_embedded_content(fit, rows, arguments.features)
    rows, next_step = dataclasses.replace(rows, details=rows.details | displayed), ""

    def build_table(selected: Any, for_review: bool = False) -> dict[str, list[Any]]:
        return targets.build_target_table(fit, rows, form, selected, for_review=for_review)

    def select_images(selected: Any) -> list[Any]:
        return [images[row] for row in selected] if images else []

    with files.together():
        if arguments.output:
            files.write_head(arguments.output, fit, class_names=form.names, overwrite=overwrite)
        if arguments.review:
            table = build_table(selected := fit.to_review(arguments.review_rows), for_review=True)
            if findings.is_page(arguments.review):
                table = content.list_cells(rows, selected) | table
            next_step = findings.write_review(arguments, table, form.names, select_images(selected))
        if arguments.issues:
            table = build_table(fit.rank_rows(arguments.top))
            files.write_table(arguments.issues, table, overwrite=overwrite)
        if arguments.relabelled:
            added = {
                "cleaned_label": form.format_rows(fit.suggested_label),
                "label_quality": fit.label_quality.astype(float).round(4).tolist(),
                "is_verified": fit.is_verified.tolist(),
            }
            table = reviews.extend_label_table(rows, lambda: form.format_rows(given), added)
            files.write_table(arguments.relabelled, table, overwrite=overwrite)
        if arguments.report:
            from svdjax import report

            details = {"details": rows.details, "pictures": images, "numbers": rows.row_numbers}
            page = report.render(fit, class_names=form.names, **details)
            page.save(arguments.report, overwrite=overwrite)
    data = fit.to_dict() | {"class_names": form.names}
    return findings.with_outputs(f"{fit}\n{next_step}".strip(), data, outputs)
