"""Finding a network's head by what it computes, and the earlier layers to probe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from svdjax.adapters import capture
from svdjax.adapters.base import OUTPUT, FunctionalModel, HookSpec, LayerInfo, ModelTrace
from svdjax.arrays.labels import count_classes
from svdjax.arrays.types import PyTree
from svdjax.errors import OptionError
from svdjax.repairs import preconditions
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.trees.layers import find_layer, list_layers

TRACED_ROWS = 7
"""Few, and unlikely to be the length of any other axis."""


class ModelStructure(NamedTuple):
    """Where to read a network.

    Attributes:
        head: The head.
        hooks: All that a pass reads, so that one compiled program serves every pass.
        probe_indices: In `hooks`, of the earlier layers and then of the head's inputs.
        output_index: In `hooks`, of the model's output.
        backbone: The layers that run before the head.
        threshold: For a head with one output, the value above which it means class 1.
    """

    head: HeadAccessor
    hooks: tuple[HookSpec, ...]
    probe_indices: list[int]
    output_index: int
    backbone: dict[str, LayerInfo]
    threshold: float

    @property
    def is_transformer(self) -> bool:
        """Whether it has feed-forward blocks on the tokens of a sequence."""
        paths = _find_expanding_layers(self.backbone)
        return any(self.backbone[path].is_on_tokens for path in paths)

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        """Returns the classes [m] that the model's output stands for."""
        output = np.float32(output).reshape(len(output), -1)
        return output.argmax(axis=1) if output.shape[1] > 1 else 1 * (output[:, 0] > self.threshold)


class _HeadMatch(NamedTuple):
    inputs: HookSpec
    output: HookSpec
    head: HeadAccessor


def find_structure(
    model: FunctionalModel,
    inputs: PyTree,
    labels: np.ndarray,
    head_path: str | None,
    probe_paths: Sequence[str] | None,
) -> ModelStructure:
    """Runs one batch, and takes for the head the dense layer whose logits the model returns."""
    network, params, _ = model
    count = min(capture.count_rows(inputs), TRACED_ROWS)
    trace = network.trace_layers(params, capture.take_rows(inputs, slice(count)))
    stored = {layer.path: layer for layer in list_layers(params)}
    called = {p: info for p, info in trace.layers.items() if p in stored and info.shape[0] == count}

    def resolve_path(ending: str) -> str:
        if (path := find_layer(params, ending).path) not in called:
            raise ValueError(f"The layer {path!r} does not run on the rows. These do: {[*called]}.")
        return path

    def list_layers_before(path: str) -> dict[str, LayerInfo]:
        return dict([*called.items()][: [*called].index(path)])

    paths = [resolve_path(head_path)] if head_path else called
    pairs = _list_head_candidates(trace, count, {path: called[path] for path in paths})
    if not pairs:
        raise ValueError(
            f"{'That layer is not a' if head_path else 'The model runs no'} dense layer with as "
            f"many outputs as it returns. It returns the shapes {[*trace.outputs.values()]} for "
            f"{count} rows, and must return a logit for each row and class."
        )
    if probe_paths is None:
        probe_paths = _select_probe_layers(list_layers_before(pairs[-1][0].path))
    probes = dict.fromkeys(HookSpec(resolve_path(path), "pooled") for path in probe_paths)
    hooks = tuple(dict.fromkeys([*probes, *(hook for pair in pairs for hook in pair)]))
    arrays = dict(zip(hooks, next(capture.run(network, params, [inputs], hooks)), strict=True))

    matches: dict[str, _HeadMatch] = {}
    for hook, output in pairs:
        head = HeadAccessor(params, stored[hook.path])
        if arrays[hook].shape[1] == head.layer.inputs:
            logits = np.float64(arrays[hook]) @ head.weights[0] + head.weights[1]
            returned = arrays[output].reshape(len(logits), -1)
            if scale := preconditions.find_logit_scale(logits, returned):
                head = HeadAccessor(params, head.layer, scale)
                matches.setdefault(hook.path, _HeadMatch(hook, output, head))
    if not matches:
        raise ValueError(
            f"The model's output is not that of a dense layer; {[*{h.path: 0 for h, _ in pairs}]} "
            "were tried. Only a positive factor, a softmax or a sigmoid may follow the head."
        )
    hook, output, head = _select_head(list(matches.values()), count_classes(labels) or 0)
    indices = [hooks.index(item) for item in (*(p for p in probes if p.path != hook.path), hook)]
    # A single output is a logit or a probability.
    logit = arrays[hook][0] @ head.weights[0][:, 1] + head.weights[1][1]
    value = arrays[output].flat[0]
    threshold = 0.5 * (abs(value - scipy.special.expit(logit)) < abs(value - logit))
    backbone = list_layers_before(hook.path)
    return ModelStructure(head, hooks, indices, hooks.index(output), backbone, threshold)


def _list_head_candidates(
    trace: ModelTrace, row_count: int, layers: dict[str, LayerInfo]
) -> list[tuple[HookSpec, HookSpec]]:
    """Each pooling of a dense layer's inputs, with each output that is as wide as the layer's."""
    widths = {
        name: (*shape, 1)[1]
        for name, shape in trace.outputs.items()
        if shape[:1] == (row_count,) and len(shape) <= 2
    }
    widths = {"logits": widths["logits"]} if "logits" in widths else widths
    return [
        (HookSpec(path, reduction), HookSpec(name, OUTPUT))
        for path, info in layers.items()
        for name, width in widths.items()
        if info.outputs == width and not info.is_convolution
        for reduction in ("pooled", *("first", "last_token", "last") * info.is_on_tokens)
    ]


def _select_head(matches: list[_HeadMatch], class_count: int) -> _HeadMatch:
    """The narrowest with an output for every class, since a model may return an embedding too."""
    matches = [match for match in matches if match.head.class_count >= class_count] or matches
    min_count = min(match.head.class_count for match in matches)
    matches = [match for match in matches if match.head.class_count == min_count]
    if len(paths := [match.inputs.path for match in matches]) > 1:
        message = f"The model returns several heads' logits. Pass {{option}} as one of {paths}."
        raise OptionError(message, "head=", "--head")
    return matches[0]


def _find_expanding_layers(layers: dict[str, LayerInfo]) -> list[str]:
    """The dense layers that widen each token, which in a transformer read the residual stream."""
    return [
        path
        for path, info in layers.items()
        if len(info.shape) > 2 and not info.is_convolution and info.outputs > info.shape[-1]
    ]


def _select_probe_layers(backbone: dict[str, LayerInfo]) -> list[str]:
    """The layers at a third and two thirds of the depth, after any that reads token embeddings.

    Fine-tuning can spread wrong labels through all of a transformer, but hardly changes those.
    """
    paths = _find_expanding_layers(backbone) or list(backbone)
    on_tokens = [path for path, info in backbone.items() if info.is_on_tokens]
    return on_tokens[:1] + [paths[len(paths) * third // 3] for third in (1, 2) if paths]
