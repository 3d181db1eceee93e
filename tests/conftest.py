import os
import tempfile
import uuid

# Parallel workers already fill the cores, and their libraries' own threads would only contend.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import platformdirs
import pytest

os.environ.setdefault("MPLCONFIGDIR", os.path.join(tempfile.gettempdir(), "svdjax-matplotlib"))

jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests' arrays are small, so nearly all their time would go into optimising the programs.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path_factory, monkeypatch):
    """Keeps embeddings out of the user's cache, and one test's from the next."""
    directory = tmp_path_factory.getbasetemp() / uuid.uuid4().hex
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: directory)


@pytest.fixture
def xla_optimizations():
    """For a test that spends more time in its programs than in compiling them."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Runs a test in both precisions and gives the relative error to allow."""
    if request.param == "float64":
        request.getfixturevalue("float64")
    return 1e-10 if request.param == "float64" else 1e-4
