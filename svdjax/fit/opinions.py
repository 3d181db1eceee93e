"""Second opinions: evidence about the classes from sources that never saw the labels.

Stacking weighs a source by how well it predicts the labels, and so ignores one that disagrees with
their systematic errors. Here each source's logits are added to the stack's, as independent
evidence.
"""

import numpy as np

from svdjax.arrays import backend, shards
from svdjax.arrays.types import Array
from svdjax.estimator import stacking, transition
from svdjax.estimator.result import Result
from svdjax.fit.program import Program
from svdjax.fit.training_set import TrainingSet

DESCRIPTION_WEIGHT = 0.3
"""Of class descriptions that predict the labels well, relative to the stack's standard deviation.
They see the same features as the stack, and are usually less accurate."""
NEWTON_STEPS = 8


def apply_opinions(
    program: Program, result: Result, log_probabilities: np.ndarray | None
) -> tuple[Result, np.ndarray]:
    """Returns the result with the opinions, and the change [c, n] in its out-of-sample logits.

    `log_probabilities` [p, c, n] are the other models', whose stacking weights `result` holds.
    """
    data, noise = program.data, backend.map_tree(np.asarray, result.state.noise)
    logits = np.log(data.blocks.join(result.probabilities))
    centered, opinion = _center(logits), np.zeros_like(logits)
    if log_probabilities is not None:
        stacked = shards.to_host(result.state.stacking_weights)[-1 - len(log_probabilities) : -1]
        for source, weight in zip(log_probabilities, stacked, strict=True):
            scale = _fit_point(program, source, noise, is_scale_free=True, noise_penalty=0)[0][0]
            opinion += max(min(scale, 1) - weight, 0) * source / len(stacked)
    if data.side.description_scores is not None:
        scores = _center(data.side.description_scores.T[data.classes].astype(logits.dtype))
        scores /= scores.std() + 1e-12
        scale = _fit_point(program, scores, noise, is_scale_free=True, noise_penalty=None)[0][0]
        opinion += DESCRIPTION_WEIGHT * min(scale, 1) * centered.std() * scores
    # What an opinion shares with the stack must not count twice.
    slope = max(np.vdot(opinion, centered) / (np.vdot(centered, centered) + 1e-12), 0)
    change = (opinion - slope * logits) / (1 + slope)
    p = backend.softmax(logits + change)[0]
    if change.any():
        penalty = data.settings.noise_penalty
        point, noise = _fit_point(program, np.log(p), noise, False, penalty)
        noise = noise._replace(weights=point[2:])
    state = result.state._replace(noise=noise)
    return result._replace(state=state, probabilities=data.blocks.split(p)), change


def regress_on_features(data: TrainingSet, targets: np.ndarray) -> tuple[Array, Array]:
    """Returns the kernel [c, d] and bias [c] on the scaled features that fit targets [c, n]."""
    moments = data.blocks.sum_products(targets * data.weights)
    space = backend.map_tree(np.asarray, data.space)
    variances = np.append(space.variances + space.rank / space.count, [1]).astype(moments.dtype)
    return space.export_head(space.project_moments(moments) / (space.count * variances))


def _center(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.mean(axis=1, keepdims=True)
    return logits - logits.mean(axis=0)


def _fit_point(
    program: Program,
    logits: np.ndarray,
    noise: transition.NoiseModel,
    is_scale_free: bool,
    noise_penalty: float | None,
) -> tuple[np.ndarray, transition.NoiseModel]:
    """The weights of logits [c, n], of the log prior and of the noise, which None keeps at 0."""
    rows = program.sample_rows
    logits, labels, weights = logits[:, rows], program.labels[..., rows], program.data.weights[rows]
    anchors = transition.count_anchors(backend.softmax(logits)[0], labels, weights)
    noise = noise._replace(confusions=transition.estimate_confusions(anchors))
    channels = np.stack([logits, 0 * logits + np.log(noise.frequencies)[:, None]])
    penalty = (noise_penalty or 0) * float(weights.sum()) ** 0.5
    problem = stacking.build_problem(channels, labels, weights, noise, penalty)
    start = [1, 0, 1, 0, 0, 0] if noise_penalty is None else [1, 0, 0.7, 0.1, 0.1, 0.1]
    is_free = np.array([is_scale_free] * 2 + [noise_penalty is not None] * 4)
    point = stacking.fit_weights(problem, np.array(start, logits.dtype), is_free, NEWTON_STEPS)[0]
    return np.asarray(point), noise
