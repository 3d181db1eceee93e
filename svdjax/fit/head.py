"""`Head`: a fitted classifier, as a pytree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from svdjax.arrays import backend, checks, lazy
from svdjax.arrays.types import Array
from svdjax.estimator.scaling import Scaling, scale_features
from svdjax.fit.sparse import validate_sparse
from svdjax.inputs import forms

if TYPE_CHECKING:
    from svdjax.inputs.schema import Schema

BLOCK_ROWS = 8192


class Lift(NamedTuple):
    """A non-linear classifier: the sum of its terms' scores for the scaled features, and a bias."""

    scaling: Scaling
    terms: tuple[Any, ...]  # Each is one of `svdjax.fit.TERMS`.
    bias: Array  # [c].
    columns: Any  # [c], the column of the terms' logits that each class takes, as floats.


@backend.jit_if_jax
def _compute_lifted_logits(features: Array, lift: Lift) -> Any:
    """The scores [m, c] of features [m, d] under a `Lift`."""
    x, xp = scale_features(features, lift.scaling), backend.get_namespace(features, lift)
    total = sum(term.compute_logits(x) for term in lift.terms)
    # Clipping would hide a cell that is not finite.
    nan_or_zero = (0 * features).sum(axis=1, keepdims=True).astype(x.dtype)
    return xp.take(total, lift.columns.astype(np.int32), axis=1) + lift.bias[None, :] + nan_or_zero


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """A classifier: softmax(features @ kernel + bias), or that of its `lift` if it has one.

    NumPy features are checked and scored on the host, a block at a time. JAX features are scored
    where they are. It is a pytree, so it can be an argument of a jitted function.

    Attributes:
        kernel: [d, c], of the best linear head.
        bias: [c].
        lift: The stack with non-linear learners, if they improved the likelihood; or the linear
            head on clipped features, if they have heavy tails.
        names: The classes' names, if the labels were names.
        encoding: How a table, texts or images become features, if it was fitted to those. It
            takes them in the same form, or their features as an array. A row with nothing that can
            be read gets NaN for scores, and -1 or None for its class.
    """

    task: ClassVar[str] = "classification"
    kernel: np.ndarray
    bias: np.ndarray
    lift: Lift | None = None
    names: tuple[Any, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    encoding: Schema | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def classes(self) -> np.ndarray:
        """[c], what each column of the scores stands for: a name, or else its index."""
        return np.arange(len(self.bias)) if self.names is None else np.array(self.names, object)

    def named(self, indices: Array) -> Any:
        """Class indices in the labels' own form. Among names, -1 becomes None."""
        if self.names is None or checks.is_traced(indices):
            return indices
        return np.array([*self.names, None], object)[np.asarray(indices)]

    def logits(self, features: Array) -> Array:
        """The logits [..., c] of features [..., d]."""
        return self._map_logits(features, lambda scores: scores)

    def predict(self, features: Array) -> Array:
        """The likeliest class [n] of each row. Under a trace it is an index, and -1 for NaN."""
        return self.named(
            self._map_logits(features, lambda s: (s.argmax(1) + 1) * (s == s).all(1) - 1)
        )

    def predict_proba(self, features: Array) -> Array:
        """The probability [n, c] of each true class, which is not that of each noisy label."""
        on_host = backend.get_namespace(features, self.kernel) is np
        softmax = scipy.special.softmax if on_host else lazy.jax.nn.softmax
        return self._map_logits(features, lambda scores: softmax(scores, axis=1))

    def _map_logits(self, features: Array, finish: Callable[[Any], Any]) -> Array:
        blank = None
        if self.encoding and not forms.is_numeric(features):
            features, blank = self.encoding.encode(features)
        sparse = scipy.sparse.issparse(features)
        if not sparse and (array := checks.as_real_array(features, "features")).ndim not in (0, 2):
            result = self._map_logits(array.reshape(-1, array.shape[-1]), finish)
            return result.reshape(*array.shape[:-1], *result.shape[1:])[()]
        x: Any = (validate_sparse if sparse else checks.validate_matrix_shape)(
            features, "features", "[n, d]"
        )
        if x.shape[1] != (width := len(self.kernel)):
            raise ValueError(f"features has shape {x.shape}, but the head takes {width} columns.")
        if not sparse:
            checks.check_finite(x, "features")
        if backend.get_namespace(x, self.kernel) is not np:
            scores = self._compute_logits(x)
            return finish(scores + 0 * scores)

        def score_block(rows: slice) -> Any:
            block = x[rows].toarray() if sparse and self.lift else x[rows]
            block = block if sparse else np.asarray(block)
            result = self._compute_logits(block)
            return finish(result if blank is None else np.where(blank[rows, None], np.nan, result))

        starts = range(0, x.shape[0], BLOCK_ROWS)
        return np.concatenate([score_block(slice(start, start + BLOCK_ROWS)) for start in starts])

    def _compute_logits(self, x: Array) -> Any:
        return (
            _compute_lifted_logits(x, self.lift)
            if self.lift
            else _compute_linear_logits(x, self.kernel, self.bias)
        )


@backend.jit_if_jax
def _compute_linear_logits(features: Array, kernel: Array, bias: Array) -> Any:
    return features @ kernel + bias[None, :]
