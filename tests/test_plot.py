import io
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from svdjax import plot

AWKWARD = [r"$\nosuchcommand$", "_hidden", "$5 to $10"]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def render_axes(ax):
    """The legend's names, after drawing, which is when bad mathtext would raise."""
    ax.figure.savefig(io.BytesIO(), dpi=20)
    return [text.get_text() for text in ax.get_legend().get_texts()] if ax.get_legend() else []


def test_spectra_count_from_one_and_keep_their_names(ax):
    plot.spectra({name: [3.0, 2.0, index] for index, name in enumerate(AWKWARD)}, ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[1, 3], [2, 2], [3, 1]])
    assert render_axes(ax) == AWKWARD


def test_similarity_puts_i_on_the_rows_and_draws_the_chance_level(ax):
    i, j = np.indices((6, 8)) + 1
    grid = np.random.default_rng(0).uniform(size=i.shape)
    plot.similarity(grid, np.maximum(i, j) / 8, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), grid)
    assert ax.images[0].get_clim() == (0, 1)
    assert ax.get_ylim() == (0.5, 6.5)
    np.testing.assert_allclose(ax.collections[0].get_paths()[1].vertices.max(axis=1), 4)


def test_rank_scores_draw_curves_and_levels(ax):
    plot.rank_scores({"LIP": [1, 5, 4]}, ranks=[0, 1, 2], levels={"as trained": 4.5}, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0, 1], [1, 5], [2, 4]])
    assert list(ax.lines[1].get_ydata()) == [4.5, 4.5]
    assert render_axes(ax) == ["LIP", "as trained"]


def test_rank_scores_draw_the_spread_over_seeds(ax):
    plot.rank_scores({"LIP": [[1, 4], [2, 6], [3, 8]]}, levels={"as trained": [2, 5, 8]}, ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[2, 6], [5, 5]]
    corners = set(map(tuple, ax.collections[0].get_paths()[0].vertices))
    assert corners == {(1, 1), (1, 3), (2, 4), (2, 8)}
    assert (ax.patches[0].get_y(), ax.patches[0].get_height()) == (2, 6)


def test_bounds_say_when_one_is_infinite(ax):
    plot.bounds([0.1, 0.2], [0.2, 0.4], {"a": [0.5, 9], "b": [np.inf] * 2}, vacuous=1, ax=ax)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert render_axes(ax) == ["a", "b (infinite)", "actual", "vacuous"]


def test_confusions_hide_the_diagonal_and_draw_names_as_written(ax):
    matrix = np.array([[0.6, 0.4, 0], [0, 1, 0], [0.1, 0, 0.9]])
    render_axes(plot.confusions(matrix, AWKWARD, ax=ax))
    assert ax.images[0].get_array().tolist() == [[None, 0.4, 0], [0, None, 0], [0.1, 0, None]]
    assert [label.get_text() for label in ax.get_yticklabels()] == AWKWARD


def test_of_many_classes_the_most_confused_are_shown(ax):
    matrix = np.eye(200)
    matrix[150, [150, 180]] = 0.5
    names = [label.get_text() for label in plot.confusions(matrix, ax=ax).get_xticklabels()]
    assert len(names) == 30 and names[-2:] == ["150", "180"]


def test_without_axes_a_figure_is_made():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure = plot.spectra({"clean": [2, 1]}).figure
    assert figure is pyplot.gcf()
    pyplot.close(figure)


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda ax: plot.spectra({"clean": np.eye(2)}, ax=ax), "'clean' must be a non-empty 1-D"),
        (lambda ax: plot.similarity(np.eye(2), np.eye(3), ax=ax), "the grid's shape"),
        (lambda ax: plot.confusions(np.eye(2), ["one"], ax=ax), "c = 1 classes"),
    ],
)
def test_wrong_shapes_are_named(ax, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(ax)


def test_importing_the_module_does_not_load_matplotlib():
    code = "import sys, svdjax.plot; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
