"""Embeddings that were made before, in one SQLite file for each model."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import platformdirs


def get_cache_directory(name: str) -> Path:
    """A directory in the user's cache that only they can read. It is made if it can be."""
    directory = platformdirs.user_cache_path("svdjax", appauthor=False) / name
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


class EmbeddingCache:
    """Vectors by the hash of their content. One that cannot be read or written is just empty."""

    def __init__(self, name: str) -> None:
        # The name may come from a saved head, so it is never part of a path.
        stem = hashlib.sha256(name.encode()).hexdigest()[:32]
        self._path = get_cache_directory("embeddings") / f"{stem}.sqlite"

    def read(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        """The vectors of those `keys` that it has."""
        with contextlib.suppress(sqlite3.Error), self._connect() as connection:
            rows = (connection.execute("SELECT * FROM vectors WHERE key = ?", [k]) for k in keys)
            return {key: np.frombuffer(blob, "<f4") for result in rows for key, blob in result}
        return {}

    def write(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        """Adds them at once, so that an interrupted run keeps what it has done."""
        with contextlib.suppress(sqlite3.Error), self._connect() as connection, connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
            )
            rows = ((key, vector.astype("<f4").tobytes()) for key, vector in vectors.items())
            connection.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        return contextlib.closing(sqlite3.connect(self._path))
