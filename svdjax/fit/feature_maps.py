"""The non-linear learners' features. With a `kernel` [w, c], each is a term of a `Lift`.

Their class and field names are part of the saved format. Indices are held as floats, so that
`jax.grad` can take a whole head.
"""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array, PyTree
from svdjax.fit.neighbors import Voters, project_to_sphere
from svdjax.fit.subspaces import Subspaces


class Linear(NamedTuple):
    """The scaled features themselves."""

    kernel: Array

    def compute_logits(self, x: Array) -> Array:
        """[m, c] for scaled features [m, d]."""
        return x @ self.kernel


class Ramps(NamedTuple):
    """The features, then k linear splines that each rise between two values of one column."""

    columns: Array
    starts: Array
    slopes: Array
    heights: Array
    kernel: PyTree = None

    def transform(self, x: Array) -> Array:
        """[m, d + k]."""
        xp = get_namespace(self, x)
        cells = xp.take(x, self.columns.astype(np.int32), axis=1)
        rising = (cells - self.starts[None, :]) * self.slopes[None, :]
        return xp.concatenate([x, xp.clip(rising, 0, self.heights[None, :])], axis=1)

    def compute_logits(self, x: Array) -> Array:
        """[m, c] for scaled features [m, d]."""
        return self.transform(x) @ self.kernel


class Prototypes(NamedTuple):
    """RBF features exp(gamma (u . centre - 1)), for the row u on a unit sphere."""

    projection: Array  # [d + 1, r].
    centres: Array  # [k, r], each the mean of several rows, scaled to length 1.
    gamma: Array
    kernel: PyTree = None

    def transform(self, x: Array) -> Array:
        """[m, k]."""
        xp, scaled = get_namespace(self, x), self.centres * self.gamma
        exponents = project_to_sphere(x, self.projection) @ scaled.T
        exponents -= self.gamma
        return xp.exp(exponents, **({"out": exponents} if xp is np else {}))

    def compute_logits(self, x: Array) -> Array:
        """[m, c] for scaled features [m, d]."""
        return self.transform(x) @ self.kernel


class Radial(NamedTuple):
    """A term of heads that earlier releases saved: z = x / length, and its Nystrom features."""

    length: Array  # [d]; inf for a column that is left out.
    landmarks: Array  # [k, d].
    projection: Array  # [k, k'].
    kernel: Array

    def compute_logits(self, x: Array) -> Array:
        """[z, exp(-|z - landmark|^2 / 2) @ projection] @ kernel, for scaled features [m, d]."""
        xp, z, landmarks = get_namespace(self, x), x / self.length[None, :], self.landmarks
        halves = z @ landmarks.T - (z * z).sum(1)[:, None] / 2 - (landmarks**2).sum(1)[None, :] / 2
        similarities = xp.exp(xp.clip(halves, backend.MIN_LOGIT, 0))
        return xp.concatenate([z, similarities @ self.projection], axis=1) @ self.kernel


TERMS = {
    "linear": Linear,
    "ramps": Ramps,
    "prototypes": Prototypes,
    "radial": Radial,
    "subspaces": Subspaces,
    "voters": Voters,
}
"""The terms of a `Lift`, by their names in a saved head."""
INDEX_FIELDS = ("columns", "classes", "given")
"""The fields that a saved head holds as integers."""
