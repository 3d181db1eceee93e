"""Models and a trainer for learning from wrong or ambiguous labels. See docs/training.md."""

from svdjax.losses import candidate_weights
from svdjax.training.augment import crop_and_flip
from svdjax.training.checkpoints import load_checkpoint
from svdjax.training.features import activations
from svdjax.training.mlp import MLP
from svdjax.training.networks import merge_variables
from svdjax.training.objective import weighted_cross_entropy
from svdjax.training.pretrained import load_pretrained
from svdjax.training.recipe import Recipe
from svdjax.training.refit import refit_singular_values
from svdjax.training.resnet import ResNet
from svdjax.training.soft_labels import fit_soft_labels
from svdjax.training.trainer import Trained, train

__all__ = [
    "MLP",
    "Recipe",
    "ResNet",
    "Trained",
    "activations",
    "candidate_weights",
    "crop_and_flip",
    "fit_soft_labels",
    "load_checkpoint",
    "load_pretrained",
    "merge_variables",
    "refit_singular_values",
    "train",
    "weighted_cross_entropy",
]
