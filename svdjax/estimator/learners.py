"""The base learners of one feature space: discriminants and a softmax regression."""

from collections.abc import Callable
from typing import NamedTuple

from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.estimator import discriminant, softmax
from svdjax.estimator.spaces import Space, compute_logits


class Learner(NamedTuple):
    """The models of one space. Each gives one channel of logits to the stack, the softmax last.

    Attributes:
        space: Its coordinates. There is a discriminant for each of its penalties.
        moments: [c, r + 1], the weighted sum of soft labels times coordinates.
        discriminant: The fitted discriminants.
        softmax: The softmax regression.
    """

    space: Space
    moments: Array
    discriminant: discriminant.Discriminant
    softmax: softmax.SoftmaxState

    @property
    def channel_count(self) -> int:
        """The number of models."""
        return len(self.space.penalties) + 1


def init_learner(space: Space, moments: Array) -> Learner:
    """From the given labels' `sum_cross_products` [c, d + 1]."""
    moments = space.project_moments(moments)
    state = softmax.init_softmax(space, moments)
    return Learner(space, moments, discriminant.fit_discriminant(space, moments), state)


def fit_learner(
    learner: Learner,
    sum_log_partition: Callable[[Array, Array], softmax.LogPartition],
    step_count: int,
) -> Learner:
    """The M-step. `sum_log_partition(kernel, bias)` makes one pass over the rows."""
    space, moments, _, state = learner

    def evaluate(head: Array) -> softmax.LogPartition:
        partition = sum_log_partition(*space.export_head(head))
        return partition._replace(gradient=space.project_moments(partition.gradient))

    state = softmax.minimize(space, state, moments, evaluate, step_count)
    return Learner(space, moments, discriminant.fit_discriminant(space, moments), state)


def stack_heads(learner: Learner) -> Array:
    """[channels, c, r + 1]."""
    xp = get_namespace(learner.moments)
    return xp.concatenate([learner.discriminant.head, learner.softmax.head[None]])


def export_channels(learner: Learner) -> tuple[Array, Array]:
    """The kernel [channels c, d] and bias [channels c] of all channels, on the features."""
    return learner.space.export_head(stack_heads(learner).reshape(-1, learner.moments.shape[1]))


def compute_channels(
    learner: Learner,
    head: tuple[Array, Array],
    features: Array,
    leverages: Array,
    targets: Array,
    feedback: Array,
) -> list[Array]:
    """Each model's leave-one-out logits, as arrays [channels, c, m] in order.

    Args:
        learner: The models.
        head: Their `export_channels`.
        features: [m, d].
        leverages: [k + 1, m], as in `compute_leverages`, times the weight of each row's own label.
        targets: [c, m], the soft labels that they were fitted to.
        feedback: A factor of at least 1 on the change that leaving a row out makes.
    """
    space, count = learner.space, len(learner.space.penalties)
    logits = compute_logits(features, *head).reshape(-1, *targets.shape)
    variances = softmax.compute_variances(space, learner.softmax)
    # A class's logit is best determined at its mean, so a row counts by its offset from there.
    means = learner.moments[:, :-1] / (abs(learner.moments[:, -1:]) + 1)
    within = get_namespace(means).maximum(space.variances[None, :] - means**2, 0)
    typical = (variances[:, :-1] * within).sum(axis=1) + variances[:, -1]
    direct = get_namespace(leverages).minimum(leverages[:-1], discriminant.MAX_LEVERAGE)
    total = feedback * direct / (1 + (feedback - 1) * direct)
    return [
        discriminant.compute_loo_logits(learner.discriminant, logits[:count], targets, total),
        softmax.compute_loo_logits(logits[-1], targets, feedback * typical, leverages[-1])[None],
    ]
