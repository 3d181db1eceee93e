"""Shared by the commands: the compilation cache, progress bars and feature loading."""

import contextlib
import os
from collections.abc import Callable, Generator

import numpy as np
from tqdm import tqdm

from svdjax.arrays import lazy
from svdjax.arrays.lazy import jax
from svdjax.inputs.cache import get_cache_directory

MAX_LOADED_BYTES = 2**28
"""Memory-mapped features up to this size in all are read once, which saves work on every pass."""


def use_compilation_cache() -> None:
    """Keeps every compiled program, however small, for the next run, should JAX be needed."""
    lazy.call_on_import(_set_compilation_cache)


def _set_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = get_cache_directory("jax")
        if not os.access(directory, os.W_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


@contextlib.contextmanager
def create_progress_bar(
    title: str, unit: str, total: int | None = None
) -> Generator[Callable[..., object]]:
    """Gives a function that advances a bar, which is drawn only on a terminal."""
    with tqdm(
        desc=title, unit=f" {unit}", total=total, disable=None, leave=False, delay=0.5
    ) as bar:
        yield bar.update


def load_if_small(layers: list[np.ndarray]) -> list[np.ndarray]:
    """The layers in memory if they are small, and as they are if not."""
    if sum(layer.size * max(layer.itemsize, 4) for layer in layers) > MAX_LOADED_BYTES:
        return layers
    return [np.asarray(layer) for layer in layers]
