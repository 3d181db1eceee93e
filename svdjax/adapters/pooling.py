"""Reducing a layer's inputs to features. Each function runs on JAX's and on PyTorch's arrays."""

import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from svdjax.arrays.types import PyTree

MAX_POOLED = 1024
"""A convolution's inputs are averaged on the finest grid that leaves at most this many numbers."""


class LayerCall(NamedTuple):
    """A dense or convolution layer as it runs.

    Attributes:
        path: Its path among the weights.
        inputs: [m, ..., channels].
        outputs: The number of its outputs or output channels.
        is_convolution: Whether it is a convolution.
        patches: Gives what its kernel multiplies, [m, ..., inputs]. None if no one matrix does.
    """

    path: str
    inputs: PyTree
    outputs: int
    is_convolution: bool
    patches: Callable[[], Any] | None


def _to_float(xp: ModuleType, x: Any) -> Any:
    return xp.asarray(x, dtype=xp.promote_types(x.dtype, xp.float32))


def _is_mask_of(x: Any, mask: Any) -> bool:
    return mask is not None and x.ndim == 3 and tuple(mask.shape) == tuple(x.shape[:2])


def pool_mean(xp: ModuleType, call: LayerCall, mask: Any) -> Any:
    """Features [m, d]: the mean over tokens that are not padding, or over the cells of a grid."""
    x = _to_float(xp, call.inputs)
    if _is_mask_of(x, mask):
        is_token = (mask != 0)[:, :, None]
        return xp.where(is_token, x, 0).sum(axis=1) / _to_float(xp, is_token.sum(axis=1).clip(1))
    # A sequence gets one cell, since its length may differ from batch to batch.
    is_image = call.is_convolution and x.ndim > 3
    cells = math.floor((MAX_POOLED / x.shape[-1]) ** (1 / (x.ndim - 2)) + 1e-9) if is_image else 1
    for axis in range(1, x.ndim - 1):
        count = max(min(cells, x.shape[axis]), 1)
        edges = itertools.pairwise(x.shape[axis] * cell // count for cell in range(count + 1))
        parts = [x[(*[slice(None)] * axis, slice(*ends))].mean(axis=axis) for ends in edges]
        x = xp.stack(parts, axis=axis)
    return x.reshape(len(x), -1)


def select_first_token(xp: ModuleType, call: LayerCall, mask: Any) -> Any:
    """[m, d], at the first token."""
    return _to_float(xp, call.inputs[:, 0])


def select_last_token(xp: ModuleType, call: LayerCall, mask: Any) -> Any:
    """[m, d], at the last token that is not padding, where a language model classifies."""
    if not _is_mask_of(call.inputs, mask):
        return _to_float(xp, call.inputs[:, -1])
    is_last = (mask != 0) & ((mask != 0).cumsum(axis=1) == (mask != 0).sum(axis=1)[:, None])
    return pool_mean(xp, call, is_last)


def compute_gram(xp: ModuleType, call: LayerCall, mask: Any) -> Any:
    """[inputs, inputs], the sum of the outer products of all that the kernel multiplies."""
    assert call.patches
    x = _to_float(xp, call.patches())
    if _is_mask_of(x, mask):
        x = xp.where((mask != 0)[:, :, None], x, 0)
    x = x.reshape(-1, x.shape[-1])
    return x.T @ x


REDUCTIONS = {
    "pooled": pool_mean,
    "first": select_first_token,
    "last": select_last_token,
    "gram": compute_gram,
}
REDUCTIONS["last_token"] = (
    select_last_token  # With a mask of the tokens that are not `ModelAdapter.pad_token_id`.
)
