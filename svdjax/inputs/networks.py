"""Running an encoder: sentence-transformers for texts, and transformers for images."""

import contextlib
import copy
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from svdjax.arrays import threads
from svdjax.inputs import images, pretrained
from svdjax.inputs.encoders import Encoder
from svdjax.inputs.strings import replace_surrogates

CHUNK_SIZE = 4096
"""Texts are sorted by length this many at a time."""
BATCHES_PER_CALL = 8
"""Of sentence-transformers' `encode`, each call of which visits every module."""
IMAGE_BATCH_SIZES = {"cpu": 4, "cuda": 64}
BATCHES_PER_RESULT = 8
"""Vectors are returned, and so cached and counted, after this many tasks."""

type Vectors = dict[int, np.ndarray]
"""By index among the items. An unreadable item has none."""
type Task = Callable[[], Vectors]


class Network(Protocol):
    """A model on a device."""

    def create_tasks(self, items: Sequence[Any], start: int) -> Iterable[Task]:
        """Calls that together embed `items`, whose first has the index `start`."""
        ...


def embed_batches(encoder: Encoder, items: Sequence[Any]) -> Iterator[Vectors]:
    """The vectors of all readable items, some at a time."""
    network, device = _load_network(encoder, encoder.locate()), pretrained.get_device()
    tasks = itertools.chain.from_iterable(
        network.create_tasks(items[start : start + CHUNK_SIZE], start)
        for start in range(0, len(items), CHUNK_SIZE)
    )
    # On a CPU, a batch for each core is faster than all cores on one batch.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if device.type == "cpu" else thread_count)
    try:
        worker_count = thread_count if device.type == "cpu" else 2
        results = threads.map_with_prefetch(
            torch.inference_mode()(lambda task: task()), tasks, worker_count
        )
        for group in itertools.batched(results, BATCHES_PER_RESULT, strict=False):
            yield {index: vector for vectors in group for index, vector in vectors.items()}
    finally:
        torch.set_num_threads(thread_count)
        if device.type != "cpu":
            torch.accelerator.empty_cache()  # JAX may need the memory next.


def embed_captions(encoder: Encoder, texts: Sequence[str]) -> np.ndarray | None:
    """The text features [c, d] of a CLIP-like image encoder; None if it has no text tower."""
    network = _load_network(encoder, directory := encoder.locate())
    if not isinstance(network, ImageNetwork) or not hasattr(network.model, "get_text_features"):
        return None
    tokenizer = pretrained.load_processor(directory, is_image=False)
    # SigLIP reads the last position, so it needs the full length that it was trained on.
    length = network.model.config.text_config.max_position_embeddings
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    tokens = tokenizer(list(texts), return_tensors="pt", **options).to(network.model.device)
    tokens.pop("token_type_ids", None)
    with torch.inference_mode():
        return network.model.get_text_features(**tokens).pooler_output.cpu().numpy()


@functools.lru_cache(maxsize=1)
def _load_network(encoder: Encoder, directory: Path) -> Network:
    with pretrained.guard_loading(directory):
        if encoder.is_image:
            return ImageNetwork(directory, encoder.version)
        return (TextNetwork if encoder.version > 1 else Version1TextNetwork)(directory)


