"""`embed`: texts and images as features."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from svdjax import extras
from svdjax.errors import BlankInputWarning
from svdjax.inputs import images, tables
from svdjax.inputs.cache import EmbeddingCache
from svdjax.inputs.encoders import DEFAULTS, Encoder, resolve_encoder
from svdjax.inputs.strings import format_values


def embed(
    texts_or_images: Any,
    model: str | os.PathLike[str] | None = None,
    *,
    cache: bool = True,
    progress: bool = True,
) -> np.ndarray:
    """Features [n, d] in float32 from a pretrained model, on a GPU if PyTorch has one.

    It needs the "hf" extra. A text is truncated at the model's length. An empty text or an
    unreadable image gets zeros, and a warning names it.

    Args:
        texts_or_images: n texts; or n images, as paths, PIL images or uint8 arrays.
        model: A name on the Hugging Face hub, a `save_pretrained` directory, or one of the small
            defaults: "english", "multilingual" or "pictures". With None the input decides.
        cache: Whether to keep the features in the user's cache directory, by model and content.
        progress: Whether to show a progress bar once the work has taken two seconds.
    """
    if not (items := tables.to_list(texts_or_images)):
        raise ValueError("There is no text or image to embed.")
    encoder = resolve_encoder(model, items)
    if model is None and encoder.model == DEFAULTS["multilingual"]:
        warnings.warn(
            'The texts are not all English, so the model is "multilingual". Pass that as model '
            "from now on, so that the features of every call match.",
            stacklevel=2,
        )
    return embed_items(items, encoder, cache=cache, progress=progress)[0]


def embed_items(
    items: Sequence[Any], encoder: Encoder, *, cache: bool = True, progress: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The features [n, d], and whether each item [n] is empty or unreadable."""
    keys = list(map(images.compute_digest if encoder.is_image else _compute_text_digest, items))
    distinct = {key: item for key, item in zip(keys, items, strict=True) if key}
    store = EmbeddingCache(repr(encoder[2:])) if cache else None
    vectors = store.read(distinct) if store else {}
    if pending := [key for key in distinct if key not in vectors]:
        module = extras.require("svdjax.inputs.networks", extra="hf")
        batches = module.embed_batches(encoder, [distinct[key] for key in pending])
        disable = None if progress else True  # None draws only on a terminal or in a notebook.
        with tqdm(
            desc="Embedding", total=len(pending), delay=2, disable=disable, leave=False
        ) as bar:
            for batch in batches:
                vectors |= (new := {pending[index]: vector for index, vector in batch.items()})
                if store:
                    store.write(new)
                bar.update(len(batch))

    is_unreadable = np.array([key not in vectors for key in keys])
    if is_unreadable.any():
        _report_unreadable(items, np.flatnonzero(is_unreadable), encoder.is_image)
    zeros = np.zeros_like(next(iter(vectors.values())))
    return np.stack([vectors.get(key, zeros) for key in keys]), is_unreadable


def _report_unreadable(items: Sequence[Any], rows: np.ndarray, is_image: bool) -> None:
    paths = [is_image and isinstance(items[r], str | os.PathLike) and items[r] for r in rows]
    names = [f"{p} (row {r})" if p else f"row {r}" for p, r in zip(paths, rows, strict=True)]
    problem = "images cannot be read" if is_image else "texts are empty"
    suffix = f" and {len(rows) - 10:,} more" * (len(rows) > 10)
    message = f"{len(rows):,} of {len(items):,} {problem}: {', '.join(names[:10])}{suffix}."
    if len(rows) == len(items):
        raise ValueError(message)
    warnings.warn(message, BlankInputWarning, stacklevel=4)


def _compute_text_digest(item: object) -> bytes:
    """Empty for a missing text."""
    if isinstance(item, str):
        return hashlib.sha256(item.encode(errors="replace")).digest() if item.strip() else b""
    if item is None or str(item) in ("nan", "<NA>"):
        return b""
    raise ValueError(
        f"The input holds {format_values([item])}, which is neither a text nor an image."
    )
