"""Fitting a classifier to labels whose noise is unknown.

`svdjax.fit_head` is the usual entry. It prepares a `TrainingSet`, runs `svdjax.estimator` on it
through `fit_training_set`, and wraps the result.
"""

from svdjax.estimator.scaling import Scaling
from svdjax.estimator.settings import Settings
from svdjax.fit.annotations import SideInformation, validate_verified
from svdjax.fit.feature_maps import TERMS
from svdjax.fit.head import Head, Lift
from svdjax.fit.label_issues import LabelIssues, NoiseEstimate
from svdjax.fit.linear_heads import (
    HeadWeights,
    compute_constant_direction,
    distill_head,
    distill_heads,
    fit_discriminant_head,
    fit_ridge_heads,
)
from svdjax.fit.pipeline import FitArtifacts, fit_training_set
from svdjax.fit.result import HeadFit
from svdjax.fit.training_set import TrainingSet, check_limits, sample_rows

__all__ = [
    "TERMS",
    "FitArtifacts",
    "Head",
    "HeadFit",
    "HeadWeights",
    "LabelIssues",
    "Lift",
    "NoiseEstimate",
    "Scaling",
    "Settings",
    "SideInformation",
    "TrainingSet",
    "check_limits",
    "compute_constant_direction",
    "distill_head",
    "distill_heads",
    "fit_discriminant_head",
    "fit_ridge_heads",
    "fit_training_set",
    "sample_rows",
    "validate_verified",
]
