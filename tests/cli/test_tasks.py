from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from svdjax import fit_regression
from tests.fit.test_tasks import TAGS, draw_tags, draw_targets


def join_tags(matrix, empty=""):
    return ["|".join(TAGS[row]) or empty for row in matrix]


def test_tags_from_a_table_through_a_review_to_predictions(svdjax):
    x, given, truth = draw_tags()
    table = pd.DataFrame(x).add_prefix("f")
    table.assign(label=join_tags(given)).to_csv("t.csv", index=False)
    assert "--task multilabel" in svdjax.error("fit t.csv --separator |")
    svdjax.text("fit t.csv --task multilabel --review r.csv --issues i.csv --report r.html")
    issues = pd.read_csv("i.csv").query("is_issue")
    assert np.mean((given != truth).any(axis=1)[issues.row]) > 0.95
    assert "may be missing" in Path("r.html").read_text("utf-8")

    review = pd.read_csv("r.csv")
    review.assign(true_label=join_tags(truth[review.row], "none of these")).to_csv(
        "r.csv", index=False
    )
    result = svdjax.json("fit t.csv --task multilabel --verified r.csv --relabelled o.csv -o h.npz")
    svdjax.text("predict h.npz t.csv -o p.csv")
    expected = join_tags(truth, "none of these")
    assert result["verified"] == 50
    assert np.mean(pd.read_csv("o.csv").cleaned_label == expected) > 0.98
    assert np.mean(pd.read_csv("p.csv").label == expected) > 0.97


@pytest.mark.parametrize("columns", ["y", "y,z"])
def test_targets_from_a_table_through_a_review_to_predictions(svdjax, columns):
    x, y, signal = draw_targets()
    table = pd.DataFrame(x).add_prefix("f").assign(y=y + 9 * (np.arange(600) < 30), z=-y)
    table.loc[40, "y"] = np.nan
    table.to_csv("t.csv", index=False)
    command = f"fit t.csv:f* t.csv:{columns} --task regression"
    expected = fit_regression(x, table[columns.split(",")]).is_issue.sum()
    assert svdjax.json(f"{command} --review r.csv --issues i.csv")["issues"] == expected
    assert set(pd.read_csv("i.csv").row[:30]) == set(range(30))

    review = pd.read_csv("r.csv")
    answers = [f"{y[row]}" + f"|{-y[row]}" * (columns != "y") for row in review.row]
    review.assign(true_label=answers).to_csv("r.csv", index=False)
    assert svdjax.json(f"{command} --verified r.csv -o h.npz")["verified"] == 50
    svdjax.text("predict h.npz t.csv -o p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").predicted_y, signal, atol=0.2)
    assert "--votes does not apply" in svdjax.error(f"{command} --votes")
    assert "regression" in svdjax.error("fit t.csv:f* t.csv:y")
