"""Feature sets with several versions of their labels, for `compare` and `repairs`.

A features file is an .npz with `x_train`, `y_train`, `x_test` and `y_test`, the labels being true
class indices. A label set is drawn by `experiments.common.noises`, or else read from `y_NAME`.
Rows whose label there is -1 have none, and are left out. A table is a CSV file with the columns
`split` ("train" or "test") and `truth`; the rest are features.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.common import noises
from svdjax import datasets
from svdjax.training.checkpoints import compute_digest


class Problem(NamedTuple):
    """Training rows with given and true labels, and test rows with true ones."""

    x: np.ndarray
    given: np.ndarray
    truth: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def accuracy(self, kernel: np.ndarray, bias: np.ndarray) -> float:
        """The true test accuracy of a linear head, in %."""
        return 100 * float(np.mean((self.x_test @ kernel + bias).argmax(axis=1) == self.y_test))

    def wrong(self) -> np.ndarray:
        """Whether each training row lacks its true label."""
        if self.given.ndim == 1:
            return self.given != self.truth
        return self.given[np.arange(len(self.truth)), self.truth] == 0

    def digest(self) -> str:
        """Changes when the data does, so that saved results for other data are not reused."""
        return compute_digest(tuple(self))


def load(path: Path | None, label_set: str, seed: int = 0) -> Problem:
    """One label set of a features file, or of the bundled digits if `path` is None."""
    if path is None:
        digits = datasets.load_digits()
        x, x_test = (flatten_images(images) for images in (digits[0], digits[2]))
        return Problem(
            x, noises.draw_by_name(label_set, digits[1], x, seed), digits[1], x_test, digits[3]
        )
    if ".csv" in path.suffixes:
        return _read_table(path, label_set, seed)
    with np.load(path) as file:
        truth, key = file["y_train"].astype(np.int32), f"y_{label_set}"
        x, x_test = (file[name].astype(np.float32, copy=False) for name in ("x_train", "x_test"))
        given = (
            noises.draw_by_name(label_set, truth, x, seed)
            if noises.is_generated(label_set)
            else file[key]
        )
        given = given.astype(np.int32) if given.ndim == 1 else given
        retained = given >= 0 if given.ndim == 1 else given.any(axis=1)
        return Problem(x[retained], given[retained], truth[retained], x_test, file["y_test"])


def _read_table(path: Path, label_set: str, seed: int) -> Problem:
    """Numbers stay as they are, and each category becomes a column of 0 and 1."""
    table = pd.read_csv(path)
    train = (table.pop("split") == "train").to_numpy()
    y = np.unique(table.pop("truth"), return_inverse=True)[1].astype(np.int32)
    x = pd.get_dummies(table).to_numpy(np.float32)
    given = noises.draw_by_name(label_set, y[train], x[train], seed)
    return Problem(x[train], given, y[train], x[~train], y[~train])


def flatten_images(images: np.ndarray) -> np.ndarray:
    """Pixels as features between 0 and 1."""
    return images.reshape(len(images), -1).astype(np.float32) / images.max()