class TextNetwork:
    """Embeds as `SentenceTransformer(directory).encode` does."""

    def __init__(self, directory: Path) -> None:
        from sentence_transformers import SentenceTransformer

        for module in _read_json(directory / "modules.json"):
            parent = directory / module["path"]
            for path in (parent.rglob if module["path"] else parent.glob)("pytorch_model.bin"):
                if not any(path.parent.glob("*.safetensors")):
                    raise ValueError(f"{path} is a pickle, which is never read")
        logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
        self._model = SentenceTransformer(
            str(directory),
            device=str(pretrained.get_device()),
            model_kwargs={"use_safetensors": True, "dtype": torch.float32},
            **pretrained.LOCAL_OPTIONS,
        )
        self._counter = None
        if (network := self._model.transformers_model) is not None:
            pretrained.load_model(
                directory, type(network), "auto", "pooler."
            )  # It checks the keys.
            tokenizer = self._model.tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            tokenizer.padding_side = "right"
            self._model.max_seq_length = pretrained.get_max_length(network, tokenizer)
            self._counter = copy.deepcopy(tokenizer)  # Other threads use the original.
            self._model.encode(["a"])  # The first call configures the tokenizer, in one thread.

    def create_tasks(self, items: Sequence[Any], start: int) -> Iterator[Task]:
        """Of texts of similar length."""

        texts = list(map(replace_surrogates, items))

        def embed(rows: np.ndarray) -> Vectors:
            options = {"batch_size": -(-len(rows) // BATCHES_PER_CALL), "show_progress_bar": False}
            vectors = self._model.encode([texts[row] for row in rows], **options)
            return dict(zip((start + rows).tolist(), vectors, strict=True))

        # Batches of equal token counts need no padding, unlike those of equal string lengths.
        tokens = self._counter(texts, truncation=True)["input_ids"] if self._counter else texts
        lengths = np.array(list(map(len, tokens))).clip(1)
        token_count = BATCHES_PER_CALL * pretrained.get_batch_tokens(self._model.device)
        batches = pretrained.split_by_length(lengths, token_count)
        return (functools.partial(embed, rows) for rows in batches)


class Version1TextNetwork:
    """The features of heads whose encoder has version 1: no prompts, and no dense layers.

    It takes the first or the last token if the directory's pooling says so, and else their mean.
    """

    def __init__(self, directory: Path) -> None:
        model = pretrained.load_model(directory, transformers.AutoModel, torch.float32, "pooler.")
        self._model = model.to(pretrained.get_device())
        self._tokenizer = pretrained.load_processor(directory, is_image=False)
        pooling = _read_json(directory / "1_Pooling" / "config.json")
        self._modes = [key.removeprefix("pooling_mode_") for key in pooling if pooling[key]]
        self._modes.append(pooling.get("pooling_mode"))
        self._normalize = "Normalize" in str(_read_json(directory / "modules.json"))
        self._length = _read_json(directory / "sentence_bert_config.json").get("max_seq_length")

    def create_tasks(self, items: Sequence[Any], start: int) -> Iterator[Task]:
        """Of texts of similar length."""
        texts, length = list(map(replace_surrogates, items)), self._length or 512
        batches = pretrained.batch_texts(
            self._tokenizer, [texts], self._model, pad=True, max_length=length
        )
        return (functools.partial(self._embed, start + rows, inputs) for rows, inputs in batches)

    def _embed(self, rows: np.ndarray, arrays: dict[str, np.ndarray]) -> Vectors:
        model = self._model
        inputs = {key: torch.from_numpy(a).to(model.device) for key, a in arrays.items()}
        tower = model.get_encoder() if model.config.is_encoder_decoder else model
        states = getattr(tower, "text_model", tower)(**inputs).last_hidden_state
        mask = inputs["attention_mask"]
        if "cls" in self._modes or "cls_token" in self._modes:
            vectors = states[:, 0].clone()
        elif "lasttoken" in self._modes:
            vectors = states[torch.arange(len(states)), mask.sum(1) - 1]
        else:
            vectors = (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        vectors = torch.nn.functional.normalize(vectors) if self._normalize else vectors
        return dict(zip(rows.tolist(), vectors.cpu().numpy(), strict=True))


class ImageNetwork:
    """Gives a CLIP-like model's image features, or timm's; or else the class token or the mean."""

    def __init__(self, directory: Path, version: int) -> None:
        model = pretrained.load_model(directory, transformers.AutoModel, torch.float32, "pooler.")
        self.model, self._is_version_1 = model.to(pretrained.get_device()), version == 1
        self._processor = pretrained.load_processor(directory, is_image=True)
        if hasattr(model.config, "mask_ratio"):  # A masked autoencoder would drop random patches.
            model.config.mask_ratio = 0.0
        has_modules = self._is_version_1 and (directory / "modules.json").exists()
        self._normalize = has_modules and "Normalize" in str(_read_json(directory / "modules.json"))

    def create_tasks(self, items: Sequence[Any], start: int) -> Iterator[Task]:
        """Of consecutive images."""
        size = IMAGE_BATCH_SIZES.get(self.model.device.type, IMAGE_BATCH_SIZES["cuda"])
        batches = itertools.batched(enumerate(items, start), size, strict=False)
        return (functools.partial(self._embed, batch) for batch in batches)

    def _embed(self, batch: Iterable[tuple[int, Any]]) -> Vectors:
        pixels = {}
        for index, item in batch:
            with contextlib.suppress(ValueError):
                image = images.convert_to_rgb(item, stretch=self._is_version_1)
                pixels[index] = self._processor([image], return_tensors="pt")["pixel_values"]
        if not pixels:
            return {}
        vectors = self._pool(torch.cat(list(pixels.values())).to(self.model.device))
        vectors = torch.nn.functional.normalize(vectors) if self._normalize else vectors
        return dict(zip(pixels, vectors.cpu().numpy(), strict=True))

    def _pool(self, pixels: torch.Tensor) -> torch.Tensor:
        if hasattr(self.model, "get_image_features") and not self._is_version_1:
            return self.model.get_image_features(pixel_values=pixels).pooler_output
        tower = getattr(self.model, "vision_model", self.model)
        outputs = tower(pixel_values=pixels)
        if hasattr(tower, "timm_model") and not self._is_version_1:
            return outputs.pooler_output
        states, embeddings = outputs.last_hidden_state, getattr(tower, "embeddings", None)
        if states.ndim == 4:
            return states.mean((2, 3))
        has_token = hasattr(embeddings, "cls_token") or hasattr(embeddings, "class_embedding")
        return states[:, 0].clone() if has_token else states.mean(1)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
