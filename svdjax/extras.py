"""Imports of optional dependencies that name the extra to install."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """Imports `module`, or says which of svdjax's extras provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with svdjax's '{extra}' extra: "
            f'run pip install ".[{extra}]" in a clone of svdjax.',
            name=error.name,
        ) from error
