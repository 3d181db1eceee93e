import gzip
import os
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from svdjax import datasets

TRUTH = np.random.default_rng(0).integers(0, 10, 200)
HUMAN = np.where(np.arange(200) % 5 < 2, (TRUTH + 1) % 10, TRUTH)


def test_cifar_n_reads_the_named_set(tmp_path):
    np.savez(tmp_path / "n.npz", clean_label=TRUTH, noisy_label=HUMAN, aggre_label=TRUTH)
    np.testing.assert_array_equal(datasets.load_cifar_n(tmp_path / "n.npz", TRUTH), HUMAN)
    aggregate = datasets.load_cifar_n(tmp_path / "n.npz", TRUTH, name="aggre_label")
    np.testing.assert_array_equal(aggregate, TRUTH)


@pytest.mark.parametrize(
    "content, message",
    [
        ({"noisy_label": HUMAN[::-1]}, "another order"),
        ({"noisy_label": HUMAN[:100]}, r"shape \(200,\)"),
        ({"noisy_label": HUMAN.astype(object)}, "allow_pickle"),
        ({"worse_label": HUMAN}, r"it holds \['worse_label'\]"),
    ],
)
def test_cifar_n_refuses_labels_that_do_not_fit(tmp_path, content, message):
    np.savez(tmp_path / "n.npz", **content)
    with pytest.raises(ValueError, match=message):
        datasets.load_cifar_n(tmp_path / "n.npz", TRUTH)


def test_cifar_n_says_how_to_get_and_convert_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="cifar-10-100n"):
        datasets.load_cifar_n(tmp_path / "absent.npz", TRUTH)
    np.save(tmp_path / "pickled.npy", np.array({"noisy_label": HUMAN}))
    with pytest.raises(ValueError, match=r"numpy\.savez"):
        datasets.load_cifar_n(tmp_path / "pickled.npy", TRUTH)


FEATURES = np.arange(8.0).reshape(4, 2)
TARGET = np.eye(3)[[2, 0, 0, 2]].T
PARTIAL = np.array([[1, 1, 1, 0], [0, 1, 0, 1], [1, 0, 0, 1]])


@pytest.mark.parametrize(
    "form", [np.uint8, scipy.sparse.csc_array, np.transpose, lambda matrix: 2 * matrix - 1]
)
def test_partial_labels_are_read_in_every_form(tmp_path, form):
    content = {"data": FEATURES, "partial_target": form(PARTIAL), "target": form(TARGET)}
    scipy.io.savemat(tmp_path / "set.mat", content)
    data = datasets.load_partial_labels(tmp_path / "set.mat")
    np.testing.assert_array_equal(data.features, FEATURES, strict=True)
    np.testing.assert_array_equal(data.candidates, PARTIAL.T == 1, strict=True)
    assert data.true_labels.tolist() == [2, 0, 0, 2]


@pytest.mark.parametrize(
    "content, message",
    [
        ({"data": FEATURES, "target": TARGET}, "lacks partial_target"),
        ({"data": FEATURES.T, "partial_target": PARTIAL, "target": TARGET}, r"data \[n, d\]"),
        ({"data": FEATURES, "partial_target": TARGET, "target": PARTIAL}, "exactly one class"),
    ],
)
def test_partial_labels_name_what_is_wrong(tmp_path, content, message):
    scipy.io.savemat(tmp_path / "set.mat", content)
    with pytest.raises(ValueError, match=message):
        datasets.load_partial_labels(tmp_path / "set.mat")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mat_file_cut_anywhere_is_refused(tmp_path, compressed):
    path = tmp_path / "set.mat"
    content = {"data": FEATURES, "partial_target": PARTIAL, "target": TARGET}
    scipy.io.savemat(path, content, do_compression=compressed)
    for size in range(path.stat().st_size - 8, -1, -3):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="PL-CL"):
            datasets.load_partial_labels(path)


def test_fashion_mnist_is_read_and_missing_or_short_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        datasets.load_fashion_mnist(tmp_path)
    images = struct.pack(">4i", 2051, 2, 2, 3) + bytes(range(12))
    labels = struct.pack(">2i", 2049, 2) + bytes([9, 4])
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    data = datasets.load_fashion_mnist(tmp_path)
    assert data.x_test[1, :, :, 0].tolist() == [[6, 7, 8], [9, 10, 11]]
    assert [data.class_names[y] for y in data.y_train] == ["Ankle boot", "Coat"]
    for short in (gzip.compress(images)[:-9], gzip.compress(images[:-6])):
        (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(short)
        with pytest.raises(ValueError, match=r"t10k-images.* is truncated"):
            datasets.load_fashion_mnist(tmp_path)
