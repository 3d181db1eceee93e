"""The page's figures."""

import base64
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from svdjax import extras, plot
from svdjax.core.subspace import compare_weights
from svdjax.fit.label_issues import LabelIssues
from svdjax.fit.result import HeadFit
from svdjax.repairs.report import AS_TRAINED, RepairReport

MAX_BARS = 100


class EncodedFigure(NamedTuple):
    """A figure for the page."""

    caption: str
    png: str  # In base 64.


def _encode_figure(caption: str, draw: Callable[[Any], object]) -> EncodedFigure:
    new_figure = extras.require("matplotlib.figure", extra="plot").Figure
    figure, image = new_figure(figsize=(5.5, 4), layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return EncodedFigure(caption, base64.b64encode(image.getvalue()).decode())


class Bars(NamedTuple):
    """A bar chart that the page's styles draw, which spares a fit the import of Matplotlib."""

    caption: str
    heights: list[list[float]]  # Of each bar's parts, as fractions of the tallest bar.
    ends: tuple[str, str]  # What stands under the first bar and the last.
    top: str  # What the tallest one stands for.


def plot_label_qualities(issues: LabelIssues) -> Bars:
    """A histogram of the label quality."""
    quality, flagged, suspect = issues.label_quality, issues.is_issue, issues.is_suspect
    parts = flagged, suspect & ~flagged, ~suspect & (quality > 0)
    counts = np.array([np.histogram(quality[part], 20, (0, 1))[0] for part in parts]).T
    caption = (
        "Rows by the probability that their label is correct. Red ones are strong suspects, and "
        "yellow ones the other suspects."
    )
    top = max(counts.sum(axis=1).max(), 1)
    return Bars(caption, (counts / top).tolist(), ("0%", "100%"), f"{top:,} rows")


def plot_spectrum(fit: HeadFit) -> Bars:
    """Of the linear head, without the one direction that a softmax ignores."""
    values = np.linalg.svdvals(fit.kernel)[: len(fit.bias) - 1][:MAX_BARS]
    caption = f"The linear head's leading singular values, at a penalty of {fit.penalty:.3g}."
    heights = [[0, 0, value] for value in (values / max(values[0], 1e-30)).tolist()]
    return Bars(caption, heights, ("1", str(len(values))), f"{values[0]:.3g}")


def plot_repair(report: RepairReport, kernels: tuple[Any, Any] | None) -> list[EncodedFigure]:
    """How the head was chosen, and how it changed."""
    return _plot_by_rank(report) + (
        [] if kernels is None else _plot_change(*kernels, report.changed)
    )


def _plot_by_rank(report: RepairReport) -> list[EncodedFigure]:
    curves = {t.name: list(t.scores.values()) for t in report.trials if "rank 0" in t.scores}
    levels: Any = {AS_TRAINED: report.agreement_before, report.chosen: report.agreement_after}

    def draw(ax: Any) -> None:
        ranks = np.arange(max(map(len, curves.values())))
        plot.rank_scores(curves, ranks=ranks, levels=levels, ylabel="validation agreement", ax=ax)

    caption = "LIP and truncation at every rank, beside the model as trained and as returned."
    return [_encode_figure(caption, draw)] if curves else []


def _plot_change(before: Any, after: Any, changed: bool) -> list[EncodedFigure]:
    old, new, grid, chance = compare_weights(before, after)
    spectra = {AS_TRAINED: old} | ({"repaired": new} if changed else {})
    figures = [_encode_figure("The head's spectrum.", lambda ax: plot.spectra(spectra, ax=ax))]
    if changed:
        caption = (
            "How far the leading i directions of the head as trained and the leading j of the "
            "repaired one span the same classes. Unrelated heads would follow the red lines."
        )
        figures.append(_encode_figure(caption, lambda ax: plot.similarity(grid, chance, ax=ax)))
    return figures
