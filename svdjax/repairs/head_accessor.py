"""Reading the head of a parameter tree as float64 arrays, and writing it back."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.types import PyTree
from svdjax.fit import HeadWeights
from svdjax.trees.layers import Layer, get_uneditable_reason


@dataclasses.dataclass(frozen=True, eq=False)
class HeadAccessor:
    """A dense layer of a tree. One with a single output is read as the logit of class 1 of 2.

    Attributes:
        params: The tree.
        layer: The head.
        scale: The factor by which the model multiplies this layer's outputs.
    """

    params: PyTree
    layer: Layer
    scale: float = 1.0

    @functools.cached_property
    def weights(self) -> HeadWeights:
        """The current kernel and bias."""
        layer, bias = self.layer, self.layer.bias(self.params)
        bias = np.zeros(layer.outputs) if bias is None else bias
        if bias.shape != (layer.outputs,):
            raise ValueError(f"The head {layer} has a bias of {len(bias)}; is it transposed?")
        matrix = np.vstack([np.asarray(x, np.float64) for x in (layer.kernel(self.params), bias)])
        checks.check_finite(matrix := self.scale * matrix, f"the head {layer.path!r}")
        matrix = np.hstack([0 * matrix, matrix]) if layer.outputs == 1 else matrix
        return matrix[:-1], matrix[-1]

    @property
    def class_count(self) -> int:
        """c."""
        return max(self.layer.outputs, 2)

    def is_untrained(self) -> bool:
        """Returns whether the head is still as an initialiser leaves it.

        That is a constant kernel, or one of independent entries beside a bias that is exactly zero
        or within PyTorch's bounds. Training leaves neither.
        """
        (kernel, bias), (d, c) = self.weights, (self.layer.inputs, self.layer.outputs)
        kernel, bias = kernel[:, -c:] / self.scale, bias[-c:] / self.scale
        if not np.ptp(kernel):
            return True
        is_bounded = max(abs(kernel).max(), abs(bias).max()) <= d**-0.5 < 2 * kernel.std()
        if self.layer.bias_leaf is None or (bias.any() and not is_bounded):
            return False
        # The spectrum of a random matrix lies within these limits (Davidson and Szarek, 2001).
        values = np.linalg.svdvals(kernel) / np.sqrt(np.mean(kernel**2))
        low, high = max(abs(d**0.5 - c**0.5) - 3, 1e-3), d**0.5 + c**0.5 + 3
        norms = np.linalg.norm(kernel, axis=0)
        is_constructed = not kernel.all() or (c > 1 and np.ptp(norms) < 1e-3 * norms.mean())
        return bool(low < values[-1] and values[0] < high and not is_constructed)

    def check_editable(self) -> None:
        """Raises if the head is quantised or tied."""
        if reason := get_uneditable_reason(self.params, self.layer):
            raise ValueError(f"The head {self.layer.path!r} {reason}.")

    def replace_weights(self, weights: HeadWeights) -> "HeadAccessor":
        """Returns the accessor of a tree with this head, rounded to the tree's dtype."""
        if self.layer.outputs == 1:
            weights = np.diff(weights[0]), np.diff(weights[1])
        # A candidate that overflows the stored dtype is clipped, and then evaluates badly.
        limit = float(jnp.finfo(self.layer.kernel(self.params).dtype).max)
        clipped = (np.clip(array / self.scale, -limit, limit) for array in weights)
        return dataclasses.replace(self, params=self.layer.replace_weights(self.params, *clipped))
