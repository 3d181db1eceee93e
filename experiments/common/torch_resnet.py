"""svdjax's ResNet in PyTorch, as a peer and as a reference."""

import importlib
from typing import Any

import jax
import numpy as np

from svdjax import training


class TorchResNet:
    """The same network in PyTorch, on a copy of a Flax ResNet's variables."""

    def __init__(
        self, model: training.ResNet, variables: Any, channels_last: bool, exact: bool = False
    ) -> None:
        """On a GPU it computes in bfloat16 too; with `exact`, in float64 on the host."""
        self.torch = torch = importlib.import_module("torch")
        self.model = model
        self.device = "cpu" if exact or not torch.cuda.is_available() else "cuda"
        self.dtype = torch.float64 if exact else torch.float32
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        torch.backends.cudnn.benchmark = True

        def convert(leaf: np.ndarray) -> Any:
            tensor = torch.tensor(np.asarray(leaf), dtype=self.dtype, device=self.device)
            if leaf.ndim == 4:
                return tensor.permute(3, 2, 0, 1).contiguous(memory_format=self.layout)
            return tensor

        self.params = jax.tree.map(lambda p: convert(p).requires_grad_(), variables["params"])
        self.stats = jax.tree.map(convert, variables["batch_stats"])

    def __call__(self, images: Any, train: bool) -> Any:
        """Takes uint8 images, as a NumPy array or as a tensor on the device."""
        if isinstance(images, np.ndarray):
            images = self.torch.tensor(images, device=self.device)
        with self.torch.autocast(self.device, self.torch.bfloat16, enabled=self.device == "cuda"):
            pooled = self._extract_features(images, train).to(self.dtype)
        return pooled @ self.params["head"]["kernel"] + self.params["head"]["bias"]

    def _extract_features(self, images: Any, train: bool) -> Any:
        functional = self.torch.nn.functional

        def layer(x: Any, params: Any, stats: Any, name: str, stride: int) -> Any:
            kernel, bn = params[f"conv{name}"]["kernel"], params[f"bn{name}"] | stats[f"bn{name}"]
            x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
            return functional.batch_norm(x, bn["mean"], bn["var"], bn["scale"], bn["bias"], train)

        x = images.to(self.dtype) / 255
        x = (x - x.new_tensor([0.485, 0.456, 0.406])) / x.new_tensor([0.229, 0.224, 0.225])
        x = x.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        if self.model.image_size:
            x = functional.interpolate(x, self.model.image_size, mode="bilinear")
        shrinks = self.model.stem == "imagenet"
        x = layer(x, self.params, self.stats, "1", 2 if shrinks else 1).relu_()
        x = functional.max_pool2d(x, 3, 2, 1) if shrinks else x
        for block in sorted(name for name in self.params if name.startswith("layer")):
            own = self.params[block], self.stats[block]
            stride = 2 if "conv_shortcut" in own[0] else 1
            y = layer(layer(x, *own, "1", stride).relu_(), *own, "2", 1)
            x = y.add_(layer(x, *own, "_shortcut", 2) if stride == 2 else x).relu_()
        return x.mean((2, 3))
