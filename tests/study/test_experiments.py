"""The experiments' quick presets, and the paths of the larger presets in miniature."""

import dataclasses
import functools
import json
import shlex

import numpy as np
import pytest

from experiments import (
    accuracy,
    bounds,
    lip_sweep,
    loss_speed,
    observation,
    proden,
    robust_training,
)
from experiments.common import harness, models
from svdjax import datasets, training
from tests import reference


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


def run_experiment(experiment, out, line):
    """Runs an experiment as its command line would, and returns what it saved."""
    name = experiment.__name__.rpartition(".")[2]
    words = [*shlex.split(line), "--out", str(out)]
    harness.main(name, experiment.PRESETS, experiment.run, experiment.render_results, words)
    return json.loads((out / f"{name}.json").read_text())["results"]


@pytest.mark.slow
def test_observation_sees_alignment_under_mild_noise_and_none_without_signal(out):
    results = run_experiment(observation, out, "quick")
    _, _, mild, _, signal_free = results["heads"]
    assert mild["accuracy"] > 85 and signal_free["accuracy"] < 25
    assert results["chance"][2][2] == pytest.approx(0.3)
    assert mild["grid"][2][2] > 0.55 > signal_free["grid"][2][2]
    assert mild["spectrum"][0] > signal_free["spectrum"][0]
    assert {"spectra.png", "similarity.png", "spectra.pdf"} <= {path.name for path in out.iterdir()}


def test_bounds_hold_and_the_actual_change_is_numpys(out):
    cases = run_experiment(bounds, out, "quick")["cases"]
    for case in cases:
        change, angle = case["change"], case["angles"]["1"]
        assert change["actual"] <= change["sharp"] <= change["paper"]
        if angle["gap"] > 0:
            assert angle["actual"] <= angle["measured"] <= angle["sharp"] <= angle["paper"]
        else:
            assert [angle[name] for name in ("measured", "sharp", "paper")] == [None] * 3
    assert any(case["angles"]["1"]["gap"] > 0 for case in cases)

    data = models.Study(models.QUICK, out)
    x = data.train(data.true_labels, 0).train["features"].astype(np.float64)
    errors = data.draw_noisy_labels("flip", cases[0]["p"], 0) - np.eye(10)[data.true_labels]
    change = np.linalg.solve(
        x.T @ x + cases[0]["lambda"] * np.eye(32), x.T @ errors[data.train_rows]
    )
    assert cases[0]["change"]["actual"] == pytest.approx(np.linalg.norm(change), rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_accuracy_compares_the_methods_and_reuses_finished_runs(out, monkeypatch):
    results = run_experiment(accuracy, out, "quick")
    assert list(results) == ["flips, p = 0.2", "partial, q = 0.3"]
    for run in (run for runs in results.values() for run in runs):
        assert run["LIP"][-1] == run["truncation"][-1] == pytest.approx(run["as trained"], abs=0.3)
        assert run["truncation"][1] < 50 < run["as trained"] < run["repair"] - 3

    monkeypatch.setattr(training, "train", lambda *_, **__: pytest.fail("trained again"))
    assert run_experiment(accuracy, out, "quick") == results
    with pytest.raises(pytest.fail.Exception, match="trained again"):
        run_experiment(accuracy, out, "quick --learning-rate 0.2")


def test_the_proden_check_runs(out):
    results = run_experiment(proden, out, "quick")
    assert 85 < results["linear"][0] < results["MLP"][0]


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_the_paper_preset_trains_and_repairs_a_resnet_on_human_labels(tmp_path):
    truth = datasets.load_digits().y_train
    np.savez(tmp_path / "human.npz", noisy_label=np.where(np.arange(len(truth)) % 5, truth, 0))
    small = "--dataset digits --depth 10 --width 4 --epochs 8 --batch-size 64 --seeds 0"
    small += " --validation-share 0.2"
    labels = f"--flip-rates --partial-rates --human-labels {tmp_path / 'human.npz'}"
    (run,) = run_experiment(accuracy, tmp_path, f"paper {small} {labels}")["human (CIFAR-N)"]
    assert 40 < run["as trained"] < min(run["repair"], run["repair_model"]) - 5


def test_the_paper_preset_follows_prodens_released_recipe():
    """Its learning rate is constant, and its weight decay reaches biases."""
    optimizer, params = models.PAPER.recipe.optimizer(100), {"bias": np.ones(2, np.float32)}
    updates, _ = optimizer.update({"bias": np.zeros(2, np.float32)}, optimizer.init(params), params)
    np.testing.assert_allclose(updates["bias"], -0.05 * 1e-3, rtol=1e-6)
    assert not models.PAPER.recipe.augment


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_the_h100_preset_resumes_in_miniature(tmp_path, monkeypatch):
    truth = datasets.load_digits().y_train
    np.savez(tmp_path / "human.npz", noisy_label=np.where(np.arange(len(truth)) % 5, truth, 0))
    line = "h100 --dataset digits --depth 10 --width 4 --epochs 6 --batch-size 64"
    line += f" --validation-share 0.2 --human-labels {tmp_path / 'human.npz'}"
    epochs, train = [], training.train

    def record_epoch(epoch, _):
        epochs.append(epoch)
        if len(epochs) == 6 + 5:  # In the second model, just after its checkpoint.
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "train", functools.partial(train, on_epoch=record_epoch))
    with pytest.raises(KeyboardInterrupt):
        run_experiment(accuracy, tmp_path, line)
    results = run_experiment(accuracy, tmp_path, line)
    assert epochs == 6 * [1, 2, 3, 4, 5, 6]
    assert [len(runs) for runs in results.values()] == [2, 1, 1, 1, 1]
    for run in (run for runs in results.values() for run in runs):
        assert run["LIP"][-1] == pytest.approx(run["as trained"], abs=0.3)
        assert min(run["as trained"], run["repair_model"]) > 40


