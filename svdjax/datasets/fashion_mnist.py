"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) from its four IDX files."""

import gzip
import os
import zlib
from pathlib import Path

import numpy as np

from svdjax.datasets.dataset import Dataset

_CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    advice = (
        "Put the four .gz files of https://github.com/zalandoresearch/fashion-mnist (data/fashion) "
        f"in {path.parent}, or install Debian's dataset-fashion-mnist and give its directory, "
        "/usr/share/datasets/fashion-mnist."
    )
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. {advice}")
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). {advice}") from error


def load_fashion_mnist(directory: str | os.PathLike[str]) -> Dataset:
    """Loads 28 x 28 x 1 images from a directory with `train-images-idx3-ubyte.gz` and the rest."""

    def split(name: str) -> tuple[np.ndarray, np.ndarray]:
        images = _read_idx(Path(directory).expanduser() / f"{name}-images-idx3-ubyte.gz", 3)
        labels = _read_idx(Path(directory).expanduser() / f"{name}-labels-idx1-ubyte.gz", 1)
        if len(images) != len(labels):
            raise ValueError(
                f"{directory} has {len(images)} {name} images but {len(labels)} labels."
            )
        return images[..., None], labels.astype(np.int32)

    return Dataset(*split("train"), *split("t10k"), _CLASS_NAMES)
