import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.ndimage

from svdjax import datasets
from svdjax.training import Recipe, ResNet, activations, load_pretrained, train

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (3, 20, 20, 3), np.uint8)


def windows(x, size, stride, fill=0.0):
    """[n, channels, h, w] as [n, channels, h', w', size, size], padded as PyTorch's ResNet does."""
    padded = np.pad(x, [(0, 0)] * 2 + [(size // 2, size // 2)] * 2, constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return view[:, :, ::stride, ::stride]


def run_reference_resnet(images, width):
    """Makes up a ResNet-10 in PyTorch's layout while running it: (weights, stages, logits)."""
    weights, stages = {}, []

    def layer(x, conv, bn, out, size, stride):
        kernel = RNG.normal(size=(out, x.shape[1], size, size)) / size / np.sqrt(x.shape[1])
        weights[f"{conv}.weight"], weights[f"{bn}.num_batches_tracked"] = kernel, np.array(1)
        statistics = RNG.uniform(0.5, 1.5, (4, out))
        for name, value in zip(
            ("weight", "bias", "running_mean", "running_var"), statistics, strict=True
        ):
            weights[f"{bn}.{name}"] = value
        scale, bias, mean, variance = statistics[..., None, None]
        y = np.einsum("nchwij,ocij->nohw", windows(x, size, stride), kernel, optimize=True)
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    x = scipy.ndimage.zoom(x, (1, 1, 3, 3), order=1, mode="nearest", grid_mode=True)
    x = windows(layer(x, "conv1", "bn1", width, 7, 2).clip(0), 3, 2, -np.inf).max((4, 5))
    for stage, stride in enumerate((1, 2, 2, 2)):
        at, out = f"layer{stage + 1}.0.", width * 2**stage
        y = layer(x, at + "conv1", at + "bn1", out, 3, stride).clip(0)
        y = layer(y, at + "conv2", at + "bn2", out, 3, 1)
        x = layer(x, at + "downsample.0", at + "downsample.1", out, 1, 2) if stage else x
        x = (x + y).clip(0)
        stages.append(x.mean((2, 3)))
    weights["fc.weight"], weights["fc.bias"] = RNG.normal(size=(5, out)), RNG.normal(size=5)
    return weights, stages, stages[-1] @ weights["fc.weight"].T + weights["fc.bias"]


WEIGHTS, STAGES, LOGITS = run_reference_resnet(IMAGES, width=16)


def test_loaded_weights_compute_what_pytorchs_resnet_defines(tmp_path):
    safetensors.numpy.save_file(WEIGHTS, tmp_path / "model.safetensors")
    model, variables = load_pretrained(tmp_path, image_size=60)
    layers = activations(model, variables, IMAGES, batch_size=2)
    assert list(layers) == ["stage1", "stage2", "stage3", "features", "logits"]
    for result, expected in zip(layers.values(), [*STAGES, LOGITS], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    as_on_accelerators = jax.jit(model.clone(dtype=jnp.bfloat16).apply)(variables, IMAGES)
    assert as_on_accelerators.dtype == jnp.float32
    assert 1e-4 < np.linalg.norm(as_on_accelerators - LOGITS) / np.linalg.norm(LOGITS) < 3e-2


@pytest.mark.parametrize(
    "change, message",
    [
        ({"layer1.0.se.fc1.weight": np.ones(3)}, r"also holds layer1\.0\.se"),
        ({"layer2.0.conv1.weight": np.ones((32, 16, 1, 1))}, "another shape"),
        ({"layer2.1.conv2.weight": np.ones(3)}, "not a plain ResNet"),
    ],
)
def test_other_architectures_are_refused(tmp_path, change, message):
    safetensors.numpy.save_file(WEIGHTS | change, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def test_missing_and_short_weights_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors does not exist"):
        load_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(safetensors.numpy.save(WEIGHTS)[:-9])
    with pytest.raises(ValueError, match="truncated"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    "model, published",
    [(ResNet(1000, 34, "imagenet"), 21_797_672), (ResNet(10, 18), 11_173_962)],
)
def test_the_number_of_parameters_is_the_published_one(model, published):
    variables = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    assert set(variables) == {"params", "batch_stats"}
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == published


def test_pixels_of_unknown_scale_are_refused():
    with pytest.raises(ValueError, match="uint8"):
        ResNet(10).init(jax.random.key(0), IMAGES / 255)


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_a_resnet_learns_from_candidate_sets_in_bfloat16():
    data = datasets.load_digits()
    sets = np.eye(10, dtype=bool)[data.y_train] | (RNG.uniform(size=(len(data.y_train), 10)) < 0.1)
    model = ResNet(10, depth=10, width=8, dtype=jnp.bfloat16)
    trained = train(model, data.x_train, sets, Recipe(epochs=3, batch_size=64))
    logits = activations(model, trained.variables, data.x_test)["logits"]
    assert np.mean(logits.argmax(axis=1) == data.y_test) > 0.9


@pytest.mark.skipif("SVDJAX_DATA" not in os.environ, reason="needs CIFAR-100 and a download")
def test_pretrained_features_agree_with_pytorchs():
    directory = Path(os.environ["SVDJAX_DATA"])
    images = datasets.load_cifar100(directory, download=False).x_test[::200]
    result = activations(*load_pretrained(image_size=160), images)["features"]
    expected = np.load(directory / "cifar100-resnet34.npz")["x_test"][::200]
    lengths = np.linalg.norm(result, axis=1) * np.linalg.norm(expected, axis=1)
    assert ((result * expected).sum(axis=1) / lengths).min() > 0.98
