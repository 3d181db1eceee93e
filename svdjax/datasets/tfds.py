"""Any image classification set of TensorFlow Datasets, read without TensorFlow once prepared."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from svdjax import extras
from svdjax.datasets.dataset import Dataset


def _crop_and_resize(image: np.ndarray, size: int) -> np.ndarray:
    """The centre square of an image [h, w, channels], resized to [size, size, channels]."""
    pillow, operations = (extras.require(f"PIL.{m}", extra="tfds") for m in ("Image", "ImageOps"))
    pil_image = pillow.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    return np.asarray(operations.fit(pil_image, (size, size))).reshape(size, size, -1)


def _read(source: Any, keys: tuple[str, str], size: int | None) -> tuple[np.ndarray, np.ndarray]:
    images, labels, ids = [], [], []
    for record in tqdm(source, desc="decoding", unit="image", delay=2):
        images.append(record[keys[0]] if size is None else _crop_and_resize(record[keys[0]], size))
        labels.append(record[keys[1]])
        ids.append(record.get("id", 0))
        if images[-1].shape != images[0].shape:
            raise ValueError(
                f"The images differ in shape, {images[0].shape} and {images[-1].shape}: "
                "pass image_size to bring them to one."
            )
    if min(labels) < 0:
        raise ValueError(f"The split {source.split!r} has no public labels: choose other splits.")
    order = np.argsort(ids, kind="stable")
    return np.stack([images[row] for row in order]), np.array(labels, np.int32)[order]


def load_tfds(
    name: str,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    splits: tuple[str, str] = ("train", "test"),
    keys: tuple[str, str] = ("image", "label"),
    image_size: int | None = None,
    download: bool = True,
) -> Dataset:
    """Loads a data set into memory through `tfds.data_source`.

    TFDS shuffles what it stores. Records that have an `id`, as CIFAR's do, are put back in its
    order, so that they line up with CIFAR-N.

    Args:
        name: The name in TFDS's catalogue, such as "cifar100".
        data_dir: Where TFDS keeps prepared data; by default `~/tensorflow_datasets`.
        splits: The training and the test split, in TFDS's syntax, such as "train[:10%]".
        keys: The features that hold the image and the class.
        image_size: If given, each image's centre square is resized to this many pixels a side.
        download: Whether TFDS may download and prepare the data. For many sets, CIFAR among them,
            that step needs TensorFlow.
    """
    tfds = extras.require("tensorflow_datasets", extra="tfds")
    directory = None if data_dir is None else str(Path(data_dir).expanduser())
    try:
        train, test = tfds.data_source(
            name, split=list(splits), data_dir=directory, download=download
        )
    except (ImportError, NotImplementedError, tfds.core.DatasetNotFoundError) as error:
        raise FileNotFoundError(
            f"TFDS could not load {name!r} from {directory or 'its default directory'}: "
            f"{str(error).strip().splitlines()[0]}\nPrepare it once as ArrayRecord files, with "
            f"TensorFlow at hand: tfds.data_source({name!r}, data_dir={directory!r})."
        ) from error
    features = train.dataset_info.features
    if not set(keys) <= set(features.keys()) or not hasattr(features[keys[1]], "names"):
        raise ValueError(
            f"keys must name an image and a class among {sorted(features.keys())}, got {keys}."
        )
    names = tuple(features[keys[1]].names)
    return Dataset(*_read(train, keys, image_size), *_read(test, keys, image_size), names)
