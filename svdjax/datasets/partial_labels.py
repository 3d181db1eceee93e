"""The MATLAB files in which real partial-label data sets circulate: Lost, MSRCv2, FG-NET, ..."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from svdjax.files.arrays import read_mat

_VARIABLES = ("data", "partial_target", "target")
_WHERE = "Lost, MSRCv2 and FG-NET are in https://github.com/Chongjie-Si/PL-CL, for academic use."


class PartialLabels(NamedTuple):
    """Examples that each have a set of candidate classes.

    Attributes:
        features: float64 and unscaled, shape [n, d].
        candidates: Boolean, shape [n, c]. Some classes may never be the true one.
        true_labels: int32 class indices, shape [n], for evaluation only.
    """

    features: np.ndarray
    candidates: np.ndarray
    true_labels: np.ndarray


def load_partial_labels(path: str | os.PathLike[str]) -> PartialLabels:
    """Reads `data` [n, d], `partial_target` and `target`, sparse or dense, from a .mat file.

    The label matrices are [c, n] by convention; [n, c] is read too. Positive entries mark a label.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. {_WHERE}")
    try:
        content = read_mat(path, _VARIABLES)
    except ValueError as error:
        raise ValueError(f"{error} {_WHERE}") from error
    if missing := [name for name in _VARIABLES if name not in content]:
        raise ValueError(f"{path} lacks {', '.join(missing)}; it must hold {_VARIABLES}. {_WHERE}")
    features, partial, target = (content[name] for name in _VARIABLES)
    candidates, truth = (
        m.T > 0 if m.shape[1] == len(features) else m > 0 for m in (partial, target)
    )
    if candidates.shape != truth.shape or len(truth) != len(features):
        raise ValueError(
            f"{path} must hold data [n, d], partial_target [c, n] and target [c, n], got "
            f"{features.shape}, {partial.shape} and {target.shape}."
        )
    if len(wrong := np.flatnonzero(truth.sum(axis=1) != 1)):
        raise ValueError(f"target in {path} does not mark exactly one class for row {wrong[0]}.")
    return PartialLabels(
        np.ascontiguousarray(features, np.float64),
        np.ascontiguousarray(candidates),
        truth.argmax(axis=1).astype(np.int32),
    )
