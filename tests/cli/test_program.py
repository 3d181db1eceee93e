import os
import subprocess
import sys
import types

import numpy as np
import pytest

from svdjax import demo
from svdjax.cli import main


def python(directory, *arguments):
    home = {"HOME": str(directory), "XDG_CACHE_HOME": str(directory / "cache")}
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=directory, env=inherited | home, capture_output=True, text=True, check=True
    )


def test_help_imports_nothing_heavy(tmp_path):
    done = python(tmp_path, "-X", "importtime", "-m", "svdjax", "--help")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "svdjax.cli" in imported and not imported & {"jax", "numpy", "pyarrow"}
    assert all(name in done.stdout for name in ("demo", "repair", "fit", "predict", "inspect"))


def test_even_a_small_program_is_cached_in_the_users_directory(tmp_path):
    np.savez(tmp_path / "m.npz", kernel=np.eye(2))
    python(tmp_path, "-m", "svdjax", "inspect", "m.npz")
    assert list(tmp_path.glob("**/svdjax/jax/*singular_values*"))


def test_a_wrong_command_line_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "features" in line and "svdjax fit --help" in line


def test_demo_prints_what_the_library_returns(svdjax, monkeypatch):
    class Report:
        def to_dict(self):
            return {"changed": True}

        issues = types.SimpleNamespace(is_issue=np.array([True, True, False, False]))

    result = demo.Demo(0.5, 0.75, Report(), np.array([True, False, True, True]), 400)
    assert "gave 3 of them" in str(result) and "2 labels as probably wrong, and 1 of" in str(result)
    monkeypatch.setattr(demo, "run", lambda: result)
    assert svdjax.text("demo") == f"{result}\n"
    assert svdjax.json("demo") == {"changed": True, "accuracy_before": 0.5, "accuracy_after": 0.75}
