import functools
import hashlib
import http.server
import os
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from svdjax import datasets
from svdjax.datasets import cifar

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
CLASSES = np.arange(12) % 10


@pytest.fixture(params=["cifar10", "cifar100"])
def site(request, tmp_path, monkeypatch):
    """A small release in the official layout, served on loopback: (loader, archive, directory)."""
    constant = f"_{request.param.upper()}"
    official = getattr(cifar, constant)
    train = dict.fromkeys(official.train, 10 // len(official.train))
    test = dict.fromkeys(official.test, 2)
    directory = tmp_path / "unpacked" / official.directory
    directory.mkdir(parents=True)
    records = (
        bytes([19, label][-official.label_bytes :])
        + b"".join(image[:, :, channel].tobytes() for channel in range(3))
        for image, label in zip(PIXELS, CLASSES, strict=True)
    )
    for name, count in (train | test).items():
        (directory / name).write_bytes(b"".join(next(records) for _ in range(count)))
    (directory / official.names).write_text(
        "".join(f"c{i}\n" for i in range(official.classes)) + "\n"
    )
    archive = tmp_path / "site" / official.url.rpartition("/")[2]
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(directory, official.directory)

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
        release = official._replace(url=url, sha256=sha256, train=train, test=test)
        monkeypatch.setattr(cifar, constant, release)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield getattr(datasets, f"load_{request.param}"), archive, directory
        server.shutdown()


def check(data):
    np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), PIXELS, strict=True)
    assert (data.y_train.tolist(), data.y_test.tolist()) == (list(range(10)), [0, 1])
    assert data.class_names[:2] == ("c0", "c1")


def test_archive_directory_and_their_parents_give_the_same_images(site):
    load, archive, directory = site
    for path in (archive, archive.parent, directory, directory.parent):
        check(load(path, download=False))


def test_an_absent_archive_is_downloaded_once(site, tmp_path):
    load, archive, _ = site
    check(load(tmp_path / "new"))
    archive.unlink()
    check(load(tmp_path / "new"))
    assert [path.name for path in (tmp_path / "new").iterdir()] == [archive.name]


@pytest.mark.parametrize(
    "harm, message",
    [(lambda path: os.truncate(path, 999), "does not match"), (Path.unlink, "404")],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(site, tmp_path, harm, message):
    load, archive, _ = site
    harm(archive)
    with pytest.raises(FileNotFoundError, match=f"{message}.*save it as .*new.{archive.name}"):
        load(tmp_path / "new")
    assert not list((tmp_path / "new").iterdir())


def test_without_download_the_error_says_what_to_get(site, tmp_path):
    load, archive, _ = site
    with pytest.raises(FileNotFoundError, match=f"Download http.*{archive.name} and save it as"):
        load(tmp_path / "new", download=False)


def test_damaged_files_are_refused(site, tmp_path):
    load, archive, directory = site
    flipped = bytearray(archive.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    for content in (archive.read_bytes()[:9999], flipped, b""):
        archive.write_bytes(content)
        with pytest.raises((ValueError, FileNotFoundError), match="Replace it with the binary"):
            load(archive)
    test_file = next(directory.glob("test*.bin"))
    os.truncate(test_file, test_file.stat().st_size // 2)  # Exactly one whole record is left.
    with pytest.raises(ValueError, match=f"truncated or damaged: {test_file.name}"):
        load(directory)
    shutil.move(test_file, tmp_path)
    with pytest.raises(FileNotFoundError, match=f"lacks {test_file.name}"):
        load(directory)


@pytest.mark.skipif("SVDJAX_DATA" not in os.environ, reason="needs CIFAR-100")
def test_the_real_cifar100():
    data = datasets.load_cifar100(os.environ["SVDJAX_DATA"], download=False)
    assert [data.class_names[y] for y in data.y_train[:3]] == ["cattle", "dinosaur", "apple"]
    assert set(np.bincount(data.y_train)) == {500} and set(np.bincount(data.y_test)) == {100}
    np.testing.assert_allclose(data.x_train.mean((0, 1, 2)) / 255, [0.507, 0.487, 0.441], atol=1e-3)
