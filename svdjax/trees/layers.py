"""Finding dense and convolution layers in a parameter tree, and writing them back."""

import dataclasses
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.types import Array, PyTree
from svdjax.errors import OptionError

CONVENTIONS = {"kernel": ("bias", False), "w": ("b", False), "weight": ("bias", True)}
"""Kernel name: (bias name, whether outputs come first). Flax, Haiku and PyTorch in that order."""
_FUSED = re.compile(r"(in|[qkv])_proj_weight|weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
"""PyTorch's attention and recurrent weights, which are [out, in] and have names of their own."""
_HEADS = re.compile(r"(query|key|value|[qkv]|qkv)(_proj)?")
_GPT2 = ("c_attn", "c_fc", "c_proj", "q_attn")
_STATE = re.compile(r"opt(_?state)?|optimi[sz]er\w*|mu|nu|trace|momentum|exp_avg\w*")
_EMBEDDING = re.compile(r"emb|^w[tp]e$|^shared$", re.IGNORECASE)
_MODIFIER = re.compile(r"scale|zero_point|absmax|quant|lora|_mask", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Layer:
    """Where a layer's arrays are in a tree.

    Attributes:
        path: Its slash-separated path, without the kernel's own name.
        shape: The kernel's shape as it is stored.
        outputs_first: Whether that is [out, in, ...], as in PyTorch, and not [..., in, out].
        kernel_leaf: The kernel's position among the tree's leaves.
        bias_leaf: The bias's position, if there is one.
        output_axes: How many axes the outputs span: 2 for attention's [in, heads, width].
    """

    path: str
    shape: tuple[int, ...]
    outputs_first: bool
    kernel_leaf: int
    bias_leaf: int | None
    output_axes: int = 1

    @property
    def outputs(self) -> int:
        """The number of output features or channels."""
        return self.shape[0] if self.outputs_first else math.prod(self.shape[-self.output_axes :])

    @property
    def inputs(self) -> int:
        """The number of inputs to one output; for a convolution, the size of a patch."""
        return math.prod(self.shape[1:] if self.outputs_first else self.shape[: -self.output_axes])

    def kernel(self, params: PyTree) -> Array:
        """The kernel as a matrix [inputs, outputs]."""
        array = checks.as_real_array(jax.tree.leaves(params)[self.kernel_leaf], self.path)
        if self.outputs_first:
            return array.reshape(self.outputs, self.inputs).T
        return array.reshape(self.inputs, self.outputs)

    def bias(self, params: PyTree) -> Array | None:
        """The bias [outputs], if there is one."""
        if self.bias_leaf is None:
            return None
        return checks.as_real_array(jax.tree.leaves(params)[self.bias_leaf], self.path).reshape(-1)

    def replace_weights(self, params: PyTree, kernel: Array, bias: Array | None = None) -> PyTree:
        """The tree with this kernel [inputs, outputs] and bias. All other leaves are the same."""
        leaves, structure = jax.tree.flatten(params)
        stored = kernel.T if self.outputs_first else kernel
        for position, value in ((self.kernel_leaf, stored), (self.bias_leaf, bias)):
            if position is not None and value is not None:
                leaves[position] = _convert_like(leaves[position], value, self.path)
        return jax.tree.unflatten(structure, leaves)

    def __str__(self) -> str:
        return f"{self.path!r} ({self.inputs} inputs, {self.outputs} outputs)"


def _convert_like(leaf: PyTree, value: Any, path: str) -> PyTree:
    """`value` with the shape, dtype, kind and devices of `leaf`."""
    value = value.reshape(leaf.shape)
    dtype = checks.as_real_array(leaf, path).dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"The layer {path!r} is stored as {dtype}; dequantise it first.")
    if checks.is_traced(leaf, value):
        return jnp.asarray(value).astype(jax.dtypes.canonicalize_dtype(dtype))
    with np.errstate(over="ignore"):
        host = np.array(value, dtype, order="C")
    checks.check_finite(host, f"the new {path!r} as {dtype}")
    if isinstance(leaf, jax.Array):
        return jax.device_put(host, leaf.sharding if leaf.committed else None)
    return leaf.new_tensor(host) if hasattr(leaf, "new_tensor") else host


def _split_path(path: str) -> list[str]:
    return [part for part in re.split(r"[/.]", path) if part]


def _group_leaves(params: PyTree) -> dict[tuple[str, str], tuple[int, Any]]:
    """Each leaf and its position, by the path of its parent and its own name."""
    leaves_by_name = {}
    for position, (keys, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        parts = _split_path(jax.tree_util.keystr(keys, simple=True, separator="/"))
        if parts[-1:] in (["value"], ["raw_value"]):  # NNX and Linen box their arrays.
            parts.pop()
        if parts:
            leaves_by_name["/".join(parts[:-1]), parts[-1]] = position, leaf
    return leaves_by_name


def list_layers(params: PyTree) -> list[Layer]:
    """Every dense and convolution layer of a tree.

    A layer is a leaf of two or more axes named `kernel` (Flax Linen and NNX), `w` (Haiku) or
    `weight` (PyTorch, where outputs come first). Its bias tells where a layer departs from that,
    as attention kernels and GPT-2's do. PyTorch's fused and recurrent weights are layers under
    their own names. `skipped_leaves` has the other matrices. Dots in flat names count as slashes.

    Examples:
        >>> [str(layer) for layer in list_layers({"fc.weight": np.zeros((3, 8))})]
        ["'fc' (8 inputs, 3 outputs)"]
    """
    return [item for item in _find_matrices(params).values() if isinstance(item, Layer)]


def skipped_leaves(params: PyTree) -> dict[str, str]:
    """The path of each leaf of two or more axes that is not read as a layer, with the reason.

    Examples:
        >>> list(skipped_leaves({"embed": {"embedding": np.zeros((9, 4))}}))
        ['embed/embedding']
    """
    return {path: item for path, item in _find_matrices(params).items() if isinstance(item, str)}


def _find_matrices(params: PyTree) -> dict[str, Layer | str]:
    leaves_by_name, read = _group_leaves(params), dict[str, Layer | str]()
    shapes = {key: tuple(getattr(leaf, "shape", ())) for key, (_, leaf) in leaves_by_name.items()}
    for (path, name), shape in shapes.items():
        full_path, position = f"{path}/{name}".lstrip("/"), leaves_by_name[path, name][0]
        if len(shape) < 2 or name in ("bias", "b"):
            continue
        if _FUSED.fullmatch(name):
            bias = leaves_by_name.get((path, name.replace("weight", "bias")), (None,))[0]
            read[full_path] = Layer(full_path, shape, True, position, bias)
        elif name in CONVENTIONS:
            bias_name, outputs_first = CONVENTIONS[name]
            layer = Layer(
                path,
                shape,
                outputs_first,
                position,
                leaves_by_name.get((path, bias_name), [None])[0],
            )
            read[full_path] = _infer_orientation(layer, name, shapes.get((path, bias_name)), shapes)
        else:
            read[full_path] = "its name does not say which axes are the outputs"
    return read


def _infer_orientation(
    layer: Layer, name: str, bias: tuple[int, ...] | None, shapes: dict[tuple[str, str], Any]
) -> Layer | str:
    """The layer as its bias shows it to lie, or the reason why it cannot be read."""
    shape, (block, _, own_name) = layer.shape, layer.path.rpartition("/")
    transposed = dataclasses.replace(layer, outputs_first=not layer.outputs_first)
    if own_name in _GPT2 and len(shape) == 2:
        # Some libraries store these the other way round. c_attn and c_fc widen, which tells.
        for other in (shapes.get((f"{block}/{k}".lstrip("/"), name), ()) for k in _GPT2[:2]):
            if len(other) == 2 and other[0] != other[1]:
                return layer if (other[0] > other[1]) == layer.outputs_first else transposed
    if bias is None:
        has_heads = len(shape) == 3 and not layer.outputs_first and _HEADS.fullmatch(own_name)
        return dataclasses.replace(layer, output_axes=2) if has_heads else layer
    if math.prod(bias) in (layer.outputs, 1) and bias != shape:
        return layer
    if len(shape) == 2 and bias == (transposed.outputs,):
        return transposed
    if not layer.outputs_first and 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
        return dataclasses.replace(layer, output_axes=len(bias))
    return (
        f"its bias {bias} does not fit {shape}, as in a stack of layers or a transposed convolution"
    )


def find_layer(params: PyTree, path: str) -> Layer:
    """The layer at `path`, of which any unambiguous ending will do, such as "head".

    Examples:
        >>> find_layer({"params": {"fc": {"kernel": np.zeros((8, 3))}}}, "fc").path
        'params/fc'
    """
    layers, requested = list_layers(params), _split_path(path)
    for parts in (
        (requested, requested[:-1])
        if requested[-1:] and requested[-1] in CONVENTIONS
        else (requested,)
    ):
        exact = [layer for layer in layers if _split_path(layer.path) == parts]
        endings = [layer for layer in layers if _split_path(layer.path)[-len(parts) :] == parts]
        if matches := exact or [item for item in endings if not _is_state(item)] or endings:
            if len(matches) > 1:
                raise ValueError(
                    f"The path {path!r} is ambiguous. It matches {_format_layers(matches)}."
                )
            return matches[0]
    for leaf, reason in skipped_leaves(params).items():
        if f"/{'/'.join(requested)}/" in f"/{leaf}/":
            raise ValueError(f"{leaf!r} is not read as a layer: {reason}.")
    raise ValueError(f"No layer is at {path!r}. The tree has {_format_layers(layers)}.")


def find_head(
    params: PyTree,
    head: str | None = None,
    *,
    inputs: int | None = None,
    outputs: int | None = None,
) -> Layer:
    """The dense layer at `head`, or else the only one that could be the head.

    An embedding or an optimiser's state is taken only if `head` names it.

    Args:
        params: Any tree.
        head: A path, as for `find_layer`.
        inputs: The number of inputs that the head must have.
        outputs: The number of classes in the labels, which decides among several such layers.

    Examples:
        >>> find_head({"a.weight": np.zeros((8, 5)), "b.weight": np.zeros((3, 8))}, inputs=8).path
        'b'
    """
    if head is None:
        layers = [e for e in list_layers(params) if not (_is_state(e) or _is_inner(e))]
    else:
        layers = [find_layer(params, head)]
    candidates = [item for item in layers if len(item.shape) == 2 and inputs in (None, item.inputs)]
    if not candidates:
        takes = "" if inputs is None else f" that takes the features' {inputs} columns"
        raise ValueError(
            f"The head must be a dense layer{takes}, but found {_format_layers(layers)}, "
            "apart from any embeddings and optimiser state. Is something transposed? A `kernel` "
            "or `w` is read as [in, out], and a `weight` as [out, in]."
        )
    exact = [layer for layer in candidates if outputs in (layer.outputs, max(layer.outputs, 2))]
    if len(candidates) > 1 and len(exact) != 1:
        message = f"The head is ambiguous. Pass {{option}} as one of {_format_layers(candidates)}."
        raise OptionError(message, "head=", "--head")
    return (exact or candidates)[0]


def get_uneditable_reason(params: PyTree, layer: Layer) -> str | None:
    """Why new values for the layer's kernel would not mean what they say, if they would not."""
    leaves, kernel = _group_leaves(params), layer.kernel(params)
    if kernel.dtype.itemsize < 2 or not jnp.issubdtype(kernel.dtype, jnp.floating):
        return f"is quantised to {kernel.dtype}; dequantise it first"
    own_name = jax.tree.leaves(params)[layer.kernel_leaf]
    for (path, name), (position, leaf) in leaves.items():
        other = f"{path}/{name}".lstrip("/")
        is_inside = path == layer.path or path.startswith(f"{layer.path}/")
        if is_inside and _MODIFIER.search(other.removeprefix(layer.path)):
            return f"is modified by {other!r}; fold that into its weights first"
        # A copy of the whole model, such as a moving average, has its head under the same name.
        is_model_copy = (
            _split_path(path)[-1:] == _split_path(layer.path)[-1:] and leaf is not own_name
        )
        if position != layer.kernel_leaf and not is_model_copy and _is_tied(leaf, own_name):
            return f"is tied to {other!r}, which would change with it; untie them first"
    return None


def _is_tied(leaf: PyTree, kernel: Array) -> bool:
    if getattr(leaf, "shape", None) not in (kernel.shape, kernel.shape[::-1]):
        return False
    first, second = (np.asarray(checks.as_real_array(item, "a kernel")) for item in (kernel, leaf))
    return (
        first.flat[0] == second.flat[0]
        and bool(first.any())
        and (np.array_equal(first, second) or np.array_equal(first, second.T))
    )


def _is_state(layer: Layer) -> bool:
    return any(map(_STATE.fullmatch, _split_path(layer.path)[:-1] or _split_path(layer.path)))


def _is_inner(layer: Layer) -> bool:
    """An embedding, or a fused or recurrent weight."""
    has_no_bias = layer.outputs_first and layer.bias_leaf is None
    name = layer.path.rpartition("/")[2]
    return bool((has_no_bias and _EMBEDDING.search(name)) or _FUSED.fullmatch(name))


def _format_layers(layers: list[Layer]) -> str:
    return ", ".join(map(str, layers)) or "no kernel, w or weight of two or more axes"
