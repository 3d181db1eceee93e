"""Runs a trained model over a data set and collects the inputs of its head and earlier layers."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from svdjax.adapters import capture
from svdjax.adapters.base import OUTPUT, HookSpec
from svdjax.adapters.linen import LinenAdapter
from svdjax.arrays import checks
from svdjax.training.networks import Module, Network, build_network

BATCH = 512


def validate_inputs(inputs: ArrayLike) -> np.ndarray:
    """A model's inputs as a finite NumPy array with one example in each of its n > 0 rows."""
    rows = np.asarray(checks.as_real_array(inputs, "inputs"))
    if rows.ndim < 2 or rows.size == 0:
        raise ValueError(f"inputs must have shape [n, ...] with n > 0, got {rows.shape}.")
    if rows.dtype != np.uint8:
        checks.check_finite(rows, "inputs")
    return rows


@functools.lru_cache(maxsize=8)
def _build_adapter(network: Network) -> LinenAdapter:
    """Cached, so that a second call with the same model compiles nothing."""
    return LinenAdapter(network.compute_layers, {})


def activations(
    model: Module,
    variables: Mapping[str, Any],
    inputs: ArrayLike,
    *,
    batch_size: int | None = None,
    progress: bool = True,
) -> dict[str, np.ndarray]:
    """Evaluates a model in batches, shared among the devices of this process.

    Args:
        model: A `ResNet`, an `MLP`, or any module that `train` takes.
        variables: Its variables.
        inputs: Shape [n, ...]. Only a few batches at a time are on the devices.
        batch_size: Rows per device and call. The default suits a CPU's cache or an accelerator.
        progress: Whether to show a progress bar once the work has taken two seconds.

    Returns:
        One array [n, width] for each layer in order of depth, ending with "features", which is the
        head's input, and "logits". What an NNX module sows is in the order of its paths.

    Examples:
        >>> from svdjax.training import MLP
        >>> model, x = MLP(3, hidden=(8, 4)), np.ones((5, 2))
        >>> layers = activations(model, model.init(jax.random.key(0), x), x)
        >>> {name: values.shape for name, values in layers.items()}
        {'hidden1': (5, 8), 'features': (5, 4), 'logits': (5, 3)}
    """
    rows = validate_inputs(inputs)
    network = _build_adapter(build_network(model))
    variables = dict(variables)
    devices, size = jax.local_device_count(), network.choose_batch_size(variables, BATCH)
    if batch_size is not None:
        size = devices * checks.validate_integer(batch_size, "batch_size", 1)
    names = list(network.trace_layers(variables, rows[:1]).outputs)
    batches = (rows[start : start + size] for start in range(0, len(rows), size))
    taps = [HookSpec(name, OUTPUT) for name in names]
    with tqdm(total=len(rows), desc="features", unit="row", delay=2, disable=not progress) as bar:
        result = capture.collect(network, variables, batches, taps, bar.update, memory=np.inf)
    return dict(zip(names, result, strict=True))
