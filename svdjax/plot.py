"""Figures of spectra, subspaces, ranks, bounds and confusions. Needs the "plot" extra.

Each function takes plain arrays, draws on `ax` or on a new pyplot figure, and returns the axes.
Names are drawn as they are written, never as mathtext.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from svdjax import extras

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["bounds", "confusions", "rank_scores", "similarity", "spectra"]

_CHANCE_LINES = (0.25, 0.5, 0.75)
_MAX_NAMED_CLASSES = 30


def _validate_array(values: ArrayLike, name: str, dimensions: int) -> np.ndarray:
    array = np.asarray(values, np.float64)
    if array.ndim != dimensions or array.size == 0:
        raise ValueError(f"{name} must be a non-empty {dimensions}-D array, got {array.shape}.")
    return array


def _get_axes(ax: "Axes | None", xlabel: str, ylabel: str) -> "Axes":
    if ax is None:
        pyplot = extras.require("matplotlib.pyplot", extra="plot")
        ax = pyplot.subplots(figsize=(5.5, 4), layout="constrained")[1]
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    return ax


def _add_legend(ax: "Axes", lines: Sequence[tuple[Any, Any]]) -> None:
    """Names each line. Matplotlib's own lookup would drop a name that starts with "_"."""
    legend = ax.legend([line for _, line in lines], ["name"] * len(lines), fontsize="small")
    for text, (name, _) in zip(legend.get_texts(), lines, strict=True):
        text.set(text=str(name), parse_math=False)


def _use_integer_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def spectra(values: Mapping[str, ArrayLike], *, ax: "Axes | None" = None) -> "Axes":
    """Draws singular values against their index, from dark to light in the order given.

    Args:
        values: A descending spectrum for each name, such as {"clean": s, "p = 0.1": s_noisy}.
        ax: The axes to draw on.
    """
    ax = _get_axes(ax, "index", "singular value")
    colours = extras.require("matplotlib", extra="plot").colormaps["viridis"]
    lines = []
    for shade, (name, given) in zip(np.linspace(0, 0.9, len(values)), values.items(), strict=True):
        spectrum = _validate_array(given, f"The spectrum {name!r}", 1)
        (line,) = ax.plot(1 + np.arange(len(spectrum)), spectrum, color=colours(shade))
        lines.append((name, line))
    ax.set_ylim(bottom=0)
    _use_integer_ticks(ax.xaxis)
    _add_legend(ax, lines)
    return ax


def similarity(
    grid: ArrayLike, chance: ArrayLike, *, colorbar: bool = True, ax: "Axes | None" = None
) -> "Axes":
    """Draws phi(i, j) as a heat map, with the chance level as labelled contour lines.

    Args:
        grid: phi[i - 1, j - 1], shape [k, k'].
        chance: What unrelated subspaces would score, in the same shape.
        colorbar: Whether to add the colour scale, which always runs from 0 to 1.
        ax: The axes to draw on.
    """
    phi, level = _validate_array(grid, "grid", 2), _validate_array(chance, "chance", 2)
    if phi.shape != level.shape:
        raise ValueError(f"chance must have the grid's shape {phi.shape}, got {level.shape}.")
    ax = _get_axes(ax, "j, directions of the second head", "i, directions of the first head")
    rows, columns = phi.shape
    extent = (0.5, columns + 0.5, 0.5, rows + 0.5)
    image = ax.imshow(phi, vmin=0, vmax=1, origin="lower", extent=extent, aspect="auto")
    if min(phi.shape) > 1:
        j, i = np.arange(1, columns + 1), np.arange(1, rows + 1)
        contours = ax.contour(j, i, level, _CHANCE_LINES, colors="crimson", linewidths=0.8)
        for value, path in zip(_CHANCE_LINES, contours.get_paths(), strict=True):
            if len(points := np.asarray(path.vertices)):
                x, y = points[points[:, 0].argmin()]
                ax.text(x, y, f" chance {value}", color="crimson", fontsize="small", va="bottom")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="subspace similarity phi")
    _use_integer_ticks(ax.xaxis, ax.yaxis)
    return ax


def _compute_band(runs: np.ndarray) -> tuple[Any, Any]:
    mean, deviation = runs.mean(axis=0), runs.std(axis=0, ddof=1)
    return mean - deviation, mean + deviation


