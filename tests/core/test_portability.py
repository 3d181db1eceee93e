import subprocess
import sys

import jax
import jax.export
import numpy as np
import pytest

import svdjax
from svdjax.arrays import backend
from tests.reference import problem

W, X, Y = problem()
KEY = jax.random.key(0)
FUNCTIONS = {
    "ridge": lambda w, x, y: svdjax.ridge(x, y, penalty=1.0, num_classes=5),
    "wide ridge": lambda w, x, y: svdjax.ridge(x[:4], y[:4], penalty=1.0, num_classes=5),
    "ridge_path": lambda w, x, y: svdjax.ridge_path(x, y, penalties=[1.0, 2.0], num_classes=5),
    "moments": lambda w, x, y: svdjax.merge_moments(*[svdjax.moments(x, y, num_classes=5)] * 2),
    "lip": lambda w, x, y: (svdjax.lip(w, x, y, rank=2), svdjax.truncate(w, rank=2)),
    "lip gradient": jax.grad(lambda w, x, y: svdjax.lip(w, x, y, rank=2).sum()),
    "lip_path": lambda w, x, y: svdjax.lip_path(w, x, y).scores(x),
    "subspaces": lambda w, x, y: (
        svdjax.compare_weights(w, w),
        svdjax.subspace_similarity(w, w, y[0], y[1]),
        svdjax.principal_angles(w, w),
    ),
    "bounds": lambda w, x, y: (
        svdjax.perturbation_bounds(x, y, penalty=1.0, rate=0.1, num_classes=5),
        svdjax.sin_theta_bound(w, 2 * w, rank=2),
        svdjax.paper_angle_bound(x, y, penalty=1.0, rate=0.1, gap=1.0, num_classes=5),
    ),
    "noise": lambda w, x, y: [
        svdjax.matrix_noise(KEY, y, transition=w[:5]),
        svdjax.feature_noise(KEY, y, x, rate=0.1, num_classes=5),
        *(
            draw(KEY, y, rate=0.1, num_classes=5)
            for draw in (
                svdjax.flip_entries,
                svdjax.partial_labels,
                svdjax.symmetric_noise,
                svdjax.pair_noise,
            )
        ),
    ],
    "trees": lambda w, x, y: svdjax.layer_spectra(svdjax.lip_head({"kernel": w}, x, y, rank=2)),
    "fit_linear_head": lambda w, x, y: (
        svdjax.fit_linear_head(x, y, num_classes=5),
        backend.scatter_add(x[:, :2], jax.numpy.stack([y, y], axis=1), 5),
    ),
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_lowers_for_accelerators_at_the_highest_precision(name, platform):
    exported = jax.export.export(jax.jit(FUNCTIONS[name]), platforms=[platform])
    text = exported(np.float32(W), np.float32(X), np.int32(Y)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "func.func public @main" in text
    assert all("HIGHEST" in line for line in products)
    # On a GPU, a scatter that may repeat an index adds in no fixed order.
    scatters = [line for line in text.splitlines() if "stablehlo.scatter" in line]
    assert "gradient" in name or all("unique_indices = true" in line for line in scatters)


def test_importing_changes_no_setting_and_loads_no_data_or_plotting_library():
    code = """
import sys, jax
before = dict(jax.config.values)
import svdjax
svdjax.ridge, svdjax.lip, svdjax.fit_head, svdjax.repair
assert all(jax.config.values[name] == value for name, value in before.items())
heavy = {"matplotlib", "pandas", "pyarrow", "sklearn", "tensorflow", "tensorflow_datasets"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
