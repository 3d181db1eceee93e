"""Spectra, comparison, truncation and LIP for the layers of a parameter tree."""

from collections.abc import Mapping

import jax

from svdjax.arrays import checks
from svdjax.arrays.batches import Batches
from svdjax.arrays.labels import count_classes
from svdjax.arrays.types import ArrayLike, PyTree
from svdjax.core.lip import lip, truncate
from svdjax.core.moments import Features, Moments
from svdjax.core.subspace import Comparison, compare_weights, compute_singular_values
from svdjax.trees.layers import find_head, find_layer, list_layers


def layer_spectra(params: PyTree) -> dict[str, jax.Array]:
    """The singular values of every dense and convolution kernel, by path.

    A convolution counts as the matrix from one patch to the output channels.

    Examples:
        >>> layer_spectra({"head": {"kernel": 2 * jax.numpy.eye(2)}})["head"].tolist()
        [2.0, 2.0]
    """
    return {
        layer.path: compute_singular_values(
            checks.validate_matrix(layer.kernel(params), repr(layer.path))
        )
        for layer in list_layers(params)
    }


def compare_layers(params: PyTree, other: PyTree) -> dict[str, Comparison]:
    """`compare_weights` for each layer of two trees with the same layers, by path.

    It compares output spaces. Hidden units have no fixed order, so for any layer but the head
    that makes sense only if both networks grew from the same initial weights.

    Examples:
        >>> params = {"head": {"kernel": jax.numpy.array([[3.0, 0], [0, 1]])}}
        >>> float(compare_layers(params, params)["head"].grid[0, 0])
        1.0
    """
    first, second = ({layer.path: layer for layer in list_layers(tree)} for tree in (params, other))
    differing = [
        path
        for path in first | second
        if path not in first or path not in second or first[path].outputs != second[path].outputs
    ]
    if differing:
        raise ValueError(f"The trees must have the same layers, but differ at {differing}.")
    return {p: compare_weights(first[p].kernel(params), second[p].kernel(other)) for p in first}


def truncate_layers(params: PyTree, *, ranks: Mapping[str, int]) -> PyTree:
    """Truncates the kernels at the paths in `ranks`, each to its rank. The rest is untouched.

    Examples:
        >>> params = {"head": {"kernel": jax.numpy.array([[3.0, 0], [0, 1]])}}
        >>> truncate_layers(params, ranks={"head": 1})["head"]["kernel"].tolist()
        [[3.0, 0.0], [0.0, 0.0]]
    """
    for path, rank in ranks.items():
        layer = find_layer(params, path)
        rank = checks.validate_integer(
            rank, f"The rank of {path!r}", 0, min(layer.inputs, layer.outputs)
        )
        params = layer.replace_weights(params, truncate(layer.kernel(params), rank=rank))
    return params


def lip_head(
    params: PyTree,
    features: Features,
    labels: ArrayLike | None = None,
    *,
    rank: int,
    head: str | None = None,
) -> PyTree:
    """Applies the paper's `lip` to a head's kernel at `rank`. The bias is unchanged.

    Nothing checks that this helps, and on a softmax head it usually does not; `repair` checks.

    Args:
        params: Any tree.
        features: The head's inputs [n, d], `Batches` or `Moments`.
        labels: Class indices [n] or Y [n, c].
        rank: k. Static.
        head: The head's path, if more than one layer could be it.

    Examples:
        >>> params = {"head": {"kernel": jax.numpy.array([[3.0, 0], [0, 2]])}}
        >>> lip_head(params, jax.numpy.eye(2), [0, 1], rank=1)["head"]["kernel"].round().tolist()
        [[3.0, 0.0], [0.0, 1.0]]
    """
    inputs = None
    if not isinstance(features, Batches | Moments):
        inputs = checks.validate_matrix_shape(features, "features", "[n, d]").shape[1]
    layer = find_head(params, head, inputs=inputs, outputs=count_classes(labels))
    return layer.replace_weights(params, lip(layer.kernel(params), features, labels, rank=rank))
