import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from svdjax import adapters
from svdjax.adapters import capture, pooling
from svdjax.adapters.base import HookSpec
from svdjax.adapters.sources import InputBatches
from svdjax.repairs import backbone_edits
from svdjax.trees.layers import list_layers
from tests.reference import error

RNG = np.random.default_rng(0)
IMAGES = np.float32(RNG.normal(size=(50, 4, 4, 3)))


def convolution(kind):
    """A 3 x 3 convolution that wraps around, its inputs, and the order of its patches' axes."""
    if kind == "torch":
        layer = torch.nn.Conv2d(3, 6, 3, 2, padding=1, padding_mode="circular")
        return adapters.wrap_model(layer), IMAGES.transpose(0, 3, 1, 2), (0, 3, 1, 2)
    if kind == "nnx":
        layer = nnx.Conv(3, 6, (3, 3), 2, padding="CIRCULAR", rngs=nnx.Rngs(0))
        return adapters.wrap_model(layer), IMAGES, (0, 1, 2, 3)
    layer = nn.Conv(6, (3, 3), 2, padding="CIRCULAR")
    return adapters.wrap_model(layer, layer.init(jax.random.key(0), IMAGES)), IMAGES, (0, 1, 2, 3)


@pytest.mark.parametrize("kind", ["linen", "nnx", "torch"])
def test_filtering_follows_its_formula(kind):
    model, x, axes = convolution(kind)
    (layer,), source = list_layers(model.params), InputBatches((x, np.zeros(50)), 8)
    assert sum(map(len, source)) == 50
    grams = backbone_edits.compute_input_grams(
        model, source.gather_rows(np.arange(10, 42)), [layer.path]
    )
    padded = np.pad(IMAGES[10:42], ((0, 0), (1, 1), (1, 1), (0, 0)), mode="wrap")
    windows = [padded[:, i : i + 3, j : j + 3] for i in (0, 2) for j in (0, 2)]
    patches = np.vstack([window.transpose(axes).reshape(32, 27) for window in windows])
    energy, basis = np.linalg.eigh(np.float64(patches.T @ patches))
    fraction = energy / energy.sum()
    expected = basis * (30 * fraction / (29 * fraction + 1)) @ basis.T @ layer.kernel(model.params)
    assert error(layer.kernel(backbone_edits.apply_sap(model.params, grams, 30.0)), expected) < 1e-4


@pytest.mark.parametrize("xp", [jnp, torch])
def test_pooling_keeps_a_coarse_grid_and_ignores_padding(xp):
    def read(reduction, x, mask=None):
        call = pooling.LayerCall("", xp.asarray(x), 1, x.ndim == 4, None)
        return np.asarray(reduction(xp, call, None if mask is None else xp.asarray(mask)))

    x = np.float32(RNG.normal(size=(2, 8, 8, 200)))
    grid = x.reshape(2, 2, 4, 2, 4, 200).mean((2, 4)).reshape(2, -1)
    assert error(read(pooling.pool_mean, x), grid) < 1e-5
    tokens, mask = x[:, 0, :4], np.array([[1, 1, 0, 0], [0, 1, 1, 1]])
    means = np.stack([tokens[0, :2].mean(axis=0), tokens[1, 1:].mean(axis=0)])
    assert error(read(pooling.pool_mean, tokens, mask), means) < 1e-5
    np.testing.assert_array_equal(
        read(pooling.select_last_token, tokens, mask), tokens[[0, 1], [1, 3]]
    )


@pytest.mark.parametrize("memory, kind", [(1e9, np.ndarray), (3000, np.memmap)])
def test_rows_come_back_in_order_from_memory_or_disk(memory, kind):
    model, x, _ = convolution("linen")
    batches, hooks = np.split(x, [3, 20, 21, 40]), [HookSpec("params", "pooled")]
    (result,) = capture.collect(model.network, model.params, batches, hooks, int, memory)
    assert type(result) is kind
    np.testing.assert_array_equal(result, IMAGES.reshape(50, -1))
