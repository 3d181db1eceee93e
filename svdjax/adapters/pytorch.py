"""PyTorch. The model runs on its own device, and is left in the mode that it was in."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
import torch

from svdjax.adapters import base
from svdjax.adapters.pooling import LayerCall
from svdjax.arrays.types import PyTree

_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


class TorchAdapter(base.ModelAdapter):
    """Runs a model with hooks on its layers, and with any weights that differ from its own.

    Attributes:
        weights: Its parameters and buffers as NumPy arrays, by name.
    """

    xp = torch

    def __init__(self, model: torch.nn.Module, arguments: Mapping[str, Any]) -> None:
        self._model, self._arguments, self._tensors = model, arguments, _get_tensors(model)
        if not self._tensors:
            raise ValueError("The model has no weights.")
        self.weights = {name: _to_numpy(tensor) for name, tensor in self._tensors.items()}
        self.pad_token_id = getattr(getattr(model, "config", None), "pad_token_id", None)
        self._first_tensor = next(iter(self._tensors.values()))

    def apply(self, params: PyTree, inputs: PyTree, visit: Callable[[LayerCall], None]) -> Any:
        def hook(path: str, layer: Any, args: Any, kwargs: Any, output: object) -> None:
            x = (*args, *kwargs.values())[0]
            if not x.is_nested:
                visit(_describe_call(path, layer, x, output))

        model = self._model
        bound = base.bind_inputs(model.forward, inputs, self._arguments)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for name, layer in model.named_modules():
                stack.callback(setattr, layer, "training", layer.training)
                # GPT-2's dense layers are a class of transformers' own.
                dense = isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"
                if dense or isinstance(layer, _CONVOLUTIONS):
                    callback = functools.partial(hook, name.replace(".", "/"))
                    stack.enter_context(layer.register_forward_hook(callback, with_kwargs=True))
            model.eval()
            return torch.func.functional_call(model, params, bound.args, bound.kwargs)

    def build_step(self, params: PyTree, hooks: Sequence[base.HookSpec]) -> base.Step:
        changed = self._get_changed_tensors(params)
        return lambda inputs: list(
            map(_to_numpy, self.read(changed, self._place_inputs(inputs), hooks))
        )

    def trace_layers(self, params: PyTree, inputs: PyTree) -> base.ModelTrace:
        return super().trace_layers(self._get_changed_tensors(params), self._place_inputs(inputs))

    def merge_params(self, params: PyTree) -> torch.nn.Module:
        """A copy of the model that holds these weights."""
        model = copy.deepcopy(self._model)
        tensors = _get_tensors(model)
        for name, new in self._get_changed_tensors(params).items():
            tensors[name].detach().copy_(new)
        return model

    def _get_changed_tensors(self, params: PyTree) -> dict[str, torch.Tensor]:
        return {
            name: torch.tensor(np.asarray(array, np.float64)).to(self._tensors[name])
            for name, array in params.items()
            if array is not self.weights[name]
        }

    def _place_inputs(self, inputs: PyTree) -> Any:
        def place_tensor(x: Any) -> torch.Tensor:
            x = x if isinstance(x, torch.Tensor) else torch.tensor(np.asarray(x))
            return x.to(self._first_tensor if x.is_floating_point() else self._first_tensor.device)

        return jax.tree.map(place_tensor, inputs)


def _get_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = model.named_parameters(remove_duplicate=False), model.named_buffers()
    return dict(itertools.chain(*named))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if low_precision := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return (
            tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
            .numpy()
            .view(low_precision)
        )
    return tensor.numpy()


def _describe_call(path: str, layer: Any, x: torch.Tensor, output: torch.Tensor) -> LayerCall:
    if not isinstance(layer, _CONVOLUTIONS):
        patches = (lambda: x) if isinstance(layer, torch.nn.Linear) else None
        return LayerCall(path, x, output.shape[-1], False, patches)

    def extract_patches() -> torch.Tensor:
        # With an identity kernel the layer returns its own patches, whatever its padding.
        identity = torch.eye(layer.weight[0].numel()).to(x).unflatten(1, layer.weight.shape[1:])
        return layer._conv_forward(x, identity, None).movedim(1, -1)

    is_ungrouped = layer.groups == 1
    return LayerCall(
        path, x.movedim(1, -1), layer.out_channels, True, extract_patches if is_ungrouped else None
    )


def wrap_model(model: torch.nn.Module, _: None, arguments: dict[str, Any]) -> base.FunctionalModel:
    """The model's weights as a flat tree."""
    network = TorchAdapter(model, arguments)
    return base.FunctionalModel(network, network.weights, network.merge_params)
