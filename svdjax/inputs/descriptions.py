"""Zero-shot class scores: the cosine of each row's embedding with a phrase for each class."""

import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from svdjax import extras
from svdjax.errors import BlankInputWarning, OptionError
from svdjax.inputs import embedding
from svdjax.inputs.encoders import Encoder
from svdjax.inputs.schema import Schema


def embed_descriptions(phrases: Sequence[object], encoder: Encoder) -> np.ndarray:
    """Returns unit vectors [c, d] in the encoder's space. One for images needs a text tower."""
    if not all(isinstance(phrase, str) and phrase.strip() for phrase in phrases):
        raise ValueError("Each class description must be a text that is not empty.")
    if not encoder.is_image:
        return _normalize_rows(embedding.embed_items(phrases, encoder)[0])
    vectors = extras.require("svdjax.inputs.networks", extra="hf").embed_captions(encoder, phrases)
    if vectors is None:
        message = (
            f"Class descriptions of images need a model that embeds texts too, and {encoder.model} "
            "does not. Pass a CLIP-like one, as in {option}google/siglip-base-patch16-224."
        )
        raise OptionError(message, "embed=", "--embed ")
    return _normalize_rows(vectors)


def score_descriptions(features: np.ndarray, descriptions: np.ndarray) -> np.ndarray:
    """Returns the cosines [n, c] of embeddings [n, d] with `embed_descriptions`."""
    if features.shape[1] != descriptions.shape[1]:
        raise ValueError(
            f"features has {features.shape[1]} columns, but the class descriptions' embeddings "
            f"{descriptions.shape[1]}. Name the model that made the features as embed."
        )
    return features @ descriptions.T / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-12)


def score_table(table: pa.Table, schema: Schema, phrases: Sequence[str]) -> np.ndarray:
    """Returns the mean cosines [n, c] over a table's embedded columns."""
    if not (fields := schema.embedded_fields):
        message = "Class descriptions need a column of texts or images, and {option}."
        raise OptionError(message, "embed=True", "--embed")
    vectors = [embed_descriptions(phrases, field.encoder) for field in fields]
    # The cache then holds these embeddings, and the features' own pass warns of blank rows.
    with warnings.catch_warnings(action="ignore", category=BlankInputWarning):
        columns = (Schema((field,)).encode(table)[0] for field in fields)
        return np.mean(list(map(score_descriptions, columns, vectors)), axis=0)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
