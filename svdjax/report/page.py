"""Filling in the page."""

import dataclasses
import functools
import html
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from svdjax import extras
from svdjax.files.outputs import write_atomically
from svdjax.files.results import PAGE_SUFFIXES
from svdjax.files.sources import PathLike
from svdjax.files.targets import TargetFormat
from svdjax.fit.annotations import Votes, validate_votes
from svdjax.fit.dawid_skene import aggregate_votes
from svdjax.fit.label_issues import UNMEASURED
from svdjax.fit.result import HeadFit
from svdjax.fit.tasks.heads import TaskFit
from svdjax.inputs.label_forms import encode_labels, is_numbered, parse_labels
from svdjax.repairs.report import RepairReport
from svdjax.report import figures
from svdjax.report.tables import RowContent, Tables

MIN_ROWS, MAX_ROWS = 10, 100
MIN_CALIBRATION_ROWS = 30
"""With fewer verified rows, `label_quality` is shown as a ranking and not as a probability."""
ROUND_SIZE = 50
MAX_OTHER_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Page:
    """A finished report. As a cell's value in a notebook it shows itself.

    Attributes:
        html: The whole document, which loads nothing.
        permissions: The `sandbox` of its frame in a notebook.
    """

    html: str = dataclasses.field(repr=False)
    permissions: str = ""

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the page to an .html file."""
        with write_atomically(path, PAGE_SUFFIXES, overwrite=overwrite) as partial:
            partial.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 720px; border: 0"
        attributes = f'sandbox="{self.permissions}" style="{style}"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def check_installed() -> None:
    """Raises, naming the extra, unless a page can be made."""
    for module in ("jinja2", "matplotlib"):
        if not importlib.util.find_spec(module):
            extras.require(module, extra="plot")


def render(
    result: HeadFit | TaskFit | RepairReport,
    labels: Any = None,
    *,
    class_names: Sequence[object] | None = None,
    details: Mapping[str, Any] | None = None,
    pictures: Any = None,
    numbers: np.ndarray | None = None,
    kernels: tuple[Any, Any] | None = None,
) -> Page:
    """Makes the page: the finding, the suspect rows, tables of classes and the rest, the figures.

    Args:
        result: Any fit, or the report from `repair` or `repair_model`.
        labels: The training labels as they were given. Tags and numeric targets are in their fit.
        class_names: c names, if the labels were not names.
        details: Further columns [n] to show for each row, such as its id or its text.
        pictures: n paths, PIL images or arrays of pixels, to show as thumbnails.
        numbers: [n], what to call each row, if not its position.
        kernels: For a repair, the head's kernel [d, c] before and after, to draw their spectra
            and subspace similarity.
    """
    if isinstance(result, TaskFit):
        content = RowContent(
            len(result.is_issue), {} if details is None else details, pictures, numbers
        )
        return _render_task(result, result.classes if class_names is None else class_names, content)
    if labels is None:
        raise ValueError("labels is needed, as it was given to the fit or the repair.")
    if not isinstance(result, HeadFit | RepairReport):
        raise ValueError(f"result must be a HeadFit or a RepairReport, not {type(result)}.")
    issues, transition = result.issues, result.noise.transition
    fit = result if isinstance(result, HeadFit) else None
    classes = (fit and fit.names) or class_names
    classes = range(len(transition)) if classes is None else classes
    names = [str(name) for name in (classes if class_names is None else class_names)]
    if len(names) != len(transition):
        raise ValueError(f"class_names has {len(names)} names for {len(transition)} classes.")
    given = _encode_given_labels(labels, classes, len(issues.is_issue))
    tables = Tables(issues, given, names, {} if details is None else details, pictures, numbers)
    copies, disputed = tables.list_duplicates(fit.duplicate_of, MAX_OTHER_ROWS) if fit else ([], 0)
    suspect_count, has_signal = int(issues.is_suspect.sum()), not fit or fit.has_signal
    is_calibrated = result.noise.verified >= min(MIN_CALIBRATION_ROWS, len(given))
    text = load_template("page.html").render(
        fit=fit,
        repair=None if fit else result,
        noise=result.noise,
        unmeasured=UNMEASURED if np.isnan(result.noise.rate) else None,
        rows=len(given),
        classes=len(names),
        issue_count=int(issues.is_issue.sum()),
        suspect_count=suspect_count,
        is_calibrated=is_calibrated,
        next_round=_plan_round(fit) if fit else None,
        tables=tables,
        lead=tables.header,
        suspects=tables.list_rows(
            issues.ranked(max(min(suspect_count, MAX_ROWS), MIN_ROWS) * has_signal)
        ),
        left_out=_list_excluded_rows(fit) if fit else [],
        most=MAX_OTHER_ROWS,
        copies=copies,
        disputed=disputed,
        models=_list_model_names(fit) if fit else [],
        charts=[
            *([figures.plot_label_qualities(issues)] if is_calibrated else []),
            *([figures.plot_spectrum(fit)] if fit and len(names) > 2 and len(fit.kernel) else []),
        ],
        figures=[] if isinstance(result, HeadFit) else figures.plot_repair(result, kernels),
    )
    return Page(text)


def _render_task(fit: TaskFit, names: Any, content: RowContent) -> Page:
    form = TargetFormat(tuple(map(str, names)), is_numeric=fit.task == "regression")
    rows = fit.rank_rows(int(np.clip(fit.is_suspect.sum(), MIN_ROWS, MAX_ROWS)))
    cells = (
        form.format_rows(fit.given_label[rows]),
        form.format_predictions(fit.alternative_label[rows]),
    )
    tags = []
    if not form.is_numeric:
        given, other = fit.given_label[fit.is_suspect], fit.alternative_label[fit.is_suspect]
        masks = fit.given_label == 1, other > given, other < given
        tags = list(zip(form.names, *(mask.sum(axis=0).tolist() for mask in masks), strict=True))
    text = load_template("task.html").render(
        summary=fit.to_dict(),
        form=form,
        tables=content,
        lead=content.header,
        suspects=content.describe_rows(rows, *cells, fit),
        tags=sorted(tags, key=lambda tag: -sum(tag[2:])),
    )
    return Page(text)


def _plan_round(fit: HeadFit) -> dict[str, float]:
    """What another review would find, and the interval's width after it."""
    rows, (low, high), done = fit.to_review(ROUND_SIZE), fit.noise.interval, fit.noise.verified
    quality, open_count = fit.label_quality[rows], max(np.sum(~fit.is_verified), 1)
    # A variance falls with the verified rows, and with the fraction that is left.
    shrinkage = np.sqrt(done / max(done + len(rows), 1) * (1 - len(rows) / open_count))
    error_count = round(float(np.sum(1 - quality[quality > 0])))
    return {
        "count": len(rows),
        "error_count": error_count,
        "interval_width": (high - low) * shrinkage,
    }


