"""Running a model of any framework, and reading the inputs of its layers as it runs.

To add a framework, write a module with a `ModelAdapter` and a function `wrap_model`, and add it to
`FRAMEWORKS`. A framework is imported only when one of its models arrives.
"""

import importlib
from typing import Any

from svdjax.adapters.base import FunctionalModel
from svdjax.arrays.types import PyTree

FRAMEWORKS = {
    "flax.linen": "linen",
    "flax.training": "linen",
    "flax.nnx": "nnx",
    "torch": "pytorch",
}
"""The package that a model's class comes from, or one of its bases, and the adapter for it."""


def wrap_model(
    model: Any, variables: PyTree = None, arguments: dict[str, Any] | None = None
) -> FunctionalModel:
    """A model as a function and its weights. `variables` is for a Linen module alone."""
    bases = [f"{base.__module__}." for base in type(model).__mro__]
    for package, name in FRAMEWORKS.items():
        if any(base.startswith(f"{package}.") for base in bases):
            if variables is not None and package != "flax.linen":
                raise ValueError(f"A {type(model).__name__} holds its own weights; pass no others.")
            adapter = importlib.import_module(f"svdjax.adapters.{name}")
            return adapter.wrap_model(model, variables, arguments or {})
    raise ValueError(
        "The model must be a Flax Linen module, a TrainState, an NNX module or a torch.nn.Module, "
        f"not {type(model).__name__}. For any other, save its activations and use repair."
    )
