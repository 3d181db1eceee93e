"""Edits below the head, after which the head is refitted.

Scaled activation projection (SAP; Kodge et al., arXiv 2403.08618) shrinks the input directions of a
kernel that rows with trusted labels hardly use. A direction with a fraction r of the energy of a
layer's inputs is scaled by a r / ((a - 1) r + 1), for a strength a.

Damping scales every kernel in a transformer's blocks. Wrong labels are stored in what the blocks
add to the residual stream, so the head then sees more of the embeddings.
"""

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import scipy.linalg

from svdjax.adapters import capture
from svdjax.adapters.base import FunctionalModel, HookSpec, LayerInfo
from svdjax.arrays.types import PyTree
from svdjax.fit import LabelIssues
from svdjax.trees.layers import Layer, find_layer, get_uneditable_reason

DAMPING = 0.5**0.5
"""A residual branch of two layers is then halved."""
SAP_STRENGTHS = (3e2, 1e3, 3e3, 1e4, 3e4, 1e5)
MAX_TRUSTED_ROWS = 2048
MAX_SAP_INPUTS = 8192


def select_trusted_rows(issues: LabelIssues) -> np.ndarray:
    """Returns the indices of the rows with the best label quality, round-robin over the classes."""
    order = np.lexsort((-issues.label_quality, issues.suggested_label))
    classes = issues.suggested_label[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(classes, classes)
    is_wrong = issues.label_quality[order] < 0.5
    count = min(MAX_TRUSTED_ROWS, max(1, np.sum(~is_wrong)))
    return order[np.lexsort((rank_in_class, is_wrong))][:count]


def scale_block_kernels(params: PyTree, layers: Mapping[str, LayerInfo]) -> PyTree:
    """Multiplies the kernel of each dense layer on tokens by `DAMPING`."""
    paths = (path for path, info in layers.items() if info.is_on_tokens)
    for layer in _find_editable_layers(params, paths):
        params = layer.replace_weights(params, layer.kernel(params) * DAMPING)
    return params


def find_sap_layers(params: PyTree, layers: Mapping[str, LayerInfo]) -> list[str]:
    """Returns the paths of the layers to which SAP can be applied."""
    paths = (path for path, info in layers.items() if info.has_patches)
    return [x.path for x in _find_editable_layers(params, paths) if x.inputs <= MAX_SAP_INPUTS]


def compute_input_grams(
    model: FunctionalModel, batches: Iterable[PyTree], paths: list[str]
) -> dict[str, np.ndarray]:
    """Sums the outer products of each layer's inputs."""
    grams = capture.run(model.network, model.params, batches, [HookSpec(p, "gram") for p in paths])
    totals = functools.reduce(lambda total, batch: list(map(np.add, total, batch)), grams)
    return dict(zip(paths, totals, strict=True))


def apply_sap(params: PyTree, grams: Mapping[str, np.ndarray], strength: float) -> PyTree:
    """Projects every kernel that `grams` names. A lower `strength` removes more."""
    for path, gram in grams.items():
        layer = find_layer(params, path)
        # For the normalised Gram matrix R the gain a R / ((a - 1) R + 1) needs no eigenvectors.
        kernel, system = np.asarray(layer.kernel(params), gram.dtype), gram / (gram.trace() or 1)
        system *= strength - 1
        system.flat[:: len(system) + 1] += 1
        solved = scipy.linalg.cho_solve(scipy.linalg.cho_factor(system.T, overwrite_a=True), kernel)
        params = layer.replace_weights(params, (kernel - solved) * (strength / (strength - 1)))
    return params


def _find_editable_layers(params: PyTree, paths: Iterable[str]) -> list[Layer]:
    layers = (find_layer(params, path) for path in paths)
    return [layer for layer in layers if not get_uneditable_reason(params, layer)]
