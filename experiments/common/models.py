"""What the paper's three experiments share: the data, the noisy labels and the trained models."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from matplotlib.figure import Figure

from experiments.common import harness, noises
from svdjax import datasets, training
from svdjax.files.outputs import write_atomically
from svdjax.training.checkpoints import compute_digest


@dataclasses.dataclass(frozen=True)
class Setup:
    """The data, the model and how it is trained."""

    dataset: str = "cifar100"
    """cifar100, cifar10, fashion-mnist, digits, or tfds:NAME."""
    data: Path = Path("data")
    """The directory of the data set. CIFAR is downloaded into it if it is not there."""
    rows: int | None = None
    """Use only this many training images, and as many test images, drawn at random."""
    validation_share: float = 0.05
    """The fraction of the training rows that no model trains on. Their labels are just as noisy."""
    backbone: str | None = None
    """A pretrained ResNet, by name or directory, whose frozen features replace the images."""
    image_size: int = 160
    """The pixels a side at which the backbone sees the images."""
    model: Literal["mlp", "resnet"] = "mlp"
    """What is trained: an MLP, on the backbone's features if there is one, or a ResNet."""
    hidden: tuple[int, ...] = ()
    """The hidden widths of the MLP; none make it the linear model."""
    depth: int = 34
    """Of the ResNet."""
    stem: Literal["cifar", "imagenet"] = "cifar"
    """The ImageNet stem shrinks the image four times, which a CPU needs."""
    width: int = 64
    """The channels of the ResNet's first stage."""
    recipe: training.Recipe = dataclasses.field(default_factory=training.Recipe)
    save_every: int = 10
    """Epochs between checkpoints."""

    def __post_init__(self) -> None:
        if self.model == "resnet" and self.backbone is not None:
            raise ValueError("a ResNet trains on images, not on features: pass --backbone None")
        if not 0 <= self.validation_share < 1 or (self.rows is not None and self.rows < 1):
            raise ValueError("validation_share must be in [0, 1), and rows at least 1")


QUICK = Setup("digits", validation_share=0.2, hidden=(32,), recipe=training.Recipe(epochs=10))
CPU = Setup(backbone="timm/resnet34.a1_in1k", save_every=30)
THIN = Setup(
    model="resnet",
    stem="imagenet",
    width=16,
    recipe=training.Recipe(epochs=18, batch_size=128, augment=True),
    save_every=3,
)
PAPER = Setup(
    model="resnet",
    recipe=training.Recipe(
        epochs=500,
        learning_rate=0.05,
        schedule="constant",
        weight_decay=1e-3,
        decay_all_parameters=True,
    ),
)
H100 = Setup(
    model="resnet",
    recipe=training.Recipe(epochs=30, batch_size=512, learning_rate=0.2, augment=True),
    save_every=5,
)


class Run(NamedTuple):
    """A trained model's variables, and its activations by layer on the three parts of the data."""

    variables: dict[str, Any]
    train: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]
    test: dict[str, np.ndarray]


def load(dataset: str, directory: Path) -> datasets.Dataset:
    """The data set that `Setup.dataset` names."""
    if dataset.startswith("tfds:"):
        return datasets.load_tfds(dataset.removeprefix("tfds:"), directory)
    loaders: dict[str, Any] = {
        "cifar100": datasets.load_cifar100,
        "cifar10": datasets.load_cifar10,
        "fashion-mnist": datasets.load_fashion_mnist,
        "digits": lambda _: datasets.load_digits(),
    }
    if dataset not in loaders:
        raise SystemExit(f"unknown dataset {dataset!r}; choose {', '.join(loaders)} or tfds:NAME")
    return loaders[dataset](directory)


def _hash_training_code() -> str:
    return harness.compute_code_digest(training)


