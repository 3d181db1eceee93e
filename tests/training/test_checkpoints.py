import dataclasses
import json

import jax
import numpy as np
import pytest

from svdjax.training import MLP, Recipe, load_checkpoint, train

RNG = np.random.default_rng(0)
RUN = {
    "model": MLP(3, hidden=(4,)),
    "inputs": RNG.integers(0, 256, (20, 8, 8, 1), np.uint8),
    "labels": RNG.uniform(size=(20, 3)) < 0.7,
    "recipe": Recipe(epochs=5, batch_size=8, augment=True),
}


def raise_after_three_epochs(epoch, _):
    if epoch == 3:
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run that was interrupted and resumed: its directory, its result and the epochs it redid."""
    directory, epochs = tmp_path_factory.mktemp("run"), []
    with pytest.raises(KeyboardInterrupt):
        train(**RUN, checkpoint=directory, save_every=2, on_epoch=raise_after_three_epochs)
    resumed = train(**RUN, checkpoint=directory, on_epoch=lambda epoch, _: epochs.append(epoch))
    return directory, resumed, epochs


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_an_interrupted_run_resumes_to_the_same_bits(finished):
    _, resumed, epochs = finished
    assert epochs == [3, 4, 5]
    assert_same(resumed, train(**RUN))


def test_a_finished_run_is_read_back_without_training(finished):
    directory, resumed, _ = finished
    assert_same(train(**RUN, checkpoint=directory, on_epoch=pytest.fail), resumed)
    assert_same(load_checkpoint(directory), resumed.variables)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"seed": 1}, "seed"),
        ({"labels": ~RUN["labels"]}, "labels"),
        ({"inputs": RUN["inputs"][::-1]}, "inputs"),
        ({"recipe": dataclasses.replace(RUN["recipe"], epochs=6)}, "epochs"),
        ({"model": MLP(3)}, "model"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(finished, change, named):
    directory, resumed, _ = finished
    with pytest.raises(ValueError, match=f"differs in: {named}"):
        train(**RUN | change, checkpoint=directory)
    assert_same(load_checkpoint(directory), resumed.variables)


def test_a_directory_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "epochs" / "1").mkdir(parents=True)
    with pytest.raises(ValueError, match="not made by this trainer"):
        train(**RUN, checkpoint=tmp_path)
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        load_checkpoint(tmp_path)
    assert (tmp_path / "epochs" / "1").exists()


def test_run_json_has_the_keys_of_earlier_releases(finished):
    """A further key would stop their directories from resuming."""
    record = json.loads((finished[0] / "run.json").read_text())
    recipe = "epochs loss batch_size learning_rate schedule momentum weight_decay augment"
    assert set(record) == set(f"model {recipe} seed devices inputs labels start variables".split())
