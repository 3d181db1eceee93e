"""The review loop, votes and probabilities through files, as a spreadsheet leaves them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

NAMES = np.array(["owl", "cat", "dog"])
FIT = "fit x.npy t.csv:label --linear"


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def table(data):
    rows = {"id": [f"{7 * k:05}" for k in range(300)], "text": [f"=row {k}" for k in range(300)]}
    table = pd.DataFrame(rows | {"label": NAMES[data.given], "truth": NAMES[data.truth]})
    table.to_csv("t.csv", index=False)
    return table


def fill_answers(path, table, count):
    """Sorted, partly filled in and cut short, with the ids' zeros lost and other letter case."""
    review = read(path).sort_values("label")[:count]
    review["true_label"] = table.truth[review.row.astype(int)].str.title().to_numpy()
    review.iloc[-1, -2] = ""
    review.assign(id=review.id.astype(int)).to_csv(path, index=False, sep=";", encoding="utf-8-sig")
    return review.row.astype(int).tolist()[:-1]


def test_two_rounds_to_a_relabelled_table(svdjax, table):
    svdjax.text(f"{FIT} --review one.csv")
    review = read("one.csv")
    assert list(review) == [
        "row",
        "id",
        "text",
        "label",
        "alternative_label",
        "true_label",
        "fingerprint",
    ]
    assert review.text.tolist() == [f"'=row {row}" for row in review.row] and len(review) == 50
    first = fill_answers("one.csv", table, 21)
    assert "holds answers" in svdjax.error(f"{FIT} --review one.csv --overwrite")
    assert "holds answers" in svdjax.error(f"{FIT} --issues one.csv --overwrite")
    svdjax.text(f"{FIT} --verified one.csv --review two.csv --review-rows 11")
    second = fill_answers("two.csv", table, 11)
    result = svdjax.json(f"{FIT} --verified one.csv two.csv --relabelled out.csv --report r.html")
    assert (
        result["verified"] == 30 and result["noise_interval"][0] < 0.2 < result["noise_interval"][1]
    )
    out = read("out.csv")
    pd.testing.assert_frame_equal(out[["id", "label", "truth"]], table[["id", "label", "truth"]])
    assert np.mean(out.cleaned_label == table.truth) > 0.99
    assert np.flatnonzero(out.is_verified == "True").tolist() == sorted(first + second)
    assert "Going by the 30 rows" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "lines, message",
    [
        (
            "id,true_label\n00007,cat\n\n00014,dgo",
            "data row 2 of a.csv, 'dgo' is not a class. Is it 'dog'",
        ),
        (
            "id,true_label\n00007,cat\n7,dog",
            "'cat' in data row 1 of a.csv, but 'dog' in data row 2",
        ),
        ("id,true_label\n00008,cat", "data row 1 of a.csv, no rows have the id '00008'"),
        ("row,true_label\n300,cat", "data row 1 of a.csv is for row '300'"),
        ("row,label,true_label\n1,fox,cat", "must keep its order"),
        ("id,true_label\n00007,", "No answer is filled in"),
    ],
)
def test_a_bad_answer_names_its_line(svdjax, table, lines, message):
    Path("a.csv").write_text(lines + "\n")
    assert message in svdjax.error(f"{FIT} --verified a.csv")


def test_votes_as_columns_or_as_lines(svdjax, data):
    rng = np.random.default_rng(0)
    skills = {"ann": 0.9, "bob": 0.7, "cy": 0.4}
    votes = {
        k: np.where(rng.random(300) < s, data.truth, (data.truth + 1) % 3)
        for k, s in skills.items()
    }
    wide = pd.DataFrame({name: NAMES[labels] for name, labels in votes.items()})
    wide = wide.mask(rng.random((300, 3)) < 0.3).rename_axis("id")
    wide.to_csv("wide.csv")
    long = wide.reset_index().melt("id", var_name="annotator", value_name="label").dropna()
    long.sample(frac=1, random_state=0).to_csv("long.csv", index=False)
    results = [
        svdjax.json(f"fit x.npy {source} --linear --relabelled {k}.csv --review r{k}.csv")
        for k, source in enumerate(["wide.csv:ann,bob,cy", "long.csv"])
    ]
    assert results[0]["annotators"] == results[1]["annotators"]
    for row in results[0]["annotators"]:
        assert row["accuracy"] == pytest.approx(skills[row["annotator"]], abs=0.07)
    for name in "0.csv", "1.csv":
        assert np.mean(read(name).cleaned_label == NAMES[data.truth]) > 0.97


