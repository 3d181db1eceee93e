"""The form in which every image data set is returned."""

from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    """A classification data set in memory.

    Attributes:
        x_train: uint8 images, shape [n, height, width, channels].
        y_train: int32 class indices, shape [n].
        x_test: Test images, shape [m, height, width, channels].
        y_test: Their classes, shape [m].
        class_names: One name for each of the c classes.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    class_names: tuple[str, ...]