def load_frozen_features(setup: Setup, images: np.ndarray, out: Path) -> np.ndarray:
    """The backbone's features, saved in parts that are named after all they depend on."""
    assert setup.backbone
    size = setup.image_size
    model, variables = training.load_pretrained(setup.backbone, image_size=size)
    weights, parts = [compute_digest(variables), _hash_training_code()], []
    for part in np.split(images, range(10_000, len(images), 10_000)):
        path = (
            out / "features" / f"{harness.hash_settings([weights, size, compute_digest(part)])}.npy"
        )
        if not path.exists():
            features = training.activations(model, variables, part)["features"]
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path, [".npy"], overwrite=True) as temporary:
                np.save(temporary, features)
        parts.append(np.load(path))
    return np.concatenate(parts)


class Study:
    """A setup's data, split into training, validation and test rows, and the models trained on it.

    Attributes:
        true_labels: The classes of all the data set's training images, in its own order.
        train_rows, validation_rows: Which of those images play each part.
    """

    def __init__(self, setup: Setup, out: Path, data: datasets.Dataset | None = None) -> None:
        data = data or load(setup.dataset, setup.data)
        self.setup, self.out = setup, out
        self.true_labels, self.num_classes = data.y_train, len(data.class_names)
        self._pixels, rng = data.x_train, np.random.default_rng(0)
        used, test = (
            np.sort(rng.permutation(len(y))[: setup.rows]) for y in (data.y_train, data.y_test)
        )
        x, x_test = data.x_train[used], data.x_test[test]
        if setup.backbone is not None:
            x, x_test = (load_frozen_features(setup, images, setup.data) for images in (x, x_test))
        held_out = rng.permutation(len(used)) < round(setup.validation_share * len(used))
        self.train_rows, self.validation_rows = used[~held_out], used[held_out]
        self.inputs = x[~held_out], x[held_out], x_test
        self.test_labels = data.y_test[test]
        self._digest = compute_digest([self.inputs, self.test_labels])

    @property
    def model(self) -> nn.Module:
        if self.setup.model == "resnet":
            return training.ResNet(
                self.num_classes, self.setup.depth, self.setup.stem, self.setup.width
            )
        return training.MLP(self.num_classes, self.setup.hidden)

    def draw_noisy_labels(self, kind: str, rate: float, seed: int) -> np.ndarray:
        """Labels under one of `noises.NOISES`; at rate 0, `true_labels` itself."""
        truth = self.true_labels
        return noises.draw_labels(kind, rate, truth, self._pixels, seed, self.num_classes)

    def _describe_run(self, labels: np.ndarray, seed: int) -> list[Any]:
        given = compute_digest([labels[self.train_rows], labels[self.validation_rows]])
        return [repr(self.model), self.setup.recipe, self._digest, given, seed, jax.device_count()]

    def train(self, labels: np.ndarray, seed: int, start: int | None = None) -> Run:
        """Trains on the training rows of `labels`, or picks up where an earlier call stopped.

        With `start`, the initial weights are those of that seed.
        """
        identity, initial = self._describe_run(labels, seed), None
        if start is not None:
            identity.append(start)
            initial = jax.jit(self.model.init)(jax.random.key(start), self.inputs[0][:1])
        variables = training.train(
            self.model,
            self.inputs[0],
            labels[self.train_rows],
            self.setup.recipe,
            seed=seed,
            variables=initial,
            checkpoint=self.out
            / "checkpoints"
            / harness.hash_settings([identity, _hash_training_code()]),
            save_every=self.setup.save_every,
        ).variables
        layers = (
            training.activations(self.model, variables, x) if len(x) else {} for x in self.inputs
        )
        return Run(variables, *layers)

    def measure_cached(self, measure: Any, labels: np.ndarray, seed: int, **options: Any) -> Any:
        """`measure(self, run, labels, **options)`, read back if the same code has done that."""
        settings = [measure.__name__, options, *self._describe_run(labels, seed)]
        return harness.load_or_compute(
            self.out, settings, lambda: measure(self, self.train(labels, seed), labels, **options)
        )

    def accuracy(self, scores: Any) -> np.ndarray:
        """The test accuracy in % of scores [..., m, c]."""
        return 100 * np.mean(np.argmax(scores, axis=-1) == self.test_labels, axis=-1)


def create_panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes of `size` inches each, which needs no display."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=90, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
