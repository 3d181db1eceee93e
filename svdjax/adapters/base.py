"""What an adapter supplies, and what follows from that for every framework."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from svdjax.adapters.pooling import REDUCTIONS, LayerCall
from svdjax.arrays.types import PyTree

OUTPUT = "output"
INFERENCE = {
    **dict.fromkeys(("train", "training", "is_training"), False),
    **dict.fromkeys(("deterministic", "use_running_average"), True),
}
"""The usual names of the switches for dropout and batch norm, and their values for inference."""


class HookSpec(NamedTuple):
    """An array to read: a layer's path and a key of `REDUCTIONS`, or an output and OUTPUT."""

    path: str
    reduction: str


class LayerInfo(NamedTuple):
    """The shapes of a layer's last call."""

    shape: tuple[int, ...]  # Of its input, with the channels last.
    outputs: int
    is_convolution: bool
    has_patches: bool

    @property
    def is_on_tokens(self) -> bool:
        """Whether it is a dense layer on each token of a sequence."""
        return len(self.shape) == 3 and not self.is_convolution


class ModelTrace(NamedTuple):
    """The layers in the order of their last call, and the shape of each array in the output."""

    layers: dict[str, LayerInfo]
    outputs: dict[str, tuple[int, ...]]


Step = Callable[[Any], list[np.ndarray]]
"""From a batch of inputs to an array for each hook."""


class ModelAdapter(abc.ABC):
    """A model as a function of its weights, in inference mode.

    Attributes:
        xp: The module of its arrays.
        compiles: Whether a new shape of batch is costly, so that short ones should be padded.
        threads: How many batches may run at once.
    """

    xp: ModuleType
    compiles = False
    threads = 1

    pad_token_id: int | None = None
    """transformers classifies at a decoder's last token that is not this one, whatever the mask."""

    @abc.abstractmethod
    def apply(self, params: PyTree, inputs: PyTree, visit: Callable[[LayerCall], None]) -> Any:
        """The model's output. Each dense or convolution layer that runs is shown to `visit`."""

    @abc.abstractmethod
    def build_step(self, params: PyTree, hooks: Sequence[HookSpec]) -> Step:
        """`read` for these weights, ready to run on many batches."""

    def choose_batch_size(self, params: PyTree, most: int) -> int:
        """How many rows to run at once, if memory allows each device `most`."""
        return most

    def read(self, params: PyTree, inputs: PyTree, hooks: Sequence[HookSpec]) -> list[Any]:
        """The array at each hook."""
        result: dict[HookSpec, Any] = {}
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        pooling_mask = mask
        if self.pad_token_id is not None and isinstance(inputs, Mapping) and "input_ids" in inputs:
            pooling_mask = inputs["input_ids"] != self.pad_token_id

        def visit(call: LayerCall) -> None:
            for hook_spec in hooks:
                if hook_spec.path == call.path and hook_spec.reduction != OUTPUT:
                    result[hook_spec] = REDUCTIONS[hook_spec.reduction](
                        self.xp, call, pooling_mask if hook_spec.reduction == "last_token" else mask
                    )

        outputs = dict(_iterate_arrays(self.apply(params, inputs, visit), ""))
        return [
            outputs[hook_spec.path] if hook_spec.reduction == OUTPUT else result[hook_spec]
            for hook_spec in hooks
        ]

    def trace_layers(self, params: PyTree, inputs: PyTree) -> ModelTrace:
        """What runs for this batch."""
        layers: dict[str, LayerInfo] = {}

        def visit(call: LayerCall) -> None:
            layers.pop(call.path, None)
            shape = tuple(call.inputs.shape)
            layers[call.path] = LayerInfo(
                shape, call.outputs, call.is_convolution, call.patches is not None
            )

        outputs = _iterate_arrays(self.apply(params, inputs, visit), "")
        return ModelTrace(layers, {name: tuple(array.shape) for name, array in outputs})


class FunctionalModel(NamedTuple):
    """A model's function, its weights as a tree, and the way back to the caller's object."""

    network: ModelAdapter
    params: PyTree
    merge_params: Callable[[Any], Any]


def _iterate_arrays(output: object, name: str) -> Iterator[tuple[str, Any]]:
    """The arrays in nested tuples, mappings and dataclasses, with their paths."""
    parts: Any = ()
    if hasattr(output, "shape"):
        yield name, output
    elif isinstance(output, Mapping):
        parts = output.items()
    elif dataclasses.is_dataclass(output):
        parts = ((field.name, getattr(output, field.name)) for field in dataclasses.fields(output))
    elif isinstance(output, tuple | list):
        parts = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    for key, part in parts:
        yield from _iterate_arrays(part, f"{name}/{key}" if name else str(key))


def bind_for_inference(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    """The arguments, with each switch of `INFERENCE` that the function names set for inference."""
    bound = inspect.signature(function).bind_partial(*args, **kwargs)
    for name in INFERENCE.keys() & bound.signature.parameters.keys():
        # None leaves the choice to an attribute of the module.
        if bound.arguments.get(name, bound.signature.parameters[name].default) is not None:
            bound.arguments[name] = INFERENCE[name]
    return bound


def bind_inputs(
    function: Callable[..., Any], inputs: PyTree, extra: Mapping[str, Any]
) -> inspect.BoundArguments:
    """A dictionary's or tuple's entries as the arguments if the function takes them so."""
    call_forms: list[tuple[Sequence[Any], Mapping[str, Any]]] = [((inputs,), {})]
    if isinstance(inputs, Mapping | tuple):
        call_forms.insert(0, ((), inputs) if isinstance(inputs, Mapping) else (inputs, {}))
    for args, kwargs in call_forms:
        try:
            bound = bind_for_inference(function, args, {**kwargs, **extra})
            bound.signature.bind(*bound.args, **bound.kwargs)
            return bound
        except TypeError as error:
            cause = error
    raise ValueError(
        f"The model cannot be called with these inputs ({cause}). Give any further keyword "
        "arguments as arguments=."
    )
