"""Flax Linen: a module with its variables, or a `TrainState`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
from flax.training.train_state import TrainState

from svdjax.adapters import base, flax_base
from svdjax.adapters.pooling import LayerCall
from svdjax.arrays.types import PyTree

_READER = "svdjax_patches"


class LinenAdapter(flax_base.FlaxAdapter):
    """Runs `apply(variables, ...)`, usually a module's own, with further keyword arguments."""

    def __init__(self, apply: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._apply, self._arguments = apply, arguments

    def apply(self, params: PyTree, inputs: PyTree, visit: Callable[[LayerCall], None]) -> Any:
        visit = flax_base.limit_to_current_trace(visit)

        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name == "setup" or context.module.name == _READER:
                return method(*args, **kwargs)
            layer = context.module
            bound = base.bind_for_inference(context.orig_method, args, kwargs)
            for name, value in base.INFERENCE.items():
                if isinstance(vars(layer).get(name), bool):
                    object.__setattr__(layer, name, value)  # `apply` works on a clone.
            if isinstance(layer, nn.Dense | nn.Conv) and context.method_name == "__call__":
                visit(_describe_call(layer, (*args, *kwargs.values())[0]))
            return method(*bound.args, **bound.kwargs)

        args, kwargs, module = (inputs,), dict(self._arguments), getattr(self._apply, "__self__", 0)
        if isinstance(module, nn.Module) and "method" not in kwargs:
            for_apply = {key: kwargs.pop(key) for key in ("rngs", "mutable") if key in kwargs}
            bound = base.bind_inputs(module.__call__, inputs, kwargs)
            args, kwargs = bound.args, bound.kwargs | for_apply
        try:
            with nn.intercept_methods(intercept):
                return self._apply(params, *args, **kwargs)
        except flax.errors.FlaxError as error:
            raise ValueError(f"The module does not run with these variables: {error}") from error


def _describe_call(layer: nn.Dense | nn.Conv, x: Any) -> LayerCall:
    path = "/".join(("params", *layer.path))
    if isinstance(layer, nn.Dense):
        return LayerCall(path, x, layer.features, False, lambda: x)
    patches = (
        functools.partial(_extract_patches, layer, x) if layer.feature_group_count == 1 else None
    )
    return LayerCall(path, x, layer.features, True, patches)


def _extract_patches(layer: nn.Conv, x: Any) -> Any:
    kernel = flax_base.build_identity_kernel(layer.kernel_size, x.shape[-1])
    cleared: Any = dict.fromkeys(("mask", "dtype", "parent", "conv_general_dilated"))
    reader = layer.clone(features=kernel.shape[-1], use_bias=False, name=_READER, **cleared)
    return reader.apply({"params": {"kernel": kernel}}, x)


def wrap_model(
    model: nn.Module | TrainState, variables_or_state: Any, arguments: dict[str, Any]
) -> base.FunctionalModel:
    """A module with its variables or its `TrainState`, or a state alone."""
    apply, variables_or_state = (
        (model.apply, variables_or_state)
        if isinstance(model, nn.Module)
        else (model.apply_fn, model)
    )
    network = LinenAdapter(apply, arguments)
    if not isinstance(variables_or_state, TrainState):
        if not isinstance(variables_or_state, Mapping) or "params" not in variables_or_state:
            raise ValueError('variables has no "params" collection; pass {"params": params}.')
        return base.FunctionalModel(network, variables_or_state, lambda variables: variables)
    if "params" in variables_or_state.params:  # The state holds all collections as its params.
        return base.FunctionalModel(
            network, variables_or_state.params, lambda new: variables_or_state.replace(params=new)
        )
    variables = {"params": variables_or_state.params}
    if statistics := getattr(variables_or_state, "batch_stats", None):
        variables["batch_stats"] = statistics
    return base.FunctionalModel(
        network, variables, lambda new: variables_or_state.replace(params=new["params"])
    )
