"""Linen and NNX modules as hashable pure functions of a dictionary of variables."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import numpy as np
from flax import nnx, traverse_util

from svdjax.adapters.base import INFERENCE
from svdjax.arrays.types import Array, PyTree

type Module = nn.Module | nnx.Module
type Variables = dict[str, PyTree]
"""The collection "params" and, if the model has other state, "batch_stats"."""


@dataclasses.dataclass(frozen=True)
class LinenNetwork:
    """A Linen module whose `__call__(inputs, train)` returns logits."""

    module: nn.Module

    def describe_model(self) -> str:
        return repr(self.module)

    def train_forward(
        self, variables: Variables, inputs: Array, key: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Returns the logits in training mode, and the collections that the call changed."""
        logits, changed = self.module.apply(
            variables, inputs, train=True, rngs={"dropout": key}, mutable="batch_stats"
        )
        return logits, dict(changed)

    def compute_layers(self, variables: Variables, inputs: Array) -> dict[str, jax.Array]:
        """Returns what the module sows into "activations", and its logits, in inference mode."""
        logits, state = self.module.apply(variables, inputs, train=False, mutable="activations")
        sown = traverse_util.flatten_dict(state.get("activations", {}), sep="/")
        return {name: values[-1] for name, values in sown.items()} | {"logits": logits}


@dataclasses.dataclass(frozen=True)
class NNXNetwork:
    """The static part of an NNX module.

    Attributes:
        graph: The module without its state.
        structure: The tree structure of its state.
        leaves: For each leaf of the state, its path in the variables. Random keys and their counts
            are not variables, since each step derives its own: those have their shape and dtype.
    """

    graph: nnx.GraphDef
    structure: jax.tree_util.PyTreeDef
    leaves: tuple[str | jax.ShapeDtypeStruct, ...]

    @classmethod
    def split(cls, module: nnx.Module) -> tuple[Self, Variables]:
        """Returns the static part of `module` and its current variables."""
        graph, *states = nnx.split(module, nnx.Param, nnx.RngState, ...)
        entries, structure = jax.tree.flatten_with_path(states)
        leaves: list[str | jax.ShapeDtypeStruct] = []
        values = {}
        for (state, *path), value in entries:
            name = jax.tree_util.keystr(tuple(path), simple=True, separator="/")
            if collection := ("params", None, "batch_stats")[state.idx]:
                leaves.append(name := f"{collection}/{name.removesuffix('/value')}")
                values[name] = value
            else:
                leaves.append(jax.ShapeDtypeStruct(value.shape, value.dtype))
        return cls(graph, structure, tuple(leaves)), traverse_util.unflatten_dict(values, sep="/")

    def describe_model(self) -> str:
        return repr(self.graph)

    def merge(self, variables: Mapping[str, PyTree], key: jax.Array) -> nnx.Module:
        """Returns a new module with `variables`, whose random streams derive from `key`."""
        values = traverse_util.flatten_dict(dict(variables), sep="/")

        def build_leaf(index: int, leaf: str | jax.ShapeDtypeStruct) -> jax.Array:
            if isinstance(leaf, str):
                if leaf not in values:
                    raise ValueError(f"variables has no {leaf!r}, which the NNX module needs.")
                return jax.numpy.asarray(values[leaf])
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            return jax.numpy.zeros(leaf.shape, leaf.dtype)

        leaves = [build_leaf(index, leaf) for index, leaf in enumerate(self.leaves)]
        return nnx.merge(self.graph, *self.structure.unflatten(leaves))

    def train_forward(
        self, variables: Variables, inputs: Array, key: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Returns the logits in training mode, and the collections that the call changed."""
        module = self.merge(variables, key)
        module.train()
        logits, _ = _call_module(module, inputs, is_training=True)
        return logits, self.split(module)[1]

    def compute_layers(self, variables: Variables, inputs: Array) -> dict[str, jax.Array]:
        """Returns what the module sows as `nnx.Intermediate`, and its logits, in inference mode."""
        module = self.merge(variables, jax.random.key(0))
        module.eval()
        logits, sown = _call_module(module, inputs, is_training=False)
        layers = {
            "/".join(map(str, path)): value.get_value()[-1]
            for path, value in nnx.to_flat_state(sown)
        }
        return dict(layers, logits=logits)


type Network = LinenNetwork | NNXNetwork


def _call_module(
    module: nnx.Module, inputs: Array, is_training: bool
) -> tuple[jax.Array, nnx.State]:
    """Returns the logits and the intermediates, with any switch such as `train` set."""
    parameters = inspect.signature(module.__call__).parameters
    switches = {name: flag != is_training for name, flag in INFERENCE.items() if name in parameters}
    return nnx.capture(module, nnx.Intermediate)(inputs, **switches)


def build_network(model: Module) -> Network:
    """Returns the pure form of a Linen or NNX module."""
    if isinstance(model, nnx.Module):
        return NNXNetwork.split(model)[0]
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a Flax Linen or NNX module, got {type(model).__name__}.")
    return LinenNetwork(model)


def init_variables(model: Module, seed: int, row: np.ndarray) -> Variables:
    """Returns an NNX module's own variables, or a Linen module's as drawn from `seed`."""
    if isinstance(model, nnx.Module):
        return NNXNetwork.split(model)[1]
    return _init_linen_variables(model, seed, row)


@functools.partial(jax.jit, static_argnums=0)
def _init_linen_variables(model: nn.Module, seed: int, row: np.ndarray) -> Variables:
    return dict(model.init(jax.random.key(seed), row, train=False))


def merge_variables(model: nnx.Module, variables: Mapping[str, PyTree]) -> nnx.Module:
    """Returns a copy of an NNX module with `variables`, in inference mode.

    Args:
        model: The module that `train` was given. It is left unchanged.
        variables: From `train` or `load_checkpoint`.

    Examples:
        >>> variables = {"params": {"kernel": np.eye(2), "bias": np.ones(2)}}
        >>> merge_variables(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), variables)(np.ones(2)).tolist()
        [2.0, 2.0]
    """
    if not isinstance(model, nnx.Module):
        raise ValueError("model must be an NNX module; for Linen, call model.apply(variables, x).")
    module = NNXNetwork.split(model)[0].merge(variables, jax.random.key(0))
    module.eval()
    return module
