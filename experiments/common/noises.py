"""The kinds of label noise. The study and the benchmarks both draw from `NOISES`."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import svdjax

MAX_FEATURES = 512
"""Feature-dependent noise looks at about this many of each row's numbers."""


def _wrap_label_noise(draw: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda key, truth, _, **options: draw(key, truth, **options)


def _draw_feature_noise(
    key: jax.Array, truth: Any, inputs: np.ndarray, **options: Any
) -> jax.Array:
    x = inputs.reshape(len(inputs), -1)
    x = x[:, :: x.shape[1] // (MAX_FEATURES + 1) + 1].astype(np.float32)
    return svdjax.feature_noise(key, truth, x, **options)


NOISES: dict[str, Callable[..., jax.Array]] = {
    "symmetric": _wrap_label_noise(svdjax.symmetric_noise),
    "pair": _wrap_label_noise(svdjax.pair_noise),
    "feature": _draw_feature_noise,
    "partial": _wrap_label_noise(svdjax.partial_labels),
    "flip": _wrap_label_noise(svdjax.flip_entries),
}
"""Each takes a key, the true classes [n], the inputs [n, ...], `rate` and `num_classes`."""

_NAME = re.compile(r"([a-z]+)(\d+)")


def draw_labels(
    kind: str, rate: float, truth: np.ndarray, inputs: Any, seed: int, count: int | None = None
) -> np.ndarray:
    """Class indices [n], or boolean candidate sets [n, c]. At rate 0, the truth itself."""
    if rate == 0:
        return truth
    key = jax.random.key(seed)
    given = np.asarray(NOISES[kind](key, truth, inputs, rate=rate, num_classes=count))
    return given if given.ndim == 1 else given > 0


def is_generated(name: str) -> bool:
    """Whether a label set is "clean", or a kind of noise with its rate in %, such as "pair40"."""
    return name == "clean" or ((parts := _NAME.fullmatch(name)) is not None and parts[1] in NOISES)


def parse_name(name: str) -> tuple[str, float]:
    """The kind and the rate of such a label set."""
    if not is_generated(name):
        raise ValueError(f"{name!r} must be one of {', '.join(NOISES)}, and then a rate in %.")
    parts = _NAME.fullmatch(name)
    return (parts[1], int(parts[2]) / 100) if parts else (name, 0)


def draw_by_name(name: str, truth: np.ndarray, inputs: Any, seed: int = 0) -> np.ndarray:
    """`draw_labels`, by the label set's name."""
    return draw_labels(*parse_name(name), truth, inputs, seed)
