"""Naming what to read: a file or a directory, or a part of one as PATH:NAME."""

import os
from pathlib import Path
from typing import NamedTuple

PathLike = str | os.PathLike[str]

ARRAY_SUFFIXES = (".npy", ".npz", ".mat")
TABLE_SUFFIXES = (
    *(kind + end for end in ("", ".gz") for kind in (".csv", ".tsv", ".jsonl", ".json")),
    *(".parquet", ".xlsx"),
)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".bin", ".ckpt")


class Source(NamedTuple):
    """A path, and the array or columns in it if they were named."""

    path: Path
    name: str | None

    @staticmethod
    def parse(text: PathLike) -> "Source":
        """Splits PATH:NAME at the first colon that follows a known suffix or a directory.

        Examples:
            >>> Source.parse("labels.csv:category").name
            'category'
        """
        parts = os.fspath(text).split(":")
        for count in () if os.path.exists(text) else range(1, len(parts)):
            path = Path(":".join(parts[:count])).expanduser()
            is_directory = bool(parts[0]) and os.path.isdir(path)
            if is_directory or get_suffix(path) in ARRAY_SUFFIXES + TABLE_SUFFIXES:
                return Source(path, ":".join(parts[count:]) or None)
        return Source(Path(text).expanduser(), None)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


def get_suffix(path: Path) -> str:
    """In lower case, such as ".csv" or ".csv.gz"."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def validate_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    """The suffix of a file that must exist, and must end in one of `suffixes`."""
    suffix = get_suffix(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if suffix in _PICKLE_SUFFIXES:
        raise ValueError(
            f"{path} is named like a pickle, which can run code when read, so it is refused. If "
            "you trust it, load it yourself, then save weights with safetensors.torch.save_file("
            "state_dict, 'model.safetensors'), arrays with numpy.save, or a table with to_parquet."
        )
    if suffix not in suffixes or path.is_dir():
        raise ValueError(f"{path} must be a file that ends in one of {', '.join(suffixes)}.")
    return suffix
