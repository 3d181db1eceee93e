"""Pretrained ResNets from timm's or torchvision's weights, without PyTorch."""

import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from svdjax.training.resnet import BLOCKS, ResNet

_FILE = "model.safetensors"
_LAYERS = {"conv_shortcut": "downsample.0", "bn_shortcut": "downsample.1", "head": "fc"}
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def _to_torch_name(path: tuple[str, ...]) -> str:
    """("params", "layer2_0", "bn1", "scale") is "layer2.0.bn1.weight"."""
    _, *blocks, layer, leaf = path
    parts = [block.replace("_", ".") for block in blocks]
    return ".".join([*parts, _LAYERS.get(layer, layer), _LEAVES.get(leaf, leaf)])


def _read(source: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        path = Path(huggingface_hub.hf_hub_download(source, _FILE))
    elif path.is_dir():
        path = path / _FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. Give a directory that holds {_FILE}, or a name on Hugging "
            "Face such as timm/resnet34.a1_in1k."
        )
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


def load_pretrained(
    source: str | os.PathLike[str] = "timm/resnet34.a1_in1k", *, image_size: int | None = 224
) -> tuple[ResNet, dict[str, Any]]:
    """Loads a ResNet-18 or ResNet-34 that was trained in PyTorch on ImageNet-normalised images.

    Args:
        source: A model's name on Hugging Face, a directory with `model.safetensors`, or that file.
        image_size: The model resizes its input to this many pixels a side; None leaves it as it is.

    Returns:
        The model and its variables, for `model.apply(variables, images)` or `activations`.
    """
    weights = {k: v for k, v in _read(source).items() if not k.endswith("num_batches_tracked")}
    depth = 2 + 2 * sum(name.endswith(".conv2.weight") for name in weights)
    problem = f"{source} is not a plain ResNet-18 or ResNet-34 with timm's layer names"
    if depth not in BLOCKS or not {"conv1.weight", "fc.bias"} <= set(weights):
        raise ValueError(f"{problem}.")
    width, _, size, _ = weights["conv1.weight"].shape
    stem: Any = "cifar" if size == 3 else "imagenet"
    model = ResNet(len(weights["fc.bias"]), depth, stem, width, image_size)
    expected = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.uint8))
    variables = {}
    for path, leaf in traverse_util.flatten_dict(expected).items():
        value = weights.pop(_to_torch_name(path), np.empty(0))
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if value.shape != leaf.shape:
            raise ValueError(f"{problem}: {_to_torch_name(path)} is missing or has another shape.")
        variables[path] = np.ascontiguousarray(value, np.float32)
    if weights:
        raise ValueError(f"{problem}: it also holds {min(weights)}.")
    return model, traverse_util.unflatten_dict(variables)
