"""The small convolutional networks that `repair` is measured on, and how they are trained."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from experiments.common import noises
from svdjax import datasets, training

DEPTHS = ("middle", "late", "last")
NOISES = {"cnn-symmetric40": "symmetric40", "cnn-proden05": "partial5"}
TRAINED_FRACTION = 0.95
"""The rest of the training images are validation rows."""


class SmallResNet(nn.Module):
    """Six convolutions. It sows its activations at three depths, of which the head reads `last`."""

    num_classes: int = 100

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = (images / 255 - 0.48) / 0.27
        for stage, width in enumerate((48, 128, 256)):
            middle = x
            late = nn.relu(nn.Conv(width, (3, 3), 2, padding=1, name=f"conv{2 * stage}")(x))
            x = late + nn.relu(nn.Conv(width, (3, 3), padding=1, name=f"conv{2 * stage + 1}")(late))
        half = (middle.shape[1] // 2, middle.shape[2] // 2)
        quarters = nn.avg_pool(middle, half, half).reshape(len(x), -1)
        pooled = quarters, late.mean(axis=(1, 2)), x.mean(axis=(1, 2))
        for name, values in zip(DEPTHS, pooled, strict=True):
            if not self.is_initializing():
                self.sow("activations", name, values)
        return nn.Dense(self.num_classes, name="head")(pooled[-1])


def build(name: str, images: datasets.Dataset, epochs: int, directory: Path) -> dict[str, Any]:
    """Trains one of `NOISES` and saves its weights. Returns its head, activations and labels."""
    labels = noises.draw_by_name(NOISES[name], images.y_train, images.x_train)
    observed, model = round(TRAINED_FRACTION * len(labels)), SmallResNet(len(images.class_names))
    recipe = training.Recipe(epochs, batch_size=128, learning_rate=0.05, augment=True)
    variables = training.train(
        model, images.x_train[:observed], labels[:observed], recipe
    ).variables
    (directory / "networks").mkdir(exist_ok=True)
    weights = traverse_util.flatten_dict(variables["params"], sep="/")
    np.savez(directory / "networks" / f"{name}.npz", **weights)

    result = {**variables["params"]["head"], "y_test": images.y_test}
    result |= {"labels_train": labels[:observed], "labels_validation": labels[observed:]}
    split_rows = {"train": images.x_train[:observed], "validation": images.x_train[observed:]}
    for split, x in (split_rows | {"test": images.x_test}).items():
        layers = training.activations(model, variables, x)
        result |= {f"{depth}_{split}": layers[depth] for depth in DEPTHS}
    return result
