"""A `save_pretrained` directory as a network whose inputs are texts, or the paths of images.

No code in the directory is run, and nothing is fetched.
"""

import abc
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from svdjax.adapters import base
from svdjax.adapters.pytorch import TorchAdapter
from svdjax.arrays.types import PyTree
from svdjax.files import Checkpoint, huggingface_directories
from svdjax.inputs import images, pretrained

SORTED_TEXT_COUNT = 1024
"""So many texts are sorted by length at a time, which leaves almost no padding."""
IMAGE_BATCH_SIZE = 32


class _PipelineAdapter(TorchAdapter):
    """Prepares strings [m, k] as the model's pipeline does."""

    def __init__(self, model: Any, prepare: Any) -> None:
        super().__init__(model, {})
        self.config, self._prepare = model.config, prepare

    @abc.abstractmethod
    def _iterate_batches(self, raw: np.ndarray) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """The positions of some rows and the model's inputs for them, until all have come."""

    def build_step(self, params: PyTree, hooks: Sequence[base.HookSpec]) -> base.Step:
        build_step = super().build_step(params, hooks)

        def run(raw: np.ndarray) -> list[np.ndarray]:
            indices, *result = zip(
                *((rows, *build_step(x)) for rows, x in self._iterate_batches(raw)), strict=True
            )
            order = np.argsort(np.concatenate(indices))
            return [
                np.sum(parts, axis=0)
                if hook_spec.reduction == "gram"
                else np.concatenate(parts)[order]
                for hook_spec, parts in zip(hooks, result, strict=True)
            ]

        return run

    def trace_layers(self, params: PyTree, inputs: np.ndarray) -> base.ModelTrace:
        # A model that cannot pad takes one row at a time, so one stands for all.
        result = super().trace_layers(params, next(self._iterate_batches(inputs[:1]))[1])
        output_shapes: dict[str, tuple[int, ...]] = {
            name: (len(inputs), *shape[1:]) for name, shape in result.outputs.items()
        }
        layers = {
            path: info._replace(shape=(len(inputs), *info.shape[1:]))
            for path, info in result.layers.items()
            if info.shape[0] == 1
        }
        return base.ModelTrace(layers, output_shapes)


class TextClassifierAdapter(_PipelineAdapter):
    """A text, or a pair of them, in each row."""

    def choose_batch_size(self, params: PyTree, most: int) -> int:
        return SORTED_TEXT_COUNT

    def _iterate_batches(self, raw: np.ndarray) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        pads = getattr(self.config, "pad_token_id", None) is not None
        missing_rows = set(range(len(raw)))
        for rows, inputs in pretrained.batch_texts(
            self._prepare, raw.T.tolist(), self._model, pad=pads
        ):
            missing_rows -= set(rows.tolist())
            yield rows, inputs
        if missing_rows:
            raise ValueError(f"The model has no tokens for the text {raw[min(missing_rows), 0]!r}.")


class ImageClassifierAdapter(_PipelineAdapter):
    """An image's path in each row."""

    def choose_batch_size(self, params: PyTree, most: int) -> int:
        return IMAGE_BATCH_SIZE

    def _iterate_batches(self, raw: np.ndarray) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        rgb_images = [images.convert_to_rgb(path) for path in raw[:, 0]]
        yield np.arange(len(raw)), dict(self._prepare(rgb_images, return_tensors="pt"))


def load_classifier(directory: Path) -> TextClassifierAdapter | ImageClassifierAdapter:
    """The classifier in a directory whose weights `read_checkpoint` has accepted."""
    settings = huggingface_directories.read_json(directory / huggingface_directories.CONFIG)
    is_image = "ForImageClassification" in str(settings.get("architectures"))
    if not (is_image or "ForSequenceClassification" in str(settings.get("architectures"))):
        raise ValueError(
            f"{directory} holds {settings.get('architectures')}, which is no classifier of texts "
            "or images. To fit a head to an encoder's output, use svdjax fit."
        )
    if (kind := settings.get("problem_type")) in ("regression", "multi_label_classification"):
        raise ValueError(
            f"The model in {directory} is for {kind}; each row must have one true class."
        )
    if not (is_image or (directory / "tokenizer_config.json").exists()):
        raise ValueError(f"{directory} has no tokenizer_config.json. Save the tokenizer there too.")

    auto: Any = transformers.AutoModelForSequenceClassification
    if is_image:
        auto = transformers.AutoModelForImageClassification
    with pretrained.guard_loading(directory):
        model = pretrained.load_model(directory, auto, "auto").to(pretrained.get_device())
        processor = pretrained.load_processor(directory, is_image)
    return (ImageClassifierAdapter if is_image else TextClassifierAdapter)(model, processor)


def wrap_model(
    network: TextClassifierAdapter | ImageClassifierAdapter, checkpoint: Checkpoint
) -> base.FunctionalModel:
    """The network with the weights that the checkpoint holds too. `merge_params` returns those."""
    stored = checkpoint.params

    def compute_signature(array: np.ndarray) -> tuple[Any, ...]:
        return array.shape, np.float32(array.flat[:64]).tobytes()

    # transformers renames some weights as it loads them, so those are known by their values.
    signatures = collections.defaultdict(list)
    for key in stored.keys() - network.weights.keys():
        signatures[compute_signature(stored[key])].append(key)
    keys = {
        n: [n] if n in stored else signatures[compute_signature(array)]
        for n, array in network.weights.items()
    }

    def merge_params(params: PyTree) -> dict[str, Any]:
        changed = {name: new for name, new in params.items() if new is not network.weights[name]}
        if unmatched := [name for name in changed if len(keys[name]) != 1]:
            raise ValueError(
                f"{checkpoint.path} stores {unmatched[0]!r} in a form that is not known."
            )
        return stored | {keys[n][0]: a.astype(stored[keys[n][0]].dtype) for n, a in changed.items()}

    params = {n: a for n, a in network.weights.items() if a.ndim < 2 or len(keys[n]) == 1}
    return base.FunctionalModel(network, params, merge_params)
