"""The outputs of a command, checked before its work; and the issues and report, written after."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from svdjax import files
from svdjax.files.outputs import check_disjoint, validate_output
from svdjax.files.results import OUTPUT_SUFFIXES, PAGE_SUFFIXES, check_answers_kept
from svdjax.files.reviews import FINGERPRINT_COLUMN, compute_fingerprints
from svdjax.files.sources import Source

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_INPUTS = (
    *("checkpoint", "other", "features", "labels", "ids", "weights", "classes", "class_prior"),
    *("validation_features", "validation_labels", "validation_ids"),
    *(
        "inputs",
        "validation_inputs",
        "logits",
        "verified",
        "validation_verified",
        "describe_classes",
        "probability_files",
    ),
)
_OUTPUTS = {
    "issues": OUTPUT_SUFFIXES,
    "review": (*PAGE_SUFFIXES, *OUTPUT_SUFFIXES),
    "relabelled": OUTPUT_SUFFIXES,
    "report": PAGE_SUFFIXES,
    "probabilities": (".npy",),
    "figure": FIGURE_SUFFIXES,
}


def check_outputs(
    arguments: Namespace, suffixes: Sequence[str] = (), inputs: Sequence[str] = ()
) -> dict[str, str]:
    """Raises unless every output can be written, and returns their paths by option.

    Args:
        arguments: The command line.
        suffixes: What `--output` may end in; none for a directory.
        inputs: Input files besides those of the usual options.
    """
    given, kinds = vars(arguments), {"output": suffixes, **_OUTPUTS}
    outputs = {option: given[option] for option in kinds if given.get(option) is not None}
    read = [*inputs, *(text for option in _INPUTS for text in np.ravel(given.get(option) or []))]
    check_disjoint(list(map(Path, outputs.values())), [Source.parse(text).path for text in read])
    for option, path in outputs.items():
        # The relabelled table may hold its input's own column of true labels.
        if Path(path).suffix.lower() in OUTPUT_SUFFIXES and option != "relabelled":
            check_answers_kept(Path(path).expanduser())
        validate_output(path, kinds[option], overwrite=arguments.overwrite)
    if given.get("top") and "issues" not in outputs:
        raise ValueError("--top sets the length of the list that --issues writes; pass that too.")
    if "report" in outputs or is_page(outputs.get("review", "")):
        from svdjax import report  # It brings in JAX and matplotlib.

        report.check_installed()
    return outputs


def write_findings(
    arguments: Namespace, result: Any, rows: files.Examples, classes: Sequence[str], **others: Any
) -> None:
    """Writes `--issues` and `--report` if they were asked for. `others` go to `report.render`."""
    labels = rows.labels.encoded(classes)
    shared: dict[str, Any] = {
        "class_names": classes,
        "details": rows.details,
        "numbers": rows.row_numbers,
    }
    if arguments.issues:
        table = files.issue_table(result.issues, labels, top=arguments.top, **shared)
        table[FINGERPRINT_COLUMN] = compute_fingerprints(rows, result.issues.ranked(arguments.top))
        files.write_table(arguments.issues, table, overwrite=arguments.overwrite)
    if arguments.report:
        from svdjax import report

        page = report.render(result, labels, **shared, **others)
        page.save(arguments.report, overwrite=arguments.overwrite)


def has_several_columns(source: str) -> bool:
    """Whether FILE:NAME has a list or a pattern as its name."""
    return bool(set(",*") & set(Source.parse(source).name or ""))


def is_page(path: str) -> bool:
    """Whether an output is an HTML page."""
    return Path(path).suffix.lower() in PAGE_SUFFIXES


def write_review(
    arguments: Namespace, table: dict[str, Any], classes: Sequence[str], images: Any
) -> str:
    """Writes `--review` as a page or as a table, and returns the next step."""
    path, overwrite = arguments.review, arguments.overwrite
    if not is_page(path):
        files.write_table(path, table, overwrite=overwrite)
        return f"Fill in every true_label in {path}, and pass it back with --verified."
    from svdjax import report

    task = getattr(arguments, "task", "classification")
    report.render_review(table, classes, images=images, task=task).save(path, overwrite=overwrite)
    return f"Open {path} in a browser, and pass the answers that it downloads to --verified."


def with_outputs(
    text: object, data: dict[str, Any], outputs: dict[str, str]
) -> tuple[str, dict[str, Any]]:
    """A command's result for people and for programs, ending with what it wrote."""
    summary = f"\nWrote {', '.join(outputs.values())}." if outputs else ""
    return f"{text}{summary}", {**data, "outputs": outputs}