PLUGIN = """
import optax

METHODS = {"mine": lambda task: task.train(optax.softmax_cross_entropy_with_integer_labels)}
"""


@pytest.mark.slow
def test_end_to_end_methods_and_a_plugin_are_compared(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    line = f"quick --plugin {tmp_path / 'mine.py'}"
    results = run_experiment(robust_training, tmp_path, line)["pair40"]
    scores = {name: value for name, (value,) in results["test accuracy"].items()}
    assert scores["mine"] == pytest.approx(scores["cross-entropy or PRODEN"], abs=0.3)
    assert scores["mine"] + 10 < scores["soft labels"] > scores["clean labels"] - 3
    assert min(scores.values()) > 30 and len(scores) == 10
    assert all(value > 0.6 for (value,) in results["AUROC of each score"].values())
    assert (tmp_path / "robust_training.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(SystemExit, match="unknown methods"):
        run_experiment(robust_training, tmp_path, "quick --methods mine")


def test_the_lip_sweep_chooses_on_validation_rows_and_scores_on_test_rows():
    trained = [[[100, 30, 50], [90, 40, 60]]]  # One seed, two models: training, validation, test.
    ranks = [[[0, 45, 58], [0, 20, 99]], [[0, 40, 10], [0, 35, 70]]]
    setting = {"as trained": trained, "edited": [[3 * [model] for model in ranks]]}
    fixed, chosen = lip_sweep.compute_gains({"settings": {"one": setting}}).values()
    assert fixed[0, 0, :, 1].tolist() == [49, 10, 10]
    assert chosen[0, 0, :, 1].tolist() == [8, 0, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_the_lip_sweep_matches_ridge_and_lip_in_numpy(tmp_path):
    (setting,) = run_experiment(lip_sweep, tmp_path, "quick")["settings"].values()
    split = lip_sweep._load_splits("digits", lip_sweep.PRESETS["quick"])[60]["symmetric40"][1]
    (x, _, x_test), (y, _, y_test) = split
    kernel = reference.ridge(x, y, 60 * 1e-2)
    for head, actual in (
        (kernel, setting["as trained"][1][1]),
        (reference.lip(kernel, x, y, 8), setting["edited"][1][1][1][-1]),
    ):
        expected = 100 * np.mean((x_test @ head).argmax(axis=1) == y_test.argmax(axis=1))
        assert actual[2] == pytest.approx(expected, abs=0.2)
    assert setting["as trained"][1][-1][0] == 100  # The network fits its labels.


@pytest.mark.slow
def test_loss_speed_is_relative_to_its_baselines(tmp_path):
    results = run_experiment(loss_speed, tmp_path, "quick")
    assert results["value"]["Optax, class indices"] == results["dynamics"]["ResNet step"] == 1
    assert results["dynamics"]["the update alone"] < 1


def test_frozen_features_are_cached_for_the_same_weights_and_images_only(tmp_path, monkeypatch):
    variables, calls = {"scale": np.ones(1)}, []

    def activations(model, variables, images):
        calls.append(len(images))
        return {"features": images.reshape(len(images), -1) * variables["scale"][0]}

    monkeypatch.setattr(training, "load_pretrained", lambda *_, **__: (None, variables))
    monkeypatch.setattr(training, "activations", activations)
    setup = dataclasses.replace(models.CPU, dataset="digits", data=tmp_path)
    first, repeated = (models.Study(setup, tmp_path) for _ in range(2))
    assert calls == [1347, 450]
    np.testing.assert_array_equal(
        repeated.inputs[2], datasets.load_digits().x_test.reshape(450, -1)
    )
    assert sorted([*first.train_rows, *first.validation_rows]) == list(range(1347))

    variables["scale"] = 2 * np.ones(1)
    np.testing.assert_array_equal(models.Study(setup, tmp_path).inputs[0], 2 * first.inputs[0])
    models.Study(dataclasses.replace(setup, image_size=64), tmp_path)
    assert len(calls) == 6
