"""A centre, a unit and a limit for each column, which a few extreme cells cannot move."""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array

SAMPLE_SIZE = 2048
"""Rows enough for a median and a 95% quantile."""
MIN_RELATIVE_UNIT = 1e-6
"""A column that varies this much less than the median one holds only rounding error."""


class Scaling(NamedTuple):
    """Maps a cell to clip((x - centre) / unit, -limit, limit). Each field is [d]."""

    centre: Array
    unit: Array  # inf for a column that is ignored.
    limit: Array


@backend.jit_if_jax
def scale_features(features: Array, scaling: Scaling) -> Array:
    """Features [..., d] as every learner sees them, in the dtype of `scaling.limit`."""
    centre, unit, limit = (part.reshape(*[1] * (features.ndim - 1), -1) for part in scaling)
    x = features - centre
    x /= unit
    if isinstance(x, np.ndarray):
        return np.clip(x, -limit, limit, out=x).astype(limit.dtype, copy=False)
    return x.clip(-limit, limit).astype(limit.dtype)


@backend.jit_if_jax
def fit_scaling(sample: Array, extent: Array, clip: float) -> tuple[Scaling, Array]:
    """Measures each column from its median, in units of the deviations that it does have.

    The unit is E[v^2] / E|v| of the clipped deviations v. That is near the standard deviation of a
    dense column, but is the size of a typical entry of a sparse one, so rare words stay rare.

    Args:
        sample: [m, d], some of the rows.
        extent: [d], the range of all rows: the unit of a column that is constant in the sample.
        clip: `Settings.clip`.

    Returns:
        The scaling, and the number of distinct values [d] in each column of the sample.
    """
    xp, count = get_namespace(sample, extent), len(sample)
    columns = xp.sort(sample.T.copy(), axis=1)
    centre = columns[:, count // 2]
    deviations = xp.sort(abs(columns - centre[:, None]), axis=1)
    varied = (deviations > 0).sum(axis=1)
    index = count - 1 - (xp.maximum(varied - 1, 0) + 19) // 20
    typical = xp.take_along_axis(deviations, index[:, None], axis=1)[:, 0]
    typical = xp.where(varied > 0, typical, xp.where(extent > 0, extent, 1))
    relative = xp.minimum(deviations, clip * typical[:, None]) / typical[:, None]
    ratio = xp.where(varied > 0, (relative**2).sum(1) / xp.maximum(relative.sum(1), 1), 1)
    unit, live_count = typical * ratio, (extent > 0).sum()
    median = xp.sort(xp.where(extent > 0, unit, 0))[-1 - live_count // 2]
    unit = xp.where((extent > 0) & (unit > MIN_RELATIVE_UNIT * median), unit, np.inf)
    return Scaling(centre, unit, clip / ratio), (columns[:, 1:] > columns[:, :-1]).sum(axis=1) + 1


def measure_discreteness(value_counts: Array) -> Array:
    """[d], near 1 for a column of up to about six values, and near 0 for a continuous one."""
    return 1 / (1 + (value_counts / 6) ** 4)


def unscale_head(scaling: Scaling, kernel: Array, bias: Array) -> tuple[Array, Array]:
    """A kernel [c, d] and bias [c] on scaled features, as [d, c] and [c] on the given ones."""
    kernel = kernel.T / scaling.unit[:, None]
    return kernel, bias - scaling.centre @ kernel