def rank_scores(
    scores: Mapping[str, ArrayLike],
    *,
    ranks: ArrayLike | None = None,
    levels: Mapping[str, ArrayLike] | None = None,
    ylabel: str = "score",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws scores against the kept rank.

    Args:
        scores: For each method, such as "LIP" or "truncation", a score at every rank, shape [k].
            Several runs [seeds, k] are drawn as their mean, in a band of one standard deviation.
        ranks: The ranks, shape [k]; by default 1 to k.
        levels: Scores that do not depend on the rank, such as the model as trained: a number, or
            one for each seed.
        ylabel: What is scored.
        ax: The axes to draw on.
    """
    ax = _get_axes(ax, "kept rank", ylabel)
    lines: list[tuple[str, Any]] = []
    for name, given in scores.items():
        runs = _validate_array(np.atleast_2d(given), f"The scores of {name!r}", 2)
        x = 1 + np.arange(runs.shape[1]) if ranks is None else _validate_array(ranks, "ranks", 1)
        colour = f"C{len(lines)}"
        lines.append((name, ax.plot(x, runs.mean(axis=0), color=colour)[0]))
        if len(runs) > 1:
            ax.fill_between(x, *_compute_band(runs), color=colour, alpha=0.2, linewidth=0)
    for name, given in (levels or {}).items():
        runs = _validate_array(np.atleast_1d(given), f"The level {name!r}", 1)
        colour = f"C{len(lines)}"
        lines.append((name, ax.axhline(runs.mean(), color=colour, linestyle="--", linewidth=1)))
        if len(runs) > 1:
            ax.axhspan(*_compute_band(runs), color=colour, alpha=0.1, linewidth=0)
    _use_integer_ticks(ax.xaxis)
    _add_legend(ax, lines)
    return ax


def bounds(
    x: ArrayLike,
    actual: ArrayLike,
    limits: Mapping[str, ArrayLike],
    *,
    xlabel: str = "p",
    ylabel: str = "size of the change",
    vacuous: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws a measured quantity under its bounds, on logarithmic axes.

    Args:
        x: The positive setting that was swept, shape [m].
        actual: The measured values, shape [m].
        limits: The values of each bound, shape [m]. An infinite one leaves a gap.
        xlabel: The setting's name.
        ylabel: The quantity's name.
        vacuous: Shades the region from this value up, where a bound is vacuous: 1 for a sine.
        ax: The axes to draw on.
    """
    ax = _get_axes(ax, xlabel, ylabel)
    swept = _validate_array(x, "x", 1)
    lines: list[tuple[str, Any]] = []
    for name, given in limits.items():
        limit = _validate_array(given, f"The bound {name!r}", 1)
        label = name if np.isfinite(limit).any() else f"{name} (infinite)"
        lines.append((label, ax.loglog(swept, limit, marker=".")[0]))
    (points,) = ax.loglog(swept, _validate_array(actual, "actual", 1), "ko", fillstyle="none")
    lines.append(("actual", points))
    if vacuous is not None:
        top = max(ax.get_ylim()[1], 2 * vacuous)
        lines.append(("vacuous", ax.axhspan(vacuous, top, color="0.92", zorder=0)))
        ax.set_ylim(top=top)
    _add_legend(ax, lines)
    return ax


def confusions(
    matrix: ArrayLike, class_names: Sequence[Any] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draws how often each true class gets each wrong label. The diagonal is left blank.

    Args:
        matrix: P(given label | true class), a row for each true class, shape [c, c].
        class_names: c names. Of more than 30 classes, the 30 in the largest confusions are shown.
        ax: The axes to draw on.
    """
    rates = _validate_array(matrix, "matrix", 2)
    names = range(len(rates)) if class_names is None else list(class_names)
    if rates.shape != (len(names), len(names)):
        raise ValueError(f"matrix must be [c, c] for c = {len(names)} classes, got {rates.shape}.")
    wrong = np.where(np.eye(len(rates), dtype=bool), 0, rates)
    largest = np.maximum(wrong.max(axis=0), wrong.max(axis=1))
    displayed = np.sort(np.argsort(-largest, kind="stable")[:_MAX_NAMED_CLASSES])
    part = (
        f" (the {len(displayed)} most confused of {len(rates)})"
        if len(displayed) < len(rates)
        else ""
    )
    ax = _get_axes(ax, f"given label{part}", "true class")
    cells = np.ma.masked_array(
        wrong[np.ix_(displayed, displayed)], np.eye(len(displayed), dtype=bool)
    )
    image = ax.imshow(cells, cmap="Reds", aspect="auto", vmin=0, vmax=max(wrong.max(), 0.01))
    ax.figure.colorbar(image, ax=ax, label="fraction of the true class")
    labels = [str(names[index]) for index in displayed]
    labels = [label if len(label) <= 24 else f"{label[:11]}…{label[-12:]}" for label in labels]
    style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if len(displayed) <= 15 else 6}
    ax.set_xticks(range(len(displayed)), labels, rotation=90, **style)
    ax.set_yticks(range(len(displayed)), labels, **style)
    return ax
