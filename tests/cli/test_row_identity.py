"""Answers and outputs stay with their rows, and nothing that a user typed is lost."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from svdjax import files
from svdjax.cli import main
from svdjax.files import fingerprints

NAMES = np.array(["+1", "-x", "@owl"])
FIT = "fit t.csv:f* t.csv:label --linear"


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_answers(features="t.csv:f*", labels="t.csv:label"):
    rows = files.read_examples(features, labels)
    return files.read_verified(["r.csv"], rows, NAMES.tolist())


@pytest.fixture
def table(svdjax, data):
    """Sorted by label, so that the labels cannot show a shift. `answer` is what r.csv holds."""
    table = (
        pd.DataFrame(data.x.astype(float).round(4))
        .add_prefix("f")
        .assign(label=NAMES[data.given], answer=data.truth)
    )
    table = table.assign(text=[f"- note {k}" for k in range(300)]).sort_values(
        "label", ignore_index=True
    )
    table.drop(columns="answer").to_csv("t.csv", index=False)
    svdjax.text(f"{FIT} --review r.csv")
    review = read("r.csv")
    review.assign(true_label=NAMES[table.answer[review.row.astype(int)]]).to_csv(
        "r.csv", index=False
    )
    return table.assign(answer=table.answer.where(table.index.isin(review.row.astype(int)), -1))


@pytest.mark.filterwarnings("ignore:.*no longer in the data")
@pytest.mark.parametrize("name", ["new.csv", "new.parquet", "new.xlsx"])
def test_answers_follow_rows_that_are_shuffled_deleted_and_renumbered(table, name):
    changed = table.sample(250, random_state=0)[table.columns[::-1]].assign(id=range(250))
    write = {"csv": changed.to_csv, "parquet": changed.to_parquet, "xlsx": changed.to_excel}
    write[name.partition(".")[2]](name, index=False)
    assert read_answers(f"{name}:f*", f"{name}:label").tolist() == changed.answer.tolist()


def test_an_answer_for_a_deleted_row_is_reported(table):
    table.drop(index=table.answer.idxmax()).to_csv("t.csv", index=False)
    with pytest.warns(match="1 answers are for rows that are no longer"):
        assert (read_answers() >= 0).sum() == 49


def test_with_other_features_the_order_must_be_the_same(table):
    assert read_answers("t.csv:f0,f1").tolist() == table.answer.tolist()
    read("r.csv").drop(columns="text").to_csv("r.csv", index=False)
    assert read_answers("t.csv:f0,f1").tolist() == table.answer.tolist()
    pd.concat([table[1:], table[-1:]]).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match="order of the labels"):
        read_answers("t.csv:f0,f1")


def test_a_review_without_fingerprints_is_checked_against_its_text(table):
    """Such files exist, and their `row` does not count empty rows."""
    read("r.csv").drop(columns="fingerprint").to_csv("r.csv", index=False)
    table.reindex([0, -1, *range(1, 300)]).to_csv("t.csv", index=False)
    assert read_answers().tolist() == table.answer.tolist()
    table.iloc[[*range(1, 300), 0]].to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=r"text is .* must keep its order"):
        read_answers()


def test_the_fingerprint_of_a_row_is_fixed():
    """Review files store it."""
    content = b"a b\0" + np.array([1.5, np.inf], "<f4").tobytes()
    row = pa.table({"z": [np.nan], "text": [" a\nb"], "x": [1.5]})
    assert fingerprints.hash_rows(row, np.arange(1)) == [
        hashlib.blake2b(content, digest_size=8).hexdigest()
    ]


@pytest.mark.parametrize("name", ["c.csv", "c.jsonl", "c.parquet"])
def test_the_relabelled_table_has_every_row_and_cell(svdjax, table, name):
    table = table.reindex([0, -1, *range(1, 300)])
    table.to_csv("t.csv", index=False)
    assert svdjax.json(f"{FIT} --verified r.csv --relabelled {name}")["rows"] == 300
    rows = files.read_examples(f"{name}:f*", f"{name}:cleaned_label", show=["text"])
    assert rows.details["text"].tolist() == table.text.dropna().tolist()
    assert rows.labels.names == tuple(NAMES) and rows.row_numbers[:2].tolist() == [0, 2]


def test_no_table_with_answers_is_replaced(svdjax, table):
    for option in "--issues", "--relabelled":
        svdjax.text(f"{FIT} {option} out.csv --overwrite")
        original = Path("out.csv").read_bytes()
        read("out.csv").assign(**{"True label": "+1"}).to_csv("out.csv", index=False)
        typed = Path("out.csv").read_bytes()
        assert main(f"{FIT} {option} out.csv --overwrite".split()) == 1
        assert Path("out.csv").read_bytes() == typed
        Path("out.csv").write_bytes(original)
    with pytest.raises(FileExistsError, match="holds answers"):
        files.write_table("r.csv", {"true_label": ["+1"]}, overwrite=True)


def test_the_data_s_own_true_labels_are_no_answers(svdjax, table):
    table.assign(true_label=table.label).to_csv("t.csv", index=False)
    for _ in range(2):
        svdjax.text(f"{FIT} --show true_label --issues i.csv --relabelled c.csv --overwrite")
    assert "true_label (given)" in read("i.csv") and "true_label" in read("c.csv")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes.")
def test_a_replaced_file_keeps_its_mode(svdjax):
    Path("out.csv").touch(0o600)
    files.write_table("out.csv", {"a": [1]}, overwrite=True)
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600
