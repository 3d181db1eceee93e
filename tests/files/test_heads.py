import numpy as np
import pyarrow as pa
import pytest

from svdjax import files

# Files of this form exist, so every later release must read them. Do not edit these arrays.
VERSION_1 = {
    "format_version": np.array(1),
    "kernel": np.array([[1, 0, -1], [0, 2, 0]], np.float32),
    "bias": np.array([0, 0, 0.5], np.float32),
    "class_names": np.array(["NA", "007", "café"]),
    "feature_names": np.array(["width", "height"]),
}
VERSION_1_LIFTED = {
    "format_version": np.array(1),
    "kernel": np.array([[1, 0], [0, 1]], np.float32),
    "bias": np.array([0, 0], np.float32),
    "class_names": np.array(["a", "b"]),
    "lift_centre": np.array([1.0]),
    "lift_unit": np.array([2.0]),
    "lift_landmarks": np.array([[1]], np.float32),
    "lift_projection": np.array([[4]], np.float32),
}
VERSION_2 = {
    "format_version": np.array(2),
    "kernel": np.array([[1, 0]], np.float32),
    "bias": np.array([0, 0], np.float32),
    "class_names": np.array(["a", "b"]),
    "lift_centre": np.array([1], np.float32),
    "lift_unit": np.array([2], np.float32),
    "lift_limit": np.array([3], np.float32),
    "lift_bias": np.array([0.25, 1], np.float32),
    "lift_columns": np.array([0, 1]),
    "lift_terms": np.array(["linear", "ramps"]),
    "lift_0_kernel": np.array([[1, 0]], np.float32),
    "lift_1_columns": np.array([0]),
    "lift_1_starts": np.array([0], np.float32),
    "lift_1_slopes": np.array([2], np.float32),
    "lift_1_heights": np.array([2], np.float32),
    "lift_1_kernel": np.array([[0, 0], [0, 1]], np.float32),
}
VERSION_3 = {
    "format_version": np.array(3),
    "kernel": np.array([[1, 0], [10, 0], [0, 2], [0, 3]], np.float32),
    "bias": np.array([0, 0], np.float32),
    "class_names": np.array(["no", "yes"]),
    "feature_names": np.array(["age", "job"]),
    "names": np.array('["no", "yes"]'),
    "encoding": np.array('[["numbers", "age", 4.0, true], ["categories", "job", ["cook", null]]]'),
}


def test_version_3_is_read():
    np.savez("head.npz", **VERSION_3)
    head = files.read_head("head.npz").head
    rows = pa.table({"job": ["cook", None, "new"], "age": [1, None, 2]})
    assert head.logits(rows).tolist() == [[1, 2], [4 + 10, 3], [2, 0]]
    assert head.predict(rows).tolist() == ["yes", "no", "no"]


def test_version_1_is_read():
    np.savez("head.npz", **VERSION_1)
    head, classes, features = files.read_head("head.npz")
    assert (classes, features) == (("NA", "007", "café"), ("width", "height"))
    assert head.logits(np.array([[3.0, 1.0]])).tolist() == [[3, 2, -2.5]]


def test_version_1_with_a_lift_is_read():
    np.savez("head.npz", **VERSION_1_LIFTED)
    logits = files.read_head("head.npz").head.logits(np.array([[7.0]]))
    np.testing.assert_allclose(logits, [[3, 1.5 * 4 * np.exp(-((3 - 1) ** 2) / 2)]], rtol=1e-6)


def test_version_2_is_read():
    np.savez("head.npz", **VERSION_2)
    logits = files.read_head("head.npz").head.logits(np.array([[2.0], [99.0]]))
    np.testing.assert_allclose(logits, [[0.5 + 0.25, 1 + 1], [3 + 0.25, 1 + 2]])


@pytest.mark.parametrize("arrays", [VERSION_1, VERSION_2, VERSION_3])
def test_a_head_is_written_in_the_documented_form(arrays):
    np.savez("head.npz", **arrays)
    head, classes, features = files.read_head("head.npz")
    files.write_head("again.npz", head, class_names=classes, feature_names=features)
    np.testing.assert_equal(dict(np.load("again.npz")), arrays)


def test_a_lift_of_version_1_survives_being_saved_again():
    np.savez("head.npz", **VERSION_1_LIFTED)
    head, x = files.read_head("head.npz").head, np.array([[7.0], [-1e3]])
    files.write_head("again.npz", head)
    np.testing.assert_array_equal(files.read_head("again.npz").head.logits(x), head.logits(x))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"lift_1_slopes": None}, "lacks lift_1_slopes"),
        ({"lift_terms": ["linear", "forest"]}, "no term 'forest'"),
        ({"lift_1_columns": [4]}, "do not fit together"),
        ({"lift_bias": [0, np.nan]}, "finite score"),
    ],
)
def test_a_damaged_lift_is_refused(change, cause):
    np.savez("head.npz", **{k: v for k, v in (VERSION_2 | change).items() if v is not None})
    with pytest.raises(ValueError, match=cause):
        files.read_head("head.npz")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"format_version": 5}, "format version 5"),
        ({"format_version": 4}, "The task"),
        ({"format_version": 3}, "encoding in head.npz"),
        ({"format_version": None}, "not a head"),
        ({"bias": None}, "lacks bias"),
        ({"class_names": ["a"]}, "c class names"),
        ({"bias": [0, 0, np.nan]}, "NaN"),
    ],
)
def test_other_files_are_refused(change, cause):
    np.savez("head.npz", **{k: v for k, v in (VERSION_1 | change).items() if v is not None})
    with pytest.raises(ValueError, match=cause):
        files.read_head("head.npz")


def test_a_stored_voter_of_weight_0_is_still_a_neighbor():
    """Heads of format 2 keep their outliers as such voters, which displace others."""
    voters = {
        "projection": np.eye(3, 2) + 0.01,
        "vectors": np.eye(2),
        "values": np.ones((2, 1)),
        "classes": np.array([[0], [1]]),
        "given": np.array([0, 1]),
        "weights": np.array([0.0, 1.0]),
        "ridge": np.array([0.03]),
        "mix": np.outer([1, 0, 0, 0], [1.0, 1.0]),
    }
    lift = {
        "centre": np.zeros(2),
        "unit": np.ones(2),
        "limit": np.full(2, 9.0),
        "bias": np.zeros(2),
    }
    lift |= {"columns": np.arange(2), "terms": np.array(["voters"])}
    lift |= {f"0_{name}": value for name, value in voters.items()}
    linear = {"kernel": np.zeros((2, 2)), "bias": np.zeros(2), "class_names": np.array(["a", "b"])}
    np.savez("head.npz", format_version=2, **linear, **{f"lift_{k}": v for k, v in lift.items()})
    logits = files.read_head("head.npz").head.logits(np.array([[1.0, 0.1], [0.1, 1.0]]))
    np.testing.assert_allclose(logits, [[0, 0], [0, 1]], atol=1e-5)
