"""Flax NNX."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from svdjax.adapters import base, flax_base
from svdjax.adapters.pooling import LayerCall
from svdjax.arrays.types import PyTree


class NNXAdapter(flax_base.FlaxAdapter):
    """Runs a fresh copy of a model with the given state."""

    def __init__(self, graph: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._graph, self._arguments = graph, arguments

    def apply(self, params: PyTree, inputs: PyTree, visit: Callable[[LayerCall], None]) -> Any:
        model, visit = nnx.merge(self._graph, params), flax_base.limit_to_current_trace(visit)
        model.eval()
        for path, layer in nnx.iter_graph(model):
            if isinstance(layer, nnx.Linear | nnx.Conv):
                _register_hook(layer, "/".join(map(str, path)), visit)
        bound = base.bind_inputs(model.__call__, inputs, self._arguments)
        return model(*bound.args, **bound.kwargs)


def _register_hook(layer: Any, path: str, visit: Callable[[LayerCall], None]) -> None:
    """NNX has no hooks, so the layer gets a subclass that passes each call to `visit`."""
    original = type(layer)

    def call(self: Any, inputs: PyTree, *args: Any, **kwargs: Any) -> Any:
        is_convolution, patches = isinstance(self, nnx.Conv), lambda: inputs
        if is_convolution:
            patches = functools.partial(_extract_patches, self, inputs)
        grouped = is_convolution and self.feature_group_count != 1
        visit(
            LayerCall(path, inputs, self.out_features, is_convolution, None if grouped else patches)
        )
        return original.__call__(self, inputs, *args, **kwargs)

    hooked_class = type(original.__name__, (original,), {"__call__": call})
    object.__setattr__(layer, "__class__", hooked_class)


def _extract_patches(layer: Any, x: Any) -> Any:
    """With an identity kernel, a copy of the layer returns its own patches."""
    reader = copy.copy(layer)
    kernel = flax_base.build_identity_kernel(layer.kernel_size, x.shape[-1])
    cleared = dict.fromkeys(("bias", "mask", "dtype"))
    vars(reader).update(cleared, kernel=nnx.Param(kernel), use_bias=False)
    return nnx.Conv.__call__(reader, x)


def wrap_model(model: nnx.Module, _: None, arguments: dict[str, Any]) -> base.FunctionalModel:
    """The model's state as the tree."""
    graph, state = nnx.split(model)
    return base.FunctionalModel(
        NNXAdapter(graph, arguments), state, lambda new: nnx.merge(graph, new)
    )
