import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from svdjax import files

X = np.arange(8.0).reshape(4, 2) + 0.5
SETS = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]], bool)


@pytest.fixture(autouse=True)
def saved_features(in_scratch_directory):
    np.save("x.npy", X)


def write(name, text):
    Path(name).write_text(text.replace(" ", "\n"), encoding="utf-8")
    return name


def read_labels(cells):
    files.write_table("cells.parquet", {"x": np.zeros(len(cells)), "y": cells})
    return files.read_examples("cells.parquet:x", "cells.parquet:y").labels


def named(rows):
    return [rows.labels.names[i] for i in rows.labels.values]


def test_a_join_reorders_the_labels_and_leaves_the_features_mapped():
    labels = write("y.csv", "id,label,note,w d,D,4,.4 e,E,5,.5 b,B,2,.2 a,A,1,.1 c,A,3,.3")
    ids = write("ids.csv", "id a b c d")
    rows = files.read_examples("x.npy", labels, ids=ids, show=["NOTE"], weights="y.csv:w")
    assert isinstance(rows.features, np.memmap)
    assert named(rows) == list("ABAD")
    assert rows.labels.classes() == tuple("ABD")
    assert rows.weights.tolist() == [0.1, 0.2, 0.3, 0.4]
    assert {k: list(v) for k, v in rows.details.items()} == {"id": [*"abcd"], "note": [*"1234"]}


def test_an_archives_ids_are_joined_on():
    np.savez("x.npz", embeddings=X, ids=[13, 12, 11, 10])
    assert named(files.read_examples("x.npz", write("y.csv", "id,y 10,a 11,b 12,c 13,d"))) == [
        *"dcba"
    ]


@pytest.mark.parametrize(
    "features, labels, cause",
    [
        (None, "label a b a", "4 rows, but y.csv has 3"),
        (None, "cat dog cat dog", "both the header and a label"),
        (None, "id,label 2,a 1,b 3,a 4,b", "row numbers out of order"),
        (None, "text,category p,a q,b r,a s,b", "as y.csv:NAME. It has 'text', 'category'"),
        ("id,f a,.1 b,.2", "id,label a,x c,y", "no row for 1 ids of x.csv: 'b'"),
        ("id,f a,.1 b,.2", "id,label a,x b,y a,y", "same id: 'a'"),
        (",f 0,.1 1,.2", ",label 1,x 0,y", "different index columns"),
    ],
)
def test_rows_that_may_not_line_up_are_refused(features, labels, cause):
    with pytest.raises(ValueError, match=cause):
        files.read_examples(
            write("x.csv", features) if features else "x.npy", write("y.csv", labels)
        )


def test_layers_must_have_the_same_rows():
    first, last = write("a.csv", "id,f b,.1 a,.2"), write("b.csv", "id,f a,.1 b,.2")
    with pytest.raises(ValueError, match="must have the same rows"):
        files.read_examples([first, last], write("y.csv", "id,label a,x b,y"))


def test_every_form_of_candidate_sets_gives_the_same_matrix():
    np.save("y.npy", SETS)
    scipy.io.savemat("d.mat", {"data": X, "partial_target": scipy.sparse.csc_array(SETS.T * 1.0)})
    write("cells.csv", "id,label p,a|c q,b r, s,b|a")
    write("wide.csv", "c,a,b 1,1,0 0,0,1 0,0,0 0,1,1")
    for features, labels in [
        ("x.npy", "y.npy"),
        ("d.mat", "d.mat"),
        ("x.npy", "cells.csv"),
        ("x.npy", "wide.csv:*"),
    ]:
        rows = files.read_examples(features, labels, separator="|")
        np.testing.assert_array_equal(rows.features, X)
        np.testing.assert_array_equal(rows.labels.encoded("abc"), SETS)


@pytest.mark.parametrize(
    "labels, classes",
    [(np.array([10.0, 2, 1, 2]), ("1", "2", "10")), (np.array([*"cbab"], object), (*"abc",))],
)
def test_matlab_vectors_and_cell_arrays_keep_their_names(labels, classes):
    scipy.io.savemat("d.mat", {"X": X, "Y": labels})
    rows = files.read_examples("d.mat", "d.mat")
    assert rows.labels.classes() == classes
    assert rows.labels.encoded(classes).tolist() == [2, 1, 0, 1]


@pytest.mark.parametrize(
    "cells, cause",
    [
        (["a", "a"], "two classes or more"),
        (["a|b", "c"], "--separator '|'"),
        (["a; b", "a", "b"], "--separator ';'"),
        (["Cat", "cat"], "Spell one class one way"),
        (["a 1", "a 1.0", "2"], "Spell one class one way"),
        (["-1", "0", "1"], "If that means no label"),
        ([f"text {i}" for i in range(50)], "Is it the right column"),
    ],
)
def test_doubtful_classes_need_confirming(cells, cause):
    labels = read_labels(cells)
    with pytest.raises(ValueError, match=cause.replace("|", r"\|")):
        labels.classes()
    assert labels.encoded(list(dict.fromkeys(cells)))[0] == 0


@pytest.mark.parametrize("cells", [["-1", "1"], ["007", "7"], ["Paris, France", "Paris"]])
def test_plain_classes_need_no_confirming(cells):
    assert sorted(read_labels(cells).classes()) == sorted(cells)


@pytest.mark.parametrize("cells", [["1", "3"], ["1", "2"], ["0", "1"]])
def test_indices_that_may_be_off_by_one_are_not_given_names(cells):
    with pytest.raises(ValueError, match="numbered 0 to 2"):
        read_labels(cells).encoded("abc", spanning=True)


@pytest.mark.parametrize(
    "name, text",
    [
        ("c.txt", "\ufeffNA\r\n007\r\ncafe\u0301\r\n\r\n"),
        ("c.json", '["NA","007","café"]'),
        ("c.json", '{"007":1,"café":2,"NA":0}'),
        ("c.json", '{"id2label":{"2":"café","0":"NA","1":"007"},"vocab_size":9}'),
        ("c.csv", "name NA 007 café"),
    ],
)
def test_class_files(name, text):
    assert files.read_classes(write(name, text)) == ("NA", "007", "café")


def test_a_class_prior_is_matched_by_name():
    path = write("p.csv", "share,class 3,b 1,a")
    assert files.read_class_prior(path, "ab").tolist() == [1, 3]
    with pytest.raises(ValueError, match="differs at 'c'"):
        files.read_class_prior(path, "abc")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["y.pkl", "y.npy", "y.npz", "renamed.npy", "renamed.npz"])
def test_pickles_are_never_run(name):
    Path(name).write_bytes(pickle.dumps(Marker()))
    np.save("y.npy", np.array([Marker()]))
    np.savez("y.npz", y=np.array([Marker()]))
    with pytest.raises(ValueError, match="not a .np" if "renamed" in name else "can run code"):
        files.read_examples("x.npy", name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "parquet"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.9])
def test_a_file_truncated_is_named(suffix, kept):
    np.savez("x.npz", x=X)
    scipy.io.savemat("x.mat", {"x": X})
    files.write_table("x.parquet", {"x": X[:, 0].tolist()})
    path = Path(f"x.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{path} is truncated"):
        files.read_features(path)


def test_too_many_classes_are_refused_before_their_matrix_is_made():
    with pytest.raises(ValueError, match="above the limit"):
        read_labels(["", *map(str, range(40_000))])
