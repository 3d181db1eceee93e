"""Images, given as paths, encoded bytes, PIL images or arrays of pixels."""

import contextlib
import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from svdjax import extras

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""The formats that Pillow may open. Some of its others run external programs."""
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic"),
)


def is_image(item: object) -> bool:
    """Whether `item` is pixels, a PIL image, encoded bytes or a path object."""
    is_array = isinstance(item, np.ndarray) and item.ndim in (2, 3)
    return is_array or isinstance(item, os.PathLike | bytes) or hasattr(item, "getpixel")


def are_images(items: Sequence[Any]) -> bool:
    """Whether most non-empty items are images, or strings with an image's suffix."""
    sample = [a for a in items[:1000] if is_image(a) or (isinstance(a, str) and a.strip())]
    return 2 * sum(is_image(a) or a.strip().lower().endswith(SUFFIXES) for a in sample) > len(
        sample
    )


def open_image(item: object) -> Any:
    """An upright PIL image in its own mode. Raises ValueError if `item` cannot be decoded."""
    image, operations = (extras.require(f"PIL.{m}", extra="hf") for m in ("Image", "ImageOps"))
    try:
        if isinstance(item, np.ndarray):
            return image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
        if isinstance(item, image.Image):
            return operations.exif_transpose(item)
        image.init()
        source = io.BytesIO(item) if isinstance(item, bytes) else _resolve_path(item)
        with image.open(source, formats=[name for name in FORMATS if name in image.OPEN]) as file:
            return operations.exif_transpose(file)
    except Exception as error:  # A damaged file can raise nearly any type.
        name = item if isinstance(item, str | os.PathLike) else f"The {type(item).__name__}"
        raise ValueError(f"{name} cannot be read as an image ({error}).") from error


def convert_to_rgb(item: object, *, stretch: bool = False) -> Any:
    """An 8-bit RGB image, on white where it is transparent.

    White is 65,535 in a 16-bit image, and 1 or else 255 in one of floats. With `stretch`, it is
    the brightest pixel in both.
    """
    result, image = open_image(item), extras.require("PIL.Image", extra="hf")
    if result.mode.startswith(("I", "F")):
        pixels = np.nan_to_num(np.asarray(result, np.float32)).clip(0)
        white = 65_535 if result.mode != "F" else 1 if pixels.max() <= 1 else 255
        white = max(pixels.max(), 1e-30 if stretch else white)
        result = image.fromarray(np.uint8(255 * pixels / white))
    if result.has_transparency_data:
        background = image.new("RGBA", result.size, "white")
        result = image.alpha_composite(background, result.convert("RGBA"))
    return result.convert("RGB")


def encode_image(item: object) -> bytes | None:
    """An image in memory as an uncompressed TIFF, which keeps every mode; None if it is none."""
    if isinstance(item, np.ndarray) and (item.dtype != np.uint8 or item.shape[2:] > (4,)):
        raise ValueError(
            f"An image is {item.dtype} of shape {item.shape}. Pixels must be uint8, with shape "
            "[height, width] or [height, width, channels]."
        )
    with contextlib.suppress(ValueError):
        image, buffer = open_image(item), io.BytesIO()
        image = image.convert("RGBA") if image.has_transparency_data else image
        image.save(buffer, "TIFF", compression="raw")
        return buffer.getvalue()
    return None


def compute_digest(item: object) -> bytes:
    """The SHA-256 of an image's content; empty if it is missing."""
    if isinstance(item, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError), _resolve_path(item).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
        return b""
    content = item if isinstance(item, bytes) else encode_image(item)
    return hashlib.sha256(content).digest() if content else b""


def _resolve_path(item: Any) -> Path:
    path = Path(item.strip() if isinstance(item, str) else item).expanduser()
    if not path.is_file():  # Opening a pipe would block.
        raise FileNotFoundError("there is no such file")
    return path
