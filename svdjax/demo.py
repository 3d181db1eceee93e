"""The demo: train a small network on handwritten digits with wrong labels, then repair it."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

from svdjax.arrays.types import PyTree
from svdjax.core.noise import symmetric_noise
from svdjax.repairs.repair_model import repair_model
from svdjax.repairs.report import RepairReport

NOISE = 0.4
STEPS = 400
TEXT = """\
svdjax makes a classifier better when some of the labels that it learnt from are wrong.

1. We took 1,100 images of handwritten digits, and gave {wrong} of them a wrong label on purpose.
2. A small neural network was trained on those labels, and memorised the errors.
3. svdjax repaired it without training it again. It was not told which labels were wrong, or how
   many. To test its repair it had 300 more images, with labels just as unreliable.

On {demo.tested} images that neither had seen, the network reads the digit correctly

    before the repair   {demo.before:.0%} of the time
    after the repair    {demo.after:.0%} of the time

svdjax also marked {flagged} labels as probably wrong, and {found} of those are.

To check the labels in a file of your own:

    svdjax fit train.csv:text train.csv:label --embed --report report.html"""


class Perceptron(nn.Module):
    """Two hidden layers, wide enough to memorise wrong labels."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for name in ("first", "second"):
            x = nn.relu(nn.Dense(128, name=name)(x))
        return nn.Dense(10, name="head")(x)


class Demo(NamedTuple):
    """True test accuracy before and after, and the report of the repair between them."""

    before: float
    after: float
    report: RepairReport
    wrong: np.ndarray  # [n], whether each training label is.
    tested: int

    def __str__(self) -> str:
        flagged = self.report.issues.is_issue
        counts = {"wrong": self.wrong.sum(), "flagged": flagged.sum()}
        return TEXT.format(demo=self, found=np.sum(flagged & self.wrong), **counts)


def run(seed: int = 0) -> Demo:
    """Trains on 1,100 digits, repairs with 300 more, and tests on the true labels of the rest."""
    digits = load_digits()
    order = np.random.default_rng(seed).permutation(len(digits.target))
    x, truth = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    noise_key, model_key = jax.random.split(jax.random.key(seed))
    given = np.asarray(symmetric_noise(noise_key, truth, rate=NOISE))
    train, held, test = slice(1100), slice(1100, 1400), slice(1400, None)
    module = Perceptron()
    variables = _train_network(model_key, x[train], given[train])
    repaired, report = repair_model(
        module, variables, (x[train], given[train]), validation=(x[held], given[held])
    )
    scores = (np.asarray(jax.jit(module.apply)(tree, x[test])) for tree in (variables, repaired))
    before, after = (float(np.mean(item.argmax(axis=1) == truth[test])) for item in scores)
    return Demo(before, after, report, (given != truth)[train], len(truth[test]))


@jax.jit
def _train_network(key: jax.Array, x: jax.Array, labels: jax.Array) -> Any:
    module, optimizer = Perceptron(), optax.adam(3e-3)

    def compute_loss(variables: PyTree) -> jax.Array:
        scores: Any = module.apply(variables, x)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    def run_step(_: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
        updates, moments = optimizer.update(jax.grad(compute_loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    variables = module.init(key, x)
    return jax.lax.fori_loop(0, STEPS, run_step, (variables, optimizer.init(variables)))[0]
