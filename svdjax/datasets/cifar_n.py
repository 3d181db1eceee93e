"""The human labels of CIFAR-10N and CIFAR-100N (Wei, Zhu, Cheng, Liu, Niu and Liu, ICLR 2022)."""

import os
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

_HOW_TO_GET = (
    "Get data/CIFAR-100_human.pt or data/CIFAR-10_human.pt from "
    "https://github.com/UCSC-REAL/cifar-10-100n. Those files are pickles, which can run code and "
    "which svdjax does not open. If you trust yours, convert it once:\n"
    "  python -c \"import numpy, torch; numpy.savez('CIFAR-100_human.npz', "
    "**torch.load('CIFAR-100_human.pt', weights_only=False))\""
)


def load_cifar_n(
    path: str | os.PathLike[str], true_labels: ArrayLike, *, name: str = "noisy_label"
) -> np.ndarray:
    """Loads one set of human labels and checks that it lines up with the training images.

    Args:
        path: The authors' `CIFAR-100_human.pt` or `CIFAR-10_human.pt`, converted to `.npz`. The
            error for a missing or unconverted file gives the command.
        true_labels: `y_train` of the images, shape [n]. CIFAR-N also circulates in a shuffled
            order, which would turn its labels into pure noise unnoticed.
        name: The label set. CIFAR-100N has "noisy_label"; CIFAR-10N has "aggre_label",
            "worse_label" and "random_label1" to "random_label3".

    Returns:
        int32 class indices, shape [n].
    """
    path, truth = Path(path).expanduser(), np.asarray(true_labels)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. {_HOW_TO_GET}")
    if path.suffix != ".npz" or not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or is not an .npz file. {_HOW_TO_GET}")
    with np.load(path) as file:
        if name not in file:
            raise ValueError(f"{path} has no labels called {name!r}; it holds {sorted(file)}.")
        labels = file[name]
    if labels.shape != truth.shape or labels.dtype.kind not in "iu":
        raise ValueError(
            f"{name!r} in {path} must be integers of shape {truth.shape}, one for each training "
            f"image, got {labels.dtype} of shape {labels.shape}."
        )
    # The worst published set is 60% right, and any set in another order at most 10%.
    if (agreement := np.mean(labels == truth)) < 0.3:
        raise ValueError(
            f"Only {agreement:.1%} of {name!r} in {path} agree with the true labels, so they "
            "belong to another data set or are in another order, as the *_ordered.npy files are. "
            + _HOW_TO_GET
        )
    return labels.astype(np.int32)
