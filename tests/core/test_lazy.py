"""A fit on a CPU does not wait for JAX, and its result still works once JAX arrives."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

FIT = """
import sys
import numpy as np
import pytest
import svdjax

y = np.arange(90) % 3
x = 9 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(90, 3))
fit = svdjax.fit_head(x, y, verified=np.where(np.arange(90) < 9, y, -1))
assert (fit.predict(x) == y).all()
print("jax" in sys.modules, fit.penalty, fit.label_quality.dtype)
import jax
assert (jax.jit(lambda head, x: head.predict(x))(fit, x) == y).all()
"""
COMMAND = """
import sys
from svdjax.cli import main
assert not main("fit rows.npz:x rows.npz:y -o head.npz --issues issues.csv".split())
assert not main("predict head.npz rows.npz:x -o found.csv".split())
print("jax" in sys.modules or "ml_dtypes" in sys.modules)
"""


def run_script(script, directory, **variables):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    options = {"cwd": directory, "env": plain | variables, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


@pytest.mark.slow
def test_a_fit_loads_jax_only_if_that_could_change_it(tmp_path):
    loaded, *result = run_script(FIT, tmp_path)
    assert run_script(f"import jax\n{FIT}", tmp_path) == ["True", *result]
    assert run_script(FIT, tmp_path, JAX_ENABLE_X64="1")[::2] == ["True", "float64"]
    assert loaded == str(has_accelerator_plugin())
    (tmp_path / "jax_plugins").mkdir()
    assert run_script(FIT, tmp_path)[0] == "True"


def test_the_commands_for_heads_do_not_load_it(tmp_path):
    y = np.arange(90) % 3
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(9 * np.eye(3)[y]), y=y)
    assert run_script(COMMAND, tmp_path) == [str(has_accelerator_plugin())]


def has_accelerator_plugin():
    return any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))
