import json
import types

import numpy as np
import pytest

from svdjax.cli import main, runtime


@pytest.fixture
def svdjax(tmp_path, monkeypatch, capsys):
    """Runs a command line in a scratch directory, with no compilation cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "use_compilation_cache", lambda: None)

    def text(line):
        status, (out, err) = main(line.split()), capsys.readouterr()
        assert status == 0, err
        return out

    def error(line):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        status, (out, err) = main(line.split()), capsys.readouterr()
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        return err

    return types.SimpleNamespace(
        text=text, error=error, json=lambda line: json.loads(text(f"{line} --json"))
    )


@pytest.fixture
def data(svdjax):
    """Three well-separated classes, with every fifth label wrong, as x.npy and y.npy."""
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=600)
    x = (6 * np.eye(3, 4)[truth] + rng.normal(size=(600, 4))).astype(np.float32)
    given = np.where(np.arange(600) % 5, truth, (truth + rng.integers(1, 3, 600)) % 3)
    for name, array in {"x": x, "y": given}.items():
        np.save(f"{name}.npy", array[:300])
        np.save(f"{name}_valid.npy", array[300:])
    return types.SimpleNamespace(
        x=x[:300], truth=truth[:300], given=given[:300], x_valid=x[300:], truth_held=truth[300:]
    )
