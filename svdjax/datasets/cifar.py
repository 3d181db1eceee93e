"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton, 2009) from their binary versions."""

import gzip
import os
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svdjax.datasets.dataset import Dataset
from svdjax.datasets.download import download_file


class _Release(NamedTuple):
    url: str
    sha256: str
    directory: str
    train: dict[str, int]  # The number of images in each file.
    test: dict[str, int]
    names: str
    classes: int
    label_bytes: int  # The class is the last of them.


_CIFAR10 = _Release(
    url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    sha256="c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    directory="cifar-10-batches-bin",
    train={f"data_batch_{index}.bin": 10_000 for index in range(1, 6)},
    test={"test_batch.bin": 10_000},
    names="batches.meta.txt",
    classes=10,
    label_bytes=1,
)
_CIFAR100 = _Release(
    url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    sha256="58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    directory="cifar-100-binary",
    train={"train.bin": 50_000},
    test={"test.bin": 10_000},
    names="fine_label_names.txt",
    classes=100,
    label_bytes=2,
)


def load_cifar10(path: str | os.PathLike[str] = "data", *, download: bool = True) -> Dataset:
    """Loads CIFAR-10 in its official order. The arguments are those of `load_cifar100`."""
    return _load(_CIFAR10, Path(path).expanduser(), download)


def load_cifar100(path: str | os.PathLike[str] = "data", *, download: bool = True) -> Dataset:
    """Loads CIFAR-100 with its fine labels, in the official order, which CIFAR-100N follows.

    Args:
        path: The binary archive, its unpacked directory, or a directory that holds either.
        download: Whether to fetch the archive (170 MB) into `path` if it is not there.
    """
    return _load(_CIFAR100, Path(path).expanduser(), download)


def _find_data(release: _Release, path: Path, download: bool) -> Path:
    """The directory of .bin files or the archive that `path` stands for."""
    for directory in (path, path / release.directory):
        if any((directory / name).exists() for name in (*release.train, *release.test)):
            return directory
    names_archive = path.is_file() or path.name.endswith(".tar.gz")
    archive = path if names_archive else path / release.url.rpartition("/")[2]
    if not archive.exists():
        if not download:
            raise FileNotFoundError(f"Download {release.url} and save it as {archive}.")
        download_file(release.url, archive, sha256=release.sha256)
    return archive


def _read_archive(path: Path, file_names: list[str]) -> dict[str, bytes]:
    files = {}
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in file_names and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read()
        stream.read()  # gzip compares its checksum only on reaching the end.
    return files


def _load(release: _Release, path: Path, download: bool) -> Dataset:
    source = _find_data(release, path, download)
    advice = f"Replace it with the binary version, {release.url}."
    file_names = [*release.train, *release.test, release.names]
    if source.is_dir():
        files = {
            name: (source / name).read_bytes() for name in file_names if (source / name).exists()
        }
    else:
        try:
            files = _read_archive(source, file_names)
        except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
            raise ValueError(f"{source} is truncated or damaged ({error}). {advice}") from error
    if missing := [name for name in file_names if name not in files]:
        raise FileNotFoundError(f"{source} lacks {', '.join(missing)}. {advice}")

    def split(counts: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        size = release.label_bytes + 3 * 32 * 32
        for name, count in counts.items():
            if len(files[name]) != count * size:
                raise ValueError(
                    f"{source} is truncated or damaged: {name} has {len(files[name]):,} bytes, "
                    f"not {count * size:,}. {advice}"
                )
        records = np.frombuffer(b"".join(files[name] for name in counts), np.uint8)
        labels, planes = np.split(records.reshape(-1, size), [release.label_bytes], axis=1)
        images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(images), labels[:, -1].astype(np.int32)

    names = tuple(files[release.names].decode("utf-8-sig").split())
    if len(names) != release.classes:
        raise ValueError(
            f"{source} is truncated or damaged: {release.names} names {len(names)} classes, "
            f"not {release.classes}. {advice}"
        )
    return Dataset(*split(release.train), *split(release.test), names)
