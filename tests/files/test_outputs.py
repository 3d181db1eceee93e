import errno
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from svdjax import files
from svdjax.files.outputs import write_atomically


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_a_failed_write_leaves_every_old_output_and_names_its_file():
    Path("a.csv").write_text("old")
    with pytest.raises(OSError, match=r"b\.npy \(No space left"), files.together():
        files.write_table("a.csv", {"new": [1]}, overwrite=True)
        with write_atomically("b.npy", [".npy"], overwrite=False) as partial:
            partial.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")
    assert contents() == {"a.csv": b"old"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch.")
def test_sigterm_leaves_no_partial_copy():
    Path("a.csv").write_text("old")
    code = """
import signal
from svdjax.files.outputs import write_atomically
with write_atomically("a.csv", [".csv"], overwrite=True) as partial:
    partial.write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGTERM
    assert contents() == {"a.csv": b"old"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damage_to_an_npz_is_a_value_error_or_harmless(save):
    save("m.npz", kernel=np.eye(3))
    full = Path("m.npz").read_bytes()
    for location in range(len(full)):
        for byte in (1, 255):
            Path("m.npz").write_bytes(full[:location] + bytes([byte]) + full[location + 1 :])
            try:
                params = files.read_checkpoint("m.npz").params
            except ValueError as error:
                assert "m.npz" in str(error)
            else:
                assert [array.tolist() for array in params.values()] == [np.eye(3).tolist()]
