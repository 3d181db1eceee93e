"""`svdjax inspect`."""

from argparse import Namespace
from typing import Any

import numpy as np

from svdjax import extras, files, plot
from svdjax.arrays import checks
from svdjax.cli import findings, runtime
from svdjax.core.subspace import Comparison
from svdjax.files.outputs import write_atomically
from svdjax.inputs.strings import format_values
from svdjax.trees.edit import compare_layers, layer_spectra
from svdjax.trees.layers import find_layer, list_layers, skipped_leaves

MAX_PLOTTED_LAYERS = 12


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Describes each layer of one checkpoint, or compares those of two."""
    outputs = findings.check_outputs(arguments)
    new_figure = arguments.figure and extras.require("matplotlib.figure", extra="plot").Figure
    if arguments.rank is not None:
        if not arguments.other:
            raise ValueError("--rank is for comparing two checkpoints, but only one is given.")
        checks.validate_integer(arguments.rank, "--rank", 1, checks.MAX_CLASSES)
    runtime.use_compilation_cache()
    actual, skipped = _split_layers(arguments.checkpoint, arguments.layer)
    reference = _split_layers(arguments.other, arguments.layer)[0] if arguments.other else None
    if reference and (differing := sorted(actual.keys() ^ reference.keys())):
        raise ValueError(
            f"Only one checkpoint has {format_values(differing)}. Pick one with --layer."
        )
    if arguments.figure and len(actual) > (1 if reference else MAX_PLOTTED_LAYERS):
        raise ValueError(f"{len(actual)} layers are too many to draw. Pick one with --layer.")

    rows, layers, comparison = [], {}, None
    with runtime.create_progress_bar("Decomposing", "layers", len(actual)) as advance:
        for path, tree in actual.items():
            if reference:
                (comparison,) = compare_layers(tree, reference[path]).values()
                row, layers[path] = _compare_layer(comparison, arguments.rank)
            else:
                row, layers[path] = _describe_layer(*layer_spectra(tree).values())
            (layer,) = list_layers(tree)
            layers[path] |= {"inputs": layer.inputs, "outputs": layer.outputs}
            rows.append({"layer": path or "(top)", "in": layer.inputs, "out": layer.outputs, **row})
            advance()
    if new_figure:
        figure = new_figure(figsize=(11 if comparison else 6, 4), layout="constrained")
        _draw(figure, layers, comparison)
        with write_atomically(
            arguments.figure, findings.FIGURE_SUFFIXES, overwrite=arguments.overwrite
        ) as partial:
            figure.savefig(partial, dpi=150)
    text = "\n".join(
        [_format_table(rows), *(f"Skipped {path}: {reason}." for path, reason in skipped.items())]
    )
    return findings.with_outputs(text, {"layers": layers, "skipped": skipped}, outputs)


def _split_layers(path: str, only: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Each layer as a tree of its own, to be worked through one at a time; and the rest."""
    params = files.read_checkpoint(path).params
    layers = list_layers(params) if only is None else [find_layer(params, only)]
    if not layers:
        raise ValueError(
            f"{path} has no kernel, w or weight of two or more axes: {format_values(params)}."
        )
    trees = {layer.path: {"layer": {"kernel": layer.kernel(params)}} for layer in layers}
    return trees, skipped_leaves(params) if only is None else {}


def _describe_layer(values: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    spectrum = np.asarray(values, np.float64)
    energy = np.cumsum(spectrum**2)
    rank = int(np.searchsorted(energy, 0.9 * energy[-1])) + 1
    marks = {"largest": spectrum[0], "median": np.median(spectrum), "smallest": spectrum[-1]}
    row = {name: f"{value:.3g}" for name, value in marks.items()} | {"rank for 90%": rank}
    return row, {"spectrum": spectrum.tolist(), "rank_for_90_percent": rank}


def _compare_layer(
    comparison: Comparison, rank: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    actual, reference, grid, chance = map(np.asarray, comparison)
    k = min(rank or int(np.clip(min(grid.shape) // 2, 1, 10)), *grid.shape)
    row = {"largest": f"{actual[0]:.3g}", "other's": f"{reference[0]:.3g}", "k": k}
    row |= {"phi(k, k)": f"{grid[k - 1, k - 1]:.3f}", "chance": f"{chance[k - 1, k - 1]:.3f}"}
    data = {"spectrum": actual, "other_spectrum": reference}
    data |= {"similarity": grid.diagonal(), "chance": chance.diagonal()}
    return row, {name: values.tolist() for name, values in data.items()}


def _draw(figure: Any, layers: dict[str, Any], comparison: Comparison | None) -> None:
    if comparison is None:
        spectra = {path or "(top)": layer["spectrum"] for path, layer in layers.items()}
        plot.spectra(spectra, ax=figure.subplots())
        return
    left, right = figure.subplots(1, 2)
    plot.spectra({"first": comparison.spectrum, "second": comparison.other_spectrum}, ax=left)
    plot.similarity(comparison.grid, comparison.chance, ax=right)


def _format_table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    )
