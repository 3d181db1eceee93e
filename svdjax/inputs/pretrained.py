"""Loading a Hugging Face directory, and batching texts for it. None of its own code is run."""

import contextlib
import json
import os
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import DTypeLike

BATCH_TOKENS = {"cpu": 512, "cuda": 16_384}
"""By device. On a CPU, more would not fit in the cache."""
LOCAL_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_CUSTOM_CODE = re.compile(r'"auto_map"|_implementation\w*": (\{[^}]*|"[^"]*)/')
"""A model's own classes, or a kernel from the hub."""


def get_device() -> torch.device:
    """PyTorch's accelerator, or the CPU. JAX must then not preallocate most of its memory."""
    if device := torch.accelerator.current_accelerator(check_available=True):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return device or torch.device("cpu")


@contextlib.contextmanager
def guard_loading(directory: Path) -> Generator[None]:
    """Refuses custom code and quantised weights, and turns a failure to load into a ValueError."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        for path in directory.glob("*config.json"):
            config = json.loads(path.read_bytes())
            if _CUSTOM_CODE.search(json.dumps(config)):
                raise ValueError("it needs code of its own, which is never run")
            if config.get("quantization_config"):
                raise ValueError("it is quantised; dequantise it first")
        yield
    except Exception as error:  # transformers raises many types, and tokenizers a bare Exception.
        raise ValueError(f"Cannot load the model in {directory}: {str(error)[:300]}.") from error


def load_model(
    directory: Path, model_class: Any, dtype: DTypeLike, optional_prefix: str = ""
) -> Any:
    """The model, on the CPU. Only weights that start with `optional_prefix` may be missing."""
    model, information = model_class.from_pretrained(
        directory, use_safetensors=True, output_loading_info=True, dtype=dtype, **LOCAL_OPTIONS
    )
    missing = information["missing_keys"]
    if missing := sorted(
        k for k in missing if not (optional_prefix and k.startswith(optional_prefix))
    ):
        raise ValueError(f"it lacks the weights {missing[:3]}, so they would be random")
    return model


def load_processor(directory: Path, is_image: bool) -> Any:
    """Its image processor, or else its tokenizer, which pads on the right to keep positions."""
    if is_image:
        return transformers.AutoImageProcessor.from_pretrained(directory, **LOCAL_OPTIONS)
    return transformers.AutoTokenizer.from_pretrained(
        directory, padding_side="right", **LOCAL_OPTIONS
    )


def get_max_length(model: Any, tokenizer: Any) -> int:
    """The most tokens that both allow. RoBERTa's positions start after its padding index."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", -1)
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding_index := getattr(positions, "padding_idx", None)) is not None:
        count -= padding_index + 1
    return min(tokenizer.model_max_length, count if count > 0 else 2**20)


def batch_texts(
    tokenizer: Any, columns: list[list[str]], model: Any, *, pad: bool, max_length: int = 2**20
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Indices and inputs for texts or pairs, sorted by length so that little is padding.

    A text for which the tokenizer has no token is left out.
    """
    max_length = min(max_length, get_max_length(model, tokenizer))
    tokens = tokenizer(*columns, truncation=True, max_length=max_length)
    lengths = np.array([len(ids) for ids in tokens["input_ids"]])
    pad = pad and bool(tokenizer.pad_token)
    for rows in split_by_length(lengths, get_batch_tokens(model.device) if pad else 1):
        batch = {key: [values[row] for row in rows] for key, values in tokens.items()}
        yield rows, dict(tokenizer.pad(batch, padding=pad, return_tensors="np"))


def get_batch_tokens(device: torch.device) -> int:
    """The number of tokens in one batch."""
    return BATCH_TOKENS.get(device.type, BATCH_TOKENS["cuda"])


def split_by_length(lengths: np.ndarray, token_count: int) -> Iterator[np.ndarray]:
    """The indices of the non-zero `lengths`, longest first, in batches of about `token_count`."""
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(order):
        rows, order = np.split(order, [max(token_count // lengths[order[0]], 1)])
        yield rows
