import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special

from svdjax import fit_head
from svdjax.cli import fit, predict, runtime

NAMES = np.array(["007", "=cmd", "None"])


def read(path):
    return pd.read_csv(path, dtype={"label": str, "suggested_label": str}, keep_default_na=False)


@pytest.fixture
def calls(monkeypatch):
    """What the command passes to `fit_head`, which then stops it."""
    observed = []

    def record(features, labels, **options):
        observed.append({"features": features, "labels": labels, **options})
        raise ValueError("Stopped.")

    monkeypatch.setattr(fit, "fit_head", record)
    return observed


def test_names_in_another_order_through_to_predictions(svdjax, data, monkeypatch):
    ids = [f"r{i}" for i in range(300)]
    table = pd.DataFrame(data.x, columns=[*"abcd"]).assign(id=ids)
    table.to_parquet("x.parquet")
    labels = pd.DataFrame({"id": ids, "label": NAMES[data.given], "text": [f"<{i}>" for i in ids]})
    labels.sample(frac=1, random_state=0).to_csv("y.csv", sep=";", index=False)
    summary = svdjax.json("fit x.parquet y.csv -o h.npz --issues i.csv --report r.html --show text")

    expected, head, issues = fit_head(data.x, data.given), np.load("h.npz"), read("i.csv")
    np.testing.assert_allclose(head["kernel"], expected.kernel, atol=1e-5)
    assert summary["class_names"] == head["class_names"].tolist() == NAMES.tolist()
    assert sorted(issues.row) == np.flatnonzero(data.given != data.truth).tolist()
    assert summary["issues"] == len(issues) and issues.label_quality.is_monotonic_increasing
    safe = np.array(["007", "'=cmd", "None"])
    assert issues.label.tolist() == safe[data.given[issues.row]].tolist()
    assert issues.suggested_label.tolist() == safe[data.truth[issues.row]].tolist()
    assert issues.text.tolist() == [f"<r{row}>" for row in issues.row]
    assert f"&lt;r{issues.row[0]}&gt;" in Path("r.html").read_text(encoding="utf-8")

    monkeypatch.setattr(predict, "BLOCK", 128)
    table[["d", "id", "b", "a", "c"]].assign(note="x").to_csv("new.csv")
    svdjax.text("predict h.npz new.csv -o p.csv --probabilities p.npy")
    assert read("p.csv").label.tolist() == safe[data.truth].tolist()
    assert read("p.csv").id.tolist() == ids
    softmax = scipy.special.softmax(data.x @ head["kernel"] + head["bias"][None], axis=1)
    np.testing.assert_allclose(np.load("p.npy"), softmax, atol=1e-5)
    table.drop(columns="b").to_csv("new.csv")
    assert "no column 'b'" in svdjax.error("predict h.npz new.csv -o q.csv")
    np.save("narrow.npy", data.x[:, :3])
    assert "3 columns; the head takes 4" in svdjax.error("predict h.npz narrow.npy -o q.csv")


def test_labels_that_count_from_one_come_back_so(svdjax, data):
    np.save("y.npy", data.given + 1.0)
    assert "Wrote h.npz." in svdjax.text("fit x.npy y.npy -o h.npz")
    svdjax.text("predict h.npz x.npy -o p.csv")
    assert read("p.csv").label.tolist() == [str(k + 1) for k in data.truth]
    Path("c.txt").write_text("a\nb\nc\n")
    assert "run from 1 to 3" in svdjax.error("fit x.npy y.npy --classes c.txt")


def test_the_list_marks_both_levels_and_can_be_any_length(svdjax, data):
    x = data.x + 2 * np.random.default_rng(1).standard_normal(data.x.shape, "f4")
    np.save("x.npy", x)
    expected = fit_head(x, data.given, linear=True)
    text = svdjax.text("fit x.npy y.npy --linear --issues all.csv")
    assert "lower bound" in text and "are suspect" in text
    listed = read("all.csv")
    assert listed.row.tolist() == expected.issues.ranked().tolist()
    assert listed.is_issue.sum() == expected.is_issue.sum() < listed.is_suspect.sum() == len(listed)
    svdjax.text("fit x.npy y.npy --linear --issues top.csv --top 200")
    assert len(read("top.csv")) == 200 and read("top.csv")[: len(listed)].equals(listed)
    assert "--issues" in svdjax.error("fit x.npy y.npy --top 5")


def test_groups_follow_their_labels_through_a_join(svdjax, data, calls):
    np.save("ids.npy", np.arange(300)[::-1])
    pd.DataFrame({"id": range(300), "y": data.given, "site": data.truth}).to_csv(
        "y.csv", index=False
    )
    svdjax.error("fit x.npy y.csv:y --ids ids.npy --groups site")
    assert calls[0]["groups"].tolist() == data.truth[::-1].astype(str).tolist()


def test_an_array_is_not_its_own_labels(svdjax, data):
    assert "Give the labels" in svdjax.error("fit x.npy")


def test_labels_in_another_row_order_write_nothing(svdjax, data):
    np.save("y.npy", np.sort(data.given))
    assert "rows line up" in svdjax.error("fit x.npy y.npy -o h.npz --issues i.csv")


def test_options_reach_the_library_and_large_features_stay_mapped(svdjax, data, calls, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_LOADED_BYTES", 100)
    np.save("w.npy", np.arange(300.0))
    np.save("ids.npy", np.arange(300)[::-1])
    pd.DataFrame({"id": range(300), "y": data.given}).to_csv("y.csv", index=False)
    Path("prior.csv").write_text("class,share\n2,5\n0,1\n1,3\n")
    svdjax.error("fit x.npy y.npy --weights w.npy --class-prior prior.csv")
    svdjax.error("fit x.npy y.csv --ids ids.npy --class-prior uniform")
    assert all(isinstance(call["features"], np.memmap) for call in calls)
    assert calls[0]["class_prior"].tolist() == [1, 3, 5]
    assert calls[0]["sample_weights"].tolist() == list(range(300))
    assert calls[1]["labels"].tolist() == data.given[::-1].tolist()
    assert calls[1]["class_prior"] == "uniform"


@pytest.mark.parametrize(
    "options, cause",
    [
        ("y.npy -o old.npz", "old.npz exists"),
        ("y.npy -o head.pkl", "must end in .npz"),
        ("y.npy -o absent/h.npz", "directory absent for h.npz does not exist"),
        ("y.csv:y --issues ./y.csv --overwrite", "would change the input y.csv"),
        ("y.npy --issues same.csv --report ./same.csv", "overwrite each other"),
        ("y.npy --report r.html", "'plot' extra"),
        ("y.csv", "300 rows, but y.csv has 2"),
        ("absent.npy", "absent.npy does not exist"),
        ("y.npy --show text", "not a table"),
        ("y.npy --id name", "--ids"),
    ],
)
def test_faults_are_found_before_the_work(svdjax, data, calls, monkeypatch, options, cause):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    Path("old.npz").write_text("mine")
    Path("y.csv").write_text("y\na\nb\n")
    assert cause in svdjax.error(f"fit x.npy {options}")
    assert not calls
