"""Choosing a pretrained model and locating its files, without loading it."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from svdjax.inputs import images

DEFAULTS = {
    "english": "sentence-transformers/all-MiniLM-L6-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "pictures": "facebook/dinov2-small",
}
VERSION = 2
"""Of the way in which a model's outputs become features. Heads of every version keep theirs."""

_FILES = ("*.json", "*.safetensors", "*.model", "vocab.txt", "merges.txt")
_MODULE_FILES = {1: ("1_Pooling/config.json",), 2: ("[0-9]*_*/*.json", "[0-9]*_*/*.safetensors")}
"""By version, the files of sentence-transformers modules that the digest covers."""
_ENGLISH = re.compile(
    r"\b(the|and|of|to|is|that|this|with|for|from|are|were|be|been|have|not|it|its|you|your|my|"
    r"they|their|she|his|what|who|how|why|when|where|which|can|could|would|does|did|but|there)\b"
)
_OTHER = re.compile(
    r"\b(el|la|los|las|que|es|una?|por|para|con|del?|les?|des|est|une|et|je|pas|pour|der|die|das|"
    r"und|ist|nicht|ich|ein|eine|il|che|di|non|em|um|uma|het|een|van|och|nie|bir|yang|dan)\b"
    r"|[^\W\x00-\x7f]+"
)


class Encoder(NamedTuple):
    """A model, pinned so that a saved head gets the features that it was fitted to.

    Attributes:
        model: A name on the Hugging Face hub, or a directory.
        revision: The hub's commit; None for a directory.
        digest: Of the model's files.
        is_image: Whether it takes images, and not texts.
        version: See `VERSION`.
    """

    model: str
    revision: str | None
    digest: str
    is_image: bool
    version: int = 1

    def locate(self) -> Path:
        """The directory of its files, which must be unchanged."""
        directory = _download(self.model, self.revision) if self.revision else Path(self.model)
        if not directory.is_dir() or _compute_digest(directory, self.version) != self.digest:
            raise ValueError(
                f"The model in {self.model} is missing, or is not the one that the head was fitted "
                "with. Pass its directory to svdjax predict as --embed, or to load_head as embed."
            )
        return directory

    def relocate(self, model: str) -> "Encoder | None":
        """The same encoder at `model`; None if that has other files."""
        name, revision, directory = _find_model(model)
        is_same = _compute_digest(directory, self.version) == self.digest
        return self._replace(model=name, revision=revision) if is_same else None


def resolve_encoder(model: Any, items: Sequence[Any]) -> Encoder:
    """The given `model`, or with None a default that suits the texts or images."""
    is_image = images.are_images(items)
    if model is None:
        model = "pictures" if is_image else "english" if is_english(items) else "multilingual"
    name, revision, directory = _find_model(model)
    if not any(directory.glob("*.safetensors")):
        raise ValueError(
            f"{model} must have weights in .safetensors files, as save_pretrained writes them. "
            "Pickled weights are never read."
        )
    has_tokenizer = any(directory.glob("tokenizer*.json")) or any(directory.glob("vocab.*"))
    if is_image and has_tokenizer and not any(directory.glob("*processor_config.json")):
        raise ValueError(f"The input is images, but {model} has no image processor.")
    digest = _compute_digest(directory, VERSION)
    return Encoder(name, revision, digest, is_image or not has_tokenizer, VERSION)


def is_english(texts: Sequence[Any]) -> bool:
    """True unless a tenth of the texts look like other languages, or few sentences like English."""
    sample = [t[:500].lower() for t in texts[:: len(texts) // 2000 + 1] if isinstance(t, str)]
    counts = [(len(_ENGLISH.findall(text)), len(_OTHER.findall(text))) for text in sample]
    sentences = [own > 0 for (own, _), t in zip(counts, sample, strict=True) if t.count(" ") > 4]
    is_unknown = len(sentences) >= 20 and sum(sentences) < 0.3 * len(sentences)
    return not is_unknown and sum(other > own for own, other in counts) <= 0.1 * len(sample)


class _DelayedProgressBar(tqdm):
    """Shows only during a real download."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"delay": 2, "disable": None, "leave": False})


def _find_model(model: Any) -> tuple[str, str | None, Path]:
    """Its name, its revision and its directory."""
    name = str(DEFAULTS.get(model, model))
    if (directory := Path(name).expanduser().resolve()).is_dir():
        return str(directory), None, directory
    directory = _download(name, None)
    return name, directory.name, directory


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        directory = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(_FILES),
            ignore_patterns=["onnx/*", "openvino/*", "coreml/*"],
            tqdm_class=_DelayedProgressBar,
        )
    except Exception as error:  # Its HTTP clients raise their own types.
        cause = str(error).strip().splitlines()[0][:200]
        raise ValueError(
            f"{name} is no directory, and cannot be fetched from the Hugging Face hub ({cause})."
        ) from error
    return Path(directory)


def _compute_digest(directory: Path, version: int) -> str:
    total, patterns = hashlib.sha256(), (*_FILES, *_MODULE_FILES.get(version, ()))
    for path in sorted({path for pattern in patterns for path in directory.glob(pattern)}):
        status = path.stat()
        digest = _hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        total.update(path.name.encode() + digest)
    return total.hexdigest()[:32]


@functools.lru_cache
def _hash_file(path: Path, *status: int) -> bytes:
    """A file is read again only if its `status` has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
