"""The estimator as a pure program of fixed shapes. It sees arrays only.

    state = init_state(spaces, dataset, class_count=c)
    for _ in range(settings.iterations):
        state = update_state(state, dataset, settings)  # One EM iteration.
    result = compute_result(state, dataset, settings)

NumPy runs it on host arrays and JAX on its own, traced or not. docs/mathematics.md has the
equations. Arrays with a value for each class and row are class-major, [c, m], because NumPy reduces
fastest over a leading axis.
"""

from svdjax.estimator.data import Batch, Dataset
from svdjax.estimator.em import State, init_state, update_state
from svdjax.estimator.linear import LINEAR_PENALTIES
from svdjax.estimator.result import Result, compute_result, export_stack
from svdjax.estimator.scaling import Scaling, fit_scaling, scale_features
from svdjax.estimator.settings import Settings
from svdjax.estimator.spaces import Space, compute_leverages, fit_array_space
from svdjax.estimator.stacking import StackingProblem, build_problem, fit_weights, match_class_prior
from svdjax.estimator.transition import (
    NoiseModel,
    build_transition,
    compute_likelihood,
    compute_noise_rates,
    compute_posterior,
)

__all__ = [
    "LINEAR_PENALTIES",
    "Batch",
    "Dataset",
    "NoiseModel",
    "Result",
    "Scaling",
    "Settings",
    "Space",
    "StackingProblem",
    "State",
    "build_problem",
    "build_transition",
    "compute_leverages",
    "compute_likelihood",
    "compute_noise_rates",
    "compute_posterior",
    "compute_result",
    "export_stack",
    "fit_array_space",
    "fit_scaling",
    "fit_weights",
    "init_state",
    "match_class_prior",
    "scale_features",
    "update_state",
]
