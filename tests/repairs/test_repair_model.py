import flax.linen as nn
import jax
import numpy as np
import pytest

import svdjax
from svdjax import demo


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(6, (3, 3), strides=2, padding="CIRCULAR")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.relu(nn.Conv(6, (3, 3), feature_group_count=2)(x))
        return nn.Dense(3)(x.reshape(len(x), -1))


Y = np.arange(700) % 3
IMAGES = np.float32(np.random.default_rng(0).normal(size=(700, 4, 4, 3)) + np.eye(3)[Y, None, None])
VARIABLES = jax.jit(Net().init, static_argnums=2)(jax.random.key(0), IMAGES[:1], False)
OPTIONS = {"validation": (IMAGES[400:], Y[400:]), "arguments": {"train": False}}


def test_the_demo_repairs_its_network():
    result = demo.run()
    assert result.before < 0.8
    assert result.after > 0.9
    assert f"after the repair    {result.after:.0%}" in str(result)


def test_the_returned_variables_do_what_the_report_says():
    batches = svdjax.Batches([(IMAGES[i : i + 80], Y[i : i + 80]) for i in range(0, 400, 80)])
    repaired, report = svdjax.repair_model(Net(), VARIABLES, batches, **OPTIONS)
    for tree, stated in ((VARIABLES, report.agreement_before), (repaired, report.agreement_after)):
        predicted = Net().apply(tree, IMAGES[400:], False).argmax(axis=1)
        assert np.mean(predicted == Y[400:]) == pytest.approx(stated)
    assert report.agreement_after > report.agreement_before + 0.2
    assert any(trial.name.startswith("kernels filtered") for trial in report.trials)
    assert jax.tree.map(np.shape, repaired) == jax.tree.map(np.shape, VARIABLES)


@pytest.mark.parametrize(
    "variables, batches, options, message",
    [
        (VARIABLES, (IMAGES, Y), {"validation": None}, "never trained on"),
        (VARIABLES["params"], (IMAGES, Y), {}, 'no "params"'),
        (VARIABLES, IMAGES, {}, "one tuple"),
        (VARIABLES, (IMAGES, Y[:5]), {}, "as many rows"),
        (VARIABLES, svdjax.Batches([]), {}, "empty"),
        (VARIABLES, svdjax.Batches(iter([(IMAGES, Y)])), {}, "one-shot"),
        (VARIABLES, (IMAGES, Y), {"layers": ["nowhere"]}, "No layer"),
    ],
)
def test_bad_input(variables, batches, options, message):
    with pytest.raises(ValueError, match=message):
        svdjax.repair_model(Net(), variables, batches, **OPTIONS | options)