def test_columns_of_0_and_1_need_to_be_called_votes(svdjax, data):
    flips = np.random.default_rng(0).random((300, 3)) < 0.15
    pd.DataFrame(1 * ((data.truth == 0)[:, None] ^ flips), columns=list("abc")).to_csv(
        "v.csv", index=False
    )
    assert "pass --votes" in svdjax.error("fit x.npy v.csv:a,b,c")
    assert svdjax.json("fit x.npy v.csv:a,b,c --votes --linear")["class_names"] == ["0", "1"]


def test_probabilities_alone_by_their_columns_names(svdjax, data, table):
    p = np.exp(data.x[:, :3]) / np.exp(data.x[:, :3]).sum(axis=1, keepdims=True)
    pd.DataFrame(p, columns=[f"p_{name}" for name in NAMES]).to_csv("p.csv", index=False)
    svdjax.text("fit - t.csv:label --probabilities p.csv --issues i.csv -o h.npz")
    svdjax.text("predict h.npz p.csv -o new.csv")
    assert np.mean(read("new.csv").label == table.truth) > 0.99
    assert sorted(pd.read_csv("i.csv").query("is_issue").row) == list(range(0, 300, 5))


def write_answers(path, rows, answers):
    pd.DataFrame({"row": rows, "true_label": answers}).to_csv(path, index=False)


def test_reviewers_vote_and_may_reject_a_row_or_add_a_class(svdjax, table):
    rows, truth = list(range(40)), table.truth[:40].tolist()
    other = {"owl": "cat", "cat": "dog", "dog": "owl"}
    assert table.label[1] == truth[1] and table.label[2] == truth[2]
    write_answers("a.csv", rows, [other[truth[0]], other[truth[1]], other[truth[2]], *truth[3:]])
    write_answers("b.csv", [0, 1, 2, 50], [*truth[:2], other[other[truth[2]]], "None of these"])
    write_answers("c.csv", [0, 51, 52], [truth[0], "new: fox", "Fox"])
    result = svdjax.json(f"{FIT} --verified a.csv b.csv c.csv --relabelled out.csv")
    out = read("out.csv")
    assert result["class_names"] == ["cat", "dog", "owl", "fox"]
    assert out.cleaned_label[[0, 1, 50, 51, 52]].tolist() == [*truth[:2], "", "fox", "fox"]
    assert out.is_verified[[0, 1, 2, 50]].tolist() == ["True", "True", "False", "True"]


def test_corrections_alone_change_no_other_row(svdjax, data, table):
    svdjax.text(f"{FIT} --relabelled before.csv")
    is_wrong = (data.given != data.truth)[:100]
    write_answers("a.csv", range(100), table.truth[:100].where(is_wrong))
    assert svdjax.json(f"{FIT} --verified a.csv --relabelled after.csv")["noise_interval"][1] == 1
    before, after = read("before.csv"), read("after.csv")
    pd.testing.assert_frame_equal(before[100:], after[100:])
    assert (after.cleaned_label == table.truth)[:100][is_wrong].all()
    write_answers("a.csv", range(100), table.truth[:100].where(is_wrong | (np.arange(100) == 1)))
    assert "A blank is no answer" in svdjax.error(f"{FIT} --verified a.csv")


def test_votes_need_no_features(svdjax, data):
    rng = np.random.default_rng(0)
    votes = np.where(
        rng.random((300, 5)) < 0.8, data.truth[:, None], rng.integers(3, size=(300, 5))
    )
    wide = pd.DataFrame(NAMES[votes], columns=list("abcde")).rename_axis("id")
    wide.to_csv("wide.csv")
    wide.reset_index().melt("id", var_name="annotator", value_name="label").to_csv(
        "long.csv", index=False
    )
    observed = np.mean(votes[:, :, None] != votes[:, None, :]) * 5 / 4
    expected = np.mean(votes.reshape(-1, 1) != votes.ravel()) * 1500 / 1499
    for source in "wide.csv:a,b,c,d,e", "long.csv":
        result = svdjax.json(f"fit - {source} --relabelled out.csv --report r.html --overwrite")
        assert result["krippendorff_alpha"] == pytest.approx(1 - observed / expected)
        out = read("out.csv")
        assert np.mean(out.cleaned_label == NAMES[data.truth[out.id.astype(int)]]) > 0.97
