"""One frame in every format gives the same fit and predictions, or a named error."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from svdjax import files, fit_head, load_head
from svdjax.files.tables import TableFile

WRITERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "pandas.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "pandas.jsonl": lambda f, path: f.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "pandas.json": lambda frame, path: frame.to_json(path, orient="records", date_format="iso"),
    "pandas.parquet": pd.DataFrame.to_parquet,
    "pandas.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "polars.csv": lambda frame, path: pl.from_pandas(frame).write_csv(path),
    "polars.tsv": lambda frame, path: pl.from_pandas(frame).write_csv(path, separator="\t"),
    "polars.jsonl": lambda frame, path: pl.from_pandas(frame).write_ndjson(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "polars.xlsx": lambda frame, path: pl.from_pandas(frame).write_excel(path),
}
TEXTS = [
    "",
    "two\nlines",
    "=1+1",
    "'=1+1",
    "-x",
    "@a",
    'a "b", c',
    "tab\there",
    "café",
    "007",
    "+44 20",
]


def make_frame(seed, texts, row_count=90):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=row_count)
    is_missing = rng.random((4, row_count)) < 0.1
    columns = {
        "size": np.where(is_missing[0], np.nan, 4 * truth + rng.normal(size=row_count)).round(4),
        "count": pd.Series(rng.poisson(1 + truth), dtype="Int64").mask(is_missing[1]),
        "is_new": pd.Series(rng.random(row_count) < 0.5, dtype="boolean").mask(is_missing[2]),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=row_count), "h"),
        "zone": rng.choice(["01", "1", "20"], row_count),
        "note": np.array(["plain", *texts])[rng.integers(1 + len(texts), size=row_count)],
        "label": np.where(is_missing[3], np.nan, truth + 1),
    }
    frame = pd.DataFrame(columns)
    return frame.mask(np.broadcast_to(np.arange(row_count)[:, None] == 5, frame.shape))


@settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 999), texts=st.lists(st.sampled_from(TEXTS), min_size=3, unique=True))
def test_any_pairing_of_formats_gives_the_same_predictions(svdjax, seed, texts):
    frame = make_frame(seed, texts)
    rows = frame.drop(index=5)
    reference = fit_head(rows.drop(columns="label"), rows.label - 1, linear=True)
    expected = np.insert(reference.predict_proba(rows), 5, np.nan, axis=0)
    names = list(WRITERS)
    for name in names:
        WRITERS[name](frame, name)
    if any(text.startswith("=") for text in frame.note.dropna()):  # pandas writes it as a formula.
        assert "never calculated" in svdjax.error("fit pandas.xlsx")
        names.remove("pandas.xlsx")
    for name in names:
        result = svdjax.json(f"fit {name} --linear -o {name}.npz --overwrite")
        assert result["class_names"] == ["1", "2", "3"]
        assert load_head(f"{name}.npz").encoding == reference.encoding
    # Equal schemas make the pairs equivalent, so each format is paired with two others.
    for head, name in itertools.chain(
        *(zip(names, np.roll(names, k), strict=True) for k in (1, 5))
    ):
        svdjax.text(f"predict {head}.npz {name} -o p.csv --probabilities p.npy --overwrite")
        np.testing.assert_allclose(np.load("p.npy"), expected, atol=1e-4)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(texts=st.lists(st.text("'=+-@ \t\r\n\",1.aé", max_size=5), min_size=1, max_size=6))
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_what_is_written_is_read_back_exactly(name, texts):
    files.write_table(name, {"=text": texts, "n": range(len(texts))}, overwrite=True)
    assert TableFile(Path(name)).get_text("=text").tolist() == texts
    if name == "out.csv":
        with open(name, newline="") as file:
            cells = [row[0].lstrip() for row in csv.reader(file)]
        assert all(np.isfinite(float(c)) for c in cells if c.startswith(tuple("=+-@")))


def test_a_large_csv_keeps_the_text_of_its_numbers_and_names_a_late_typo(monkeypatch):
    monkeypatch.setattr(files.delimited, "BLOCK_SIZE", 256)
    Path("t.csv").write_text("a,b,label\n" + "1.10,2,x\n3,2,y\n3,2,x\n" * 99)
    rows = files.read_examples("t.csv", "t.csv")
    assert rows.features[:2].tolist() == [[1.1, 2], [3, 2]]
    assert rows.label_file.get_original()["a"][:2].to_pylist() == ["1.10", "3"]
    Path("t.csv").write_text(Path("t.csv").read_text() + "4.5kg,2,y\n")
    with pytest.raises(ValueError, match=r"'4\.5kg' at row index 297"):
        files.read_examples("t.csv", "t.csv")


def test_declared_strings_stay_strings():
    frame = pd.DataFrame({"code": ["1.1", "1.10"], "label": [0, 1]})
    for name in "pandas.parquet", "pandas.jsonl", "pandas.xlsx":
        WRITERS[name](frame, name)
        assert files.read_examples(name, name).features["code"].to_pylist() == ["1.1", "1.10"]


def test_many_numbers_as_strings_are_numbers_except_in_parquet():
    frame = pd.DataFrame(
        {"age": np.arange(90).astype(str)[np.arange(90) % 31], "label": [*"ab"] * 45}
    )
    for name in "pandas.parquet", "pandas.jsonl", "pandas.xlsx":
        WRITERS[name](frame, name)
        is_numeric = isinstance(files.read_examples(name, name).features, np.ndarray)
        assert is_numeric == (name != "pandas.parquet")


def test_a_workbook_gives_calculated_values_and_must_have_one_sheet():
    with pd.ExcelWriter("t.xlsx", engine="xlsxwriter") as writer:
        pd.DataFrame({"a": [0.5, 0], "label": [*"xy"]}).to_excel(writer, index=False, startrow=2)
        writer.sheets["Sheet1"].write_formula("A5", "=3*A4", value=1.5)
        writer.book.add_worksheet("empty")
    assert files.read_examples("t.xlsx", "t.xlsx").features.tolist() == [[0.5], [1.5]]
    with pd.ExcelWriter("t.xlsx") as writer:
        for name in "train", "test":
            pd.DataFrame({"a": [1]}).to_excel(writer, sheet_name=name)
    with pytest.raises(ValueError, match="one sheet with data, but has 'train', 'test'"):
        files.read_features("t.xlsx")


def test_a_saved_head_predicts_names_from_raw_inputs(svdjax):
    frame = make_frame(0, []).dropna(subset="label")
    frame.to_csv("t.csv", index=False)
    svdjax.text("fit t.csv --linear -o h.npz")
    records = json.loads(frame.dropna().to_json(orient="records", date_format="iso"))
    assert np.mean(load_head("h.npz").predict(records) == frame.dropna().label.to_numpy()) > 0.9
    arrays = {"kernel": np.eye(2), "bias": np.zeros(2), "class_names": np.array(["no", "yes"])}
    np.savez("old.npz", format_version=1, feature_names=np.array(["a", "b"]), **arrays)
    assert load_head("old.npz").predict({"b": [1, 0], "a": [0, 1]}).tolist() == ["yes", "no"]


@pytest.mark.parametrize("labels, expected", [(["2.0", "1.0"], [1, 0]), (["TRUE", "3"], [3, 2])])
def test_labels_match_classes_in_another_spelling(labels, expected):
    assert files.Labels.from_cells(labels).encoded(["1", "2", "3", "true"]).tolist() == expected


def test_numbered_classes_are_not_mistaken_for_indices():
    with pytest.raises(ValueError, match="not among the classes"):
        files.Labels.from_cells(["0", "1"]).encoded(["1", "2", "3"])
