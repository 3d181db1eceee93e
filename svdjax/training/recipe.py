"""The settings of a training run."""

import dataclasses
from typing import Literal

import jax
import optax

from svdjax.losses import Loss, StatefulLoss

RecipeLoss = Literal["proden", "cross_entropy"] | Loss | StatefulLoss


@dataclasses.dataclass(frozen=True)
class Recipe:
    """SGD with momentum, by default at the batch size and momentum that PRODEN was published with.

    Attributes:
        epochs: Passes over the rows. Each is shuffled anew and leaves out a last, partial batch.
        loss: "proden" moves each row's target towards the candidate that the model prefers;
            "cross_entropy" keeps it uniform on the candidates. For single labels they are the same.
            Or any function of logits [m, c] and labels that returns [m], or a `StatefulLoss`.
        batch_size: Rows in a step, over all devices and processes together.
        learning_rate: The highest learning rate.
        schedule: "cosine" rises over the first 2% of the steps and then decays to 0.
        momentum: Of SGD.
        weight_decay: Times each kernel, added to its gradient.
        augment: Whether to crop and flip images at random.
        decay_all_parameters: Whether biases and batch norm decay too, as in PRODEN's code.
    """

    epochs: int = 30
    loss: RecipeLoss = "proden"
    batch_size: int = 256
    learning_rate: float = 0.1
    schedule: Literal["cosine", "constant"] = "cosine"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    augment: bool = False
    decay_all_parameters: bool = False

    def __post_init__(self) -> None:
        is_custom = callable(self.loss) or isinstance(self.loss, StatefulLoss)
        is_loss = is_custom or self.loss in ("proden", "cross_entropy")
        for name, valid, expected in (
            ("epochs", self.epochs >= 1, "at least 1"),
            ("loss", is_loss, "'proden', 'cross_entropy', a function or a StatefulLoss"),
            ("batch_size", self.batch_size >= 1, "at least 1"),
            ("learning_rate", self.learning_rate > 0, "positive"),
            ("schedule", self.schedule in ("cosine", "constant"), "'cosine' or 'constant'"),
            ("momentum", 0 <= self.momentum < 1, "in [0, 1)"),
            ("weight_decay", self.weight_decay >= 0, "at least 0"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}.")

    def optimizer(self, steps_per_epoch: int) -> optax.GradientTransformation:
        """The Optax transformation that these settings describe."""
        steps = self.epochs * steps_per_epoch
        cosine = optax.warmup_cosine_decay_schedule(0.0, self.learning_rate, steps // 50, steps)
        return optax.chain(
            optax.add_decayed_weights(
                self.weight_decay,
                lambda params: jax.tree.map(
                    lambda p: self.decay_all_parameters or p.ndim > 1, params
                ),
            ),
            optax.sgd(cosine if self.schedule == "cosine" else self.learning_rate, self.momentum),
        )
