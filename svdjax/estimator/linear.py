"""`fit_linear_head`: the estimator with its linear learners, as one pure function."""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend, checks
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.batches import validate_weights
from svdjax.arrays.labels import expand_labels, validate_labels
from svdjax.arrays.types import Array
from svdjax.estimator import label_quality, result, scaling, spaces
from svdjax.estimator.data import Batch, Dataset
from svdjax.estimator.operations import normalize, reduce_max
from svdjax.estimator.settings import Settings
from svdjax.estimator.stacking import validate_class_prior

LINEAR_PENALTIES = ((0.3, 2.5), (3.0, 0.25))
"""Each pair (a, b) gives a discriminant the ridge penalty a (rank / rows)^b. The first finds
classes that differ along weak directions, and the second is robust to few rows and to noise."""


class LinearHeadFit(NamedTuple):
    """What `fit_linear_head` returns.

    Attributes:
        kernel: [d, c]. The logits of the true class are features @ kernel + bias.
        bias: [c].
        transition: [c, c], the estimated frequency of label j among rows of class k, at [k, j].
        posterior: [n, c], P(class | features, labels), without the row's own effect on the head.
        label_quality: [n], the probability that the true class is among the row's labels.
    """

    kernel: Array
    bias: Array
    transition: Array
    posterior: Array
    label_quality: Array


def fit_linear_head(
    features: Array,
    labels: Array,
    *,
    num_classes: int | None = None,
    sample_weights: Array | None = None,
    class_prior: Array | None = None,
    settings: Settings | None = None,
) -> LinearHeadFit:
    """Fits a linear classifier and a transition matrix to noisy labels by EM.

    It is pure, and works under `jit`, `vmap`, `grad` and `scan`. NumPy arrays give NumPy arrays and
    compile nothing. It takes rows to be independent; `fit_head` also allows for duplicates and
    groups. docs/mathematics.md has the model. Under a trace a bad value makes the result NaN.

    Args:
        features: X [n, d].
        labels: Class indices [n], or candidate sets [n, c] with 1 for each candidate. A row with no
            candidate or with all of them takes no part in the fit.
        num_classes: c. Traced class indices need it.
        sample_weights: [n], at least 0. Only their ratios matter.
        class_prior: [c], the true classes' fractions, if they are known.
        settings: The constants of the method. They are static under `jit`.

    Examples:
        >>> import jax
        >>> rng, truth = np.random.default_rng(0), np.arange(600) % 3
        >>> x = 5 * np.eye(3)[truth] + rng.normal(size=(600, 3))
        >>> labels = np.where(rng.random(600) < 0.3, (truth + 1) % 3, truth)
        >>> fit = jax.jit(lambda x, y: fit_linear_head(x, y, num_classes=3))(x, labels)
        >>> bool((fit.posterior.argmax(axis=1) == truth).mean() > 0.99)
        True
    """
    x = checks.validate_matrix_shape(features, "features", "[n, d]")
    checks.check_finite(x, "features")
    checks.check_width(min(x.shape))
    y, class_count = validate_labels(labels, num_classes=num_classes, rows=len(x))
    checks.check_class_count(class_count)
    weights = validate_weights(sample_weights, len(x))
    if not checks.is_traced(y) and y.ndim == 2:
        checks.check_candidates(y)
    if not checks.is_traced(weights) and not checks.compute_extremes(weights)[1]:
        raise ValueError("sample_weights must not all be 0.")
    prior = validate_class_prior(class_prior, class_count)
    options = {"class_count": class_count, "settings": settings or Settings()}
    return _fit_linear_head(
        x, y, weights, prior, dtype=checks.get_working_dtype(x.dtype), **options
    )


@backend.jit_if_jax
def _fit_linear_head(
    x: Array,
    y: Array,
    weights: Array,
    prior: Array | None,
    class_count: int,
    settings: Settings,
    dtype: np.dtype,
) -> LinearHeadFit:
    xp = get_namespace(x, y, weights, prior)
    is_given = expand_labels(y, class_count, bool) if y.ndim == 1 else y.T != 0
    is_informative = is_given.any(axis=0) & ~is_given.all(axis=0)
    is_valid = is_informative.all() if y.ndim == 1 else ((y == 0) | (y == 1)).all()
    is_valid &= (weights >= 0).all() & xp.isfinite(x).all() & (weights * is_informative > 0).any()
    weights = xp.where(is_valid, weights * is_informative, 1).astype(dtype)
    counted = (weights > 0).sum()
    weights *= counted.astype(dtype) / weights.sum()
    labels = y if y.ndim == 1 else normalize((is_given & is_informative[None, :]).astype(dtype))

    x = xp.where(is_valid, x, 0).astype(xp.result_type(x.dtype, dtype))
    sample_size = min(len(x), scaling.SAMPLE_SIZE)
    ranks = (np.arange(sample_size) + 0.5).astype(dtype) * (counted.astype(dtype) / sample_size)
    sample = x[xp.argsort(weights == 0, stable=True)[ranks.astype(np.int32)]]
    scale, value_counts = scaling.fit_scaling(sample, reduce_max(x) + reduce_max(-x), settings.clip)
    x = scaling.scale_features(x, scale._replace(limit=scale.limit.astype(dtype)))
    space = spaces.fit_array_space(x, weights, np.array(LINEAR_PENALTIES, dtype))

    batch = Batch((x,), (spaces.compute_leverages(space, x),), labels, weights, weights)
    prior = None if prior is None else normalize(prior.astype(dtype))
    discreteness = scaling.measure_discreteness(value_counts).astype(dtype)
    arguments = (space,), Dataset([batch], None, discreteness), prior
    outputs = result.run_em(*arguments, settings=settings, class_count=class_count)
    (kernel,), bias = result.export_stack(outputs.state.learners, outputs.stack)
    (p,), noise = outputs.probabilities, outputs.state.noise
    posterior = result.compute_soft_labels(noise, p, labels)
    odds = label_quality.estimate_instance_noise_odds(noise, outputs.uncertainty)
    quality = label_quality.score_rows(
        p, posterior, is_given, noise.frequencies, odds
    ).label_quality
    counts, sizes = label_quality.count_labels(posterior, is_given, weights)
    matrix = (counts + 1e-6 * xp.eye(class_count, dtype=dtype)) / (sizes[:, None] + 1e-6)
    fields = *scaling.unscale_head(scale, kernel, bias), matrix, posterior.T, quality
    return LinearHeadFit(*(xp.where(is_valid, field, np.nan) for field in fields))