def _encode_given_labels(labels: Any, classes: Any, size: int) -> np.ndarray:
    if not isinstance(labels, Votes):
        return encode_labels(labels, classes)
    entries = parse_labels(labels.labels)
    if entries and not is_numbered(entries):
        labels = labels._replace(labels=entries.drop_names([-1]).reorder(classes).to_indices())
    return aggregate_votes(validate_votes(labels)[0], size, len(classes))


def _list_excluded_rows(fit: HeadFit) -> list[tuple[str, str, str, np.ndarray]]:
    outliers = "unlike any class, and so left out of the classifier."
    blank = "empty or unreadable, and so not checked."
    return [
        ("outliers", "Rows that belong to no class", outliers, fit.is_outlier & ~fit.is_blank),
        ("blank", "Rows that could not be read", blank, fit.is_blank),
    ]


def _list_model_names(fit: HeadFit) -> list[str]:
    """A directory goes by its last name, since the page may be forwarded."""
    encoders = [part.encoder for part in fit.encoding.embedded_fields] if fit.encoding else []
    return sorted({e.model if e.revision else Path(e.model).name for e in encoders})


@functools.cache
def load_template(name: str) -> Any:
    jinja2 = extras.require("jinja2", extra="plot")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("svdjax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": "{:.1%}".format,
        "whole": lambda fraction: "under 1%" if fraction < 0.005 else f"{fraction:.0%}",
        "number": "{:,}".format,
        "rows_": lambda count: "1 row is" if count == 1 else f"{count:,} rows are",
        "short": lambda text, most: f"{text[:most]}…" if len(text := str(text)) > most else text,
    }
    return environment.get_template(name)
