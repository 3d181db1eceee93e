"""The estimator's input: batches of rows, and sums over them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from svdjax.arrays import backend, lazy, threads
from svdjax.arrays.lazy import jax, jnp
from svdjax.arrays.types import Array, PyTree

MIN_PARALLEL_BATCHES = 4
"""With fewer batches, one thread for each would leave cores idle."""
_UNSET: Any = None
"""The default of a field that is filled in before the batch is used."""


class Batch(NamedTuple):
    """m rows.

    Attributes:
        features: For each learner, its features [m, d].
        leverages: For each learner, `spaces.compute_leverages` [k + 1, m].
        labels: Class indices [m], or a distribution over the labels [c, m].
        weights: [m], the sample weights. A row of weight 0 is scored and takes no other part.
        own_weights: [m], the weight with which a row's label acts on its own logits: its own and
            that of its duplicates. It is 0 for a row that its learners never see.
        folds: [m], the learners that score a row and are not fitted to it; None if there is one
            set of learners, whose logits are then corrected by leave-one-out formulas.
        log_probabilities: [p, c, m], out-of-sample, from p other models; or None.
    """

    features: tuple[Array, ...]
    leverages: tuple[Array, ...]
    labels: Array = _UNSET
    weights: Array = _UNSET
    own_weights: Array = _UNSET
    folds: Array | None = None
    log_probabilities: Array | None = None


class Dataset(NamedTuple):
    """All rows, and a sample of them on which the few stacking and noise weights are fitted.

    Attributes:
        batches: As `scan_batches` takes them.
        sample: Some of the rows again. If it is None, there is one batch and that is the sample.
        discreteness: [d], `scaling.measure_discreteness` of the first learner's columns.
    """

    batches: Any
    sample: Batch | None = None
    discreteness: Array | int = 0

    def get_sample(self) -> Batch:
        """The sample, or the only batch."""
        if self.sample or isinstance(self.batches, Batch):
            return self.sample or backend.map_tree(lambda array: array[0], self.batches)
        return next(iter(self.batches))


def scan_batches(function: Callable[..., tuple[Any, Any]], batches: Any, *others: PyTree) -> tuple:
    """Applies `function(batch, *other)` to each batch: the one way in which rows are read.

    Args:
        function: Returns the batch's outputs, and a nested tuple of sums. Either may be None.
        batches: JAX arrays, or a tuple of them, stacked along a leading axis for `lax.scan`. Or
            any other collection of batches, such as a stream; NumPy then works on several at once.
        others: One item for each batch, such as the outputs of an earlier call.

    Returns:
        The outputs of all batches, stacked or in a list, and the total of the sums.
    """
    if isinstance(batches, Batch) or lazy.is_array(batches):
        return _scan_stacked(function, (batches, *others))
    arguments = zip(batches, *others, strict=True)
    if is_parallel(batches):
        results = threads.map_in_parallel(lambda item: function(*item), arguments)
    elif getattr(batches, "on_device", False):
        results = (jax.device_get(function(*item)) for item in arguments)
    else:
        results = (function(*item) for item in arguments)
    outputs, total = [], None
    for output, sums in results:
        outputs.append(output)
        total = sums if total is None else backend.map_tree(operator.add, total, sums)
    return outputs, total


def is_parallel(batches: Any) -> bool:
    """Whether `scan_batches` gives each of these host batches a thread."""
    return len(batches) >= MIN_PARALLEL_BATCHES and not getattr(batches, "on_device", False)


def _scan_stacked(function: Callable[..., tuple[Any, Any]], stacked: tuple) -> tuple:
    def add(total: Any, arguments: tuple) -> tuple[Any, Any]:
        output, sums = function(*arguments)
        return jax.tree.map(operator.add, total, sums), output

    first = jax.tree.map(lambda array: array[0], stacked)
    if len(jax.tree.leaves(stacked)[0]) == 1:
        output, total = function(*first)
        return jax.tree.map(lambda array: array[None], output), total
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *first)[1])
    total, outputs = jax.lax.scan(add, zeros, stacked)
    return outputs, total
