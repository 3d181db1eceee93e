"""Arrays from .npy, .npz and .mat files."""

import contextlib
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from svdjax.inputs import parsing
from svdjax.inputs.strings import format_values


@contextlib.contextmanager
def _describe_errors(path: Path) -> Generator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged archive or header can raise nearly any type.
        if "v7.3" in str(error):
            raise ValueError(f"{path} is a v7.3 file; save it again with MATLAB's -v7.") from error
        if "Object arrays" in str(error) or "Python objects" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, which can run code when read, so it is refused. "
                "Save text as array.astype(str), and a nested tree as one array for each leaf."
            ) from error
        raise ValueError(f"{path} is truncated or not a {path.suffix} file ({error}).") from error


@contextlib.contextmanager
def _open_npz(path: Path) -> Generator[np.lib.npyio.NpzFile]:
    with _describe_errors(path), path.open("rb") as file:
        yield np.lib.npyio.NpzFile(file, allow_pickle=False)


def read_npz(path: Path, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Those of `names` that the archive has; by default all of its arrays."""
    with _open_npz(path) as archive:
        return {name: np.asarray(archive[name]) for name in archive if not names or name in names}


def read_mat(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those of `names` that a MATLAB file has, dense, with cell arrays of text as text."""
    import scipy.io
    import scipy.sparse

    with _describe_errors(path):
        content = scipy.io.loadmat(path, variable_names=names, spmatrix=False)

    def convert(value: np.ndarray) -> np.ndarray:
        if scipy.sparse.issparse(value):
            return scipy.sparse.csr_array(value).toarray()
        if value.dtype == object and all(c.dtype.kind == "U" and c.size < 2 for c in value.flat):
            return np.array(["".join(cell) for cell in value.flat]).reshape(value.shape)
        return value

    return {name: convert(content[name]) for name in names if name in content}


class ArrayFile:
    """The named arrays of one file, read on demand. That of an .npy file is called ""."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix, self.names = path, path.suffix.lower(), [""]
        if self.suffix == ".npz":
            with _open_npz(path) as archive:
                self.names = list(archive)
        elif self.suffix == ".mat":
            import scipy.io

            with _describe_errors(path):
                self.names = [name for name, _, _ in scipy.io.whosmat(path)]

    def get_numbers(self, name: str) -> np.ndarray:
        """The array. That of an .npy file is memory-mapped and read-only."""
        if name not in self.names:
            content = (
                "one unnamed array" if self.suffix == ".npy" else format_values(self.names, 20)
            )
            raise ValueError(f"{self.path} has no array {name!r}. It has {content}.")
        if self.suffix != ".npy":
            return (read_npz if self.suffix == ".npz" else read_mat)(self.path, [name])[name]
        with _describe_errors(self.path):
            return np.lib.format.open_memmap(self.path, mode="r")

    def get_names(self, name: str) -> parsing.Column:
        """A vector of labels or ids as strings."""
        return convert_to_names(self.get_numbers(name), f"{self.path}:{name}".removesuffix(":"))


def convert_to_names(array: np.ndarray, source: str) -> parsing.Column:
    """A vector of whole numbers or texts as normalised strings, with "" for NaN."""
    values = np.asarray(array).ravel()
    if array.ndim == 0 or len(values) not in array.shape or values.dtype.kind not in "biufSU":
        raise ValueError(
            f"{source} must hold a whole number or a text for each row, but is {array.dtype} of "
            f"shape {array.shape}."
        )
    if values.dtype.kind == "f" and len(
        bad := values[np.isinf(values) | (np.modf(values)[0] ** 2 > 0)]
    ):
        raise ValueError(f"{source} must hold whole numbers, not {bad[0]:g}.")
    cells = (values * 1 if values.dtype == bool else values).tolist()
    return parsing.parse_names(source, pa.array(cells))
