import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from svdjax import files

CLEAN = "id,a,b,label\nr1,0.5,-1,NA\nr2,1.5,2e3,007\nr3,2.5,3.25,big cat\n"
X = [[0.5, -1], [1.5, 2000], [2.5, 3.25]]


def read(text, encoding="utf-8", **options):
    Path("t.csv").write_bytes(text.encode(encoding))
    return files.read_examples("t.csv", "t.csv", **options)


def given(rows):
    return [rows.labels.names[i] for i in rows.labels.values]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        '\ufeff"sep=|"\n' + CLEAN.replace(",", "|"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n   \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("id,a,b,label", "ID,A,B,Label"),
        CLEAN.replace("big cat", '"big cat"').rstrip(),
        ",id,a,b,label\n0,r1,0.5,-1,NA\n1,r2,1.5,2e3,007\n2,r3,2.5,3.25,big cat\n",
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(text):
    rows = read(text)
    assert rows.features.tolist() == X
    assert given(rows) == ["NA", "007", "big cat"]
    assert rows.details["id"].tolist() == ["r1", "r2", "r3"]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("Results\n" + CLEAN, "no title"),
        ("Results,,,\n" + CLEAN, "no title"),
        ("0.5,1.5,1\n2.5,3.5,0\n", "must be the header"),
        (CLEAN.replace(",", ";").replace(".", ","), "decimal point"),
        (CLEAN.replace("1.5", "1.5 kg"), "'a' must hold .* '1.5 kg' at row index 1"),
        (CLEAN.replace("1.5", "$1.5"), "without units"),
        ("5.1,3.5,1.4,0.2,iris\n4.9,3.0,1.4,0.2,iris\n", "must be the header"),
        (CLEAN.replace("NA", '"NA').replace("big cat", 'a 5" cat'), "quotation mark in line 2"),
        (CLEAN.replace("3.25,", ""), "as many cells"),
        (CLEAN.replace("a,b", "a,a"), "several columns named 'a'"),
        (CLEAN + CLEAN, "both the header and a label"),
        (CLEAN.replace("007", '"007'), "quotation mark"),
        ("id,a,label\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_doubtful_csv_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text).labels.classes()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(encoding):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(CLEAN.replace("big cat", "café"), encoding)


@pytest.mark.parametrize("name, period", [("number", 30), ("user_id", 3), ("target", 2)])
def test_ids_and_labels_are_not_taken_for_features_unless_named(name, period):
    lines = [f"{7 * i % period},{i}.5,{i // 15}" for i in range(30)]
    with pytest.raises(ValueError, match=f"'{name}' of t.csv looks like ids or labels"):
        read("\n".join([f"{name},a,label", *lines]))
    assert files.read_examples("t.csv:a", "t.csv").feature_names == ("a",)
    assert files.read_examples("t.csv:*", "t.csv").feature_names == (name, "a")
    assert files.read_examples("t.csv", "t.csv", id_column=name).feature_names == ("a",)


def test_weights_are_not_features_and_columns_come_in_the_order_asked_for():
    rows = read(CLEAN, weights="t.csv:A")
    assert rows.feature_names == ("b",)
    assert rows.weights.tolist() == [0.5, 1.5, 2.5]
    assert files.read_features("t.csv", columns=["b", "a"])[0].tolist() == [x[::-1] for x in X]


def test_a_data_frames_counted_header_is_a_header():
    assert read("0,1,label\n0.5,1,x\n2.5,3,y\n").features.tolist() == [[0.5, 1], [2.5, 3]]


@pytest.mark.parametrize(
    "labels, expected",
    [
        (pa.array(["b", "a", "b"]).dictionary_encode(), [1, 0, 1]),
        ([1.0, float("nan"), 0.0], [[0, 1], [0, 0], [1, 0]]),
        ([["b", "a"], [], ["b"]], [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1, 1], [1, 0, 0], [0, 0, 1]], [[0, 1, 1], [1, 0, 0], [0, 0, 1]]),
        ([[0, 1], [1], [0]], [[1, 1], [0, 1], [1, 0]]),
    ],
)
def test_parquet_holds_embeddings_and_candidates_as_lists(labels, expected):
    embedding = pa.array(X, pa.list_(pa.float32()))
    table = pa.table({"embedding": embedding, "label": labels, "__index_level_0__": [7, 8, 9]})
    pq.write_table(table, "t.parquet", row_group_size=2)
    rows = files.read_examples("t.parquet", "t.parquet")
    np.testing.assert_array_equal(rows.features, np.float32(X), strict=True)
    assert rows.labels.encoded(rows.labels.classes()).tolist() == expected


def test_formulas_stay_text_in_a_csv_and_exact_in_parquet():
    columns = {"=name": ["=1+1", "+x", "@a", "-x", " =b", "-1", 'a,"b"\nc'], "n": [*range(-1, 6)]}
    files.write_table("out.csv", columns)
    files.write_table("out.parquet", columns)
    assert Path("out.csv").read_text().split("\n")[:-1] == [
        *('"\'=name","n"', '"\'=1+1",-1', '"\'+x",0', '"\'@a",1', '"\'-x",2', '"\' =b",3'),
        *('"-1",4', '"a,""b""', 'c",5'),
    ]
    assert pq.read_table("out.parquet").to_pydict() == columns


def test_a_column_of_another_file_hides_no_feature_and_leaks_no_label():
    Path("x.csv").write_text("0,1\n0.5,1\n2.5,3\n")
    Path("y.csv").write_text("0\n1\n0\n")
    assert files.read_examples("x.csv", "y.csv").feature_names == ("0", "1")
    Path("x.csv").write_text("a,species\n0.5,1\n2.5,0\n")
    Path("y.csv").write_text("species\n1\n0\n")
    with pytest.raises(ValueError, match="looks like ids or labels"):
        files.read_examples("x.csv", "y.csv")


@pytest.mark.parametrize(
    "text, cause",
    [
        (CLEAN.replace("1.5", ""), "'a' is empty or NaN at row index 1"),
        (CLEAN.replace("1.5", "nan"), "'a' is empty or NaN at row index 1"),
        (CLEAN.replace("id,", "file,"), "leave the column out"),
    ],
)
def test_activations_must_be_numbers(text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, form="numbers")


def test_cells_are_read_as_what_they_stand_for():
    text = "size,doors,new,sold,label\n1.5,2,True,2024-01-02,a\nNA,5more,false,,b\n?,,,2024-01-03,a"
    assert read(text).features.to_pydict() == {
        "size": [1.5, None, None],
        "doors": ["2", "5more", ""],
        "new": [True, False, None],
        "sold": [pd.Timestamp("2024-01-02"), None, pd.Timestamp("2024-01-03")],
    }


@pytest.mark.parametrize("gap", ["NaN", "nan", "<NA>", "NULL", "#N/A", "NA", "None"])
def test_a_gap_is_no_class_unless_it_is_listed(gap):
    labels = read(f"a,label\n.1,10\n.2,{gap}\n.3,9").labels
    assert labels.classes() == ("9", "10")
    assert labels.encoded(["9", "10"]).tolist() == [[0, 1], [0, 0], [1, 0]]
    assert labels.encoded(["9", "10", gap]).tolist() == [1, 2, 0]


def test_na_among_names_is_ambiguous():
    labels = read("a,label\n.1,EU\n.2,NA\n.3,US").labels
    with pytest.raises(ValueError, match=r"has 'NA'.*--classes"):
        labels.classes()
    assert labels.encoded(["EU", "NA", "US"]).tolist() == [0, 1, 2]
    assert labels.encoded(["EU", "US"]).tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize("quoting", [csv.QUOTE_NONE, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("last", ['it is 5" wide', 'it is 5"', "plain"])
def test_a_tsv_keeps_its_quotation_marks(quoting, last):
    texts = ['"Great', '"Fine" film', "plain", last]
    table = pd.DataFrame({"text": texts, "label": [*"abab"]})
    table.to_csv("t.tsv", sep="\t", index=False, quoting=quoting)
    assert files.read_examples("t.tsv:text", "t.tsv", form="raw").features[:, 0].tolist() == texts


@pytest.mark.parametrize("separator", ",;\t")
def test_quoted_cells_may_hold_anything(separator):
    texts = ["a,b;c\td", 'two\nlines, "quoted"', "x" * 200_000]
    pd.DataFrame({"a, b; c": texts, "label": [*"aba"]}).to_csv("t.csv", sep=separator, index=False)
    rows = files.read_examples("t.csv:a, b; c", "t.csv", form="raw")
    assert rows.features[:, 0].tolist() == texts


@pytest.mark.parametrize(
    "header, separator",
    [
        (["400", "412.5", "420", "label"], ","),
        (["index", "id", "c", "label"], ","),
        (["size (w, h, d)", "b, c", "d", "label"], "\t"),
        (["size (w, h, d)", "b, c", "d", "label"], ";"),
    ],
)
def test_named_columns_are_all_taken(header, separator):
    x = np.random.default_rng(0).normal(size=(8, 3))
    Path("t.csv").write_text(
        "\n".join(separator.join(map(str, row)) for row in [header, *np.c_[x, np.arange(8) % 2]])
    )
    rows = files.read_examples("t.csv:" + ",".join(header[:3]), "t.csv:label")
    np.testing.assert_allclose(rows.features, x)


def test_wavelengths_alone_are_a_header():
    Path("x.csv").write_text("400,410,420\n.5,.1,.3\n.2,.9,.4\n")
    assert files.read_features("x.csv")[0].tolist() == [[0.5, 0.1, 0.3], [0.2, 0.9, 0.4]]


def test_the_labels_cannot_be_named_as_a_feature():
    Path("t.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match="'label' is also the labels"):
        files.read_examples("t.csv:a,label", "t.csv:label")


def test_a_second_column_of_classes_is_not_taken_for_a_category():
    with pytest.raises(ValueError, match=r"'guess' of t\.csv looks like ids or labels"):
        read("a,guess,label\n.1,x,x\n.2,y,z\n.3,z,y")
    with pytest.raises(ValueError, match="'mood' is a copy of the labels"):
        read("a,mood,label\n" + ".1,good,1\n.1,bad,0\n" * 10)


def test_a_stored_index_is_no_feature_unless_named():
    frame = pd.DataFrame({"time": [0.5, 1.5], "site": [*"pq"], "a": [2.5, 3.5], "label": [0, 1]})
    frame.set_index(["time", "site"]).to_parquet("t.parquet")
    assert files.read_examples("t.parquet", "t.parquet").feature_names == ("a",)
    assert files.read_examples("t.parquet:time,a", "t.parquet").feature_names == ("time", "a")


@pytest.mark.parametrize("form", [pa.FixedShapeTensorArray.from_numpy_ndarray, np.ndarray.tolist])
def test_tensors_are_flattened(form):
    x = np.arange(24.0).reshape(4, 2, 3)
    pq.write_table(pa.table({"x": form(x), "label": [0, 1, 0, 1]}), "t.parquet", row_group_size=3)
    assert (
        files.read_examples("t.parquet", "t.parquet").features.tolist() == x.reshape(4, 6).tolist()
    )


@pytest.mark.parametrize("name, pack", [("t.jsonl", bytes), ("t.jsonl.gz", gzip.compress)])
def test_json_lines(name, pack):
    lines = '{"x":[1,2],"z":NaN,"meta":{"label":["a","b"]}}\r\n\n'
    lines += '{"meta": {"label": ["b"]}, "x": [3, 4.5]}'
    Path(name).write_bytes(pack(lines.encode("utf-8-sig")))
    rows = files.read_examples(f"{name}:x", f"{name}:meta.label")
    assert rows.features.tolist() == [[1, 2], [3, 4.5]]
    assert rows.labels.encoded("ab").tolist() == [[1, 1], [0, 1]]


def test_where_keeps_the_rows_numbers_and_is_no_feature():
    Path("t.csv.gz").write_bytes(gzip.compress(b"part,a,label\n1,.1,z\n2,.2,x\n1,.3,z\n2,.4,y"))
    rows = files.read_examples("t.csv.gz", "t.csv.gz", where=["part=2"])
    assert (rows.features.tolist(), rows.row_numbers.tolist()) == ([[0.2], [0.4]], [1, 3])
    assert rows.labels.classes() == ("x", "y")
    with pytest.raises(ValueError, match=r"part='3'\. It has '1', '2'"):
        files.read_examples("t.csv.gz", "t.csv.gz", where=["part=3"])


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%d %b %Y"])
def test_dates_are_read_unless_they_could_mean_two_things(form):
    days = pd.to_datetime(["2024-01-05", "2023-12-30"])
    text = "day,label\n{},a\n{},b"
    assert read(text.format(*days.strftime(form))).inputs["day"].to_pylist() == list(days)
    with pytest.raises(ValueError, match="dates as 2024-12-31"):
        read(text.format("05/01/2024", "06/01/2024"))
