"""The time and memory of `files.read_examples`, beside pyarrow's reader of the same format.

    python -m experiments.reading full

Each call runs in a fresh process, and the best of `repeats` counts. It takes about five minutes.
"""

import dataclasses
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from experiments.common import harness
from svdjax import files


@dataclasses.dataclass(frozen=True)
class Config:
    row_count: int = 1_000_000
    column_count: int = 50
    suffixes: tuple[str, ...] = (".csv", ".tsv", ".jsonl", ".parquet")
    repeats: int = 2


PRESETS = {"quick": Config(2000, 5, (".csv",), 1), "full": Config()}
_READERS = {
    ".csv": pyarrow.csv.read_csv,
    ".tsv": lambda path: pyarrow.csv.read_csv(path, None, pyarrow.csv.ParseOptions(delimiter="\t")),
    ".jsonl": pyarrow.json.read_json,
    ".parquet": pyarrow.parquet.read_table,
}


def measure_read(path: Path, use_svdjax: bool) -> tuple[float, float]:
    """The seconds, and the bytes by which the process's peak memory grew. It needs Linux."""
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    if use_svdjax:
        rows = files.read_examples(path, path)
        rows.labels.encoded(rows.labels.classes()), rows.features
    else:
        _READERS[path.suffix](path)
    seconds = time.perf_counter() - start
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, 1024 * int(status["VmHWM"].split()[0]) - before


def run(config: Config, out: Path) -> list[list[str]]:
    rng, results = np.random.default_rng(0), []
    frame = pd.DataFrame(rng.normal(size=(config.row_count, config.column_count - 1)).round(6))
    frame = frame.add_prefix("f").assign(label=rng.choice(["cat", "dog", "owl"], len(frame)))
    table, context = pa.table(frame), multiprocessing.get_context("spawn")
    writers = {
        ".csv": lambda path: pyarrow.csv.write_csv(table, path),
        ".tsv": lambda path: pyarrow.csv.write_csv(
            table, path, pyarrow.csv.WriteOptions(delimiter="\t")
        ),
        ".jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        ".parquet": frame.to_parquet,
    }
    for suffix in config.suffixes:
        with (
            tempfile.TemporaryDirectory() as directory,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        ):
            writers[suffix](path := Path(directory, f"table{suffix}"))
            calls = [False, True] * config.repeats
            measures = np.reshape(
                list(pool.map(measure_read, [path] * len(calls), calls)), (-1, 2, 2)
            )
        (reference, their_bytes), (actual, our_bytes) = measures.min(axis=0)
        times = f"{reference:.2f} s", f"{actual:.2f} s ({actual / reference:.1f}x)"
        results.append(
            [suffix, *times, *(f"{item / table.nbytes:.1f}x" for item in (their_bytes, our_bytes))]
        )
    return results


def render_results(results: list[list[str]], out: Path) -> str:
    header = ["format", "pyarrow", "svdjax", "memory over the table's: pyarrow", "svdjax"]
    return harness.format_table(header, results)


if __name__ == "__main__":
    harness.main("reading", PRESETS, run, render_results)
