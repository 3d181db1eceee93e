"""Run by test_sharding.py: `python -m ... OUT [ADDRESS PROCESS]` saves results on sharded rows."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import svdjax
from svdjax.fit import Settings
from tests.reference import blobs, problem


def data():
    x, truth = blobs(40_000, spread=1.5)
    noisy = np.where(np.random.default_rng(3).random(len(x)) < 0.3, (truth + 1) % 4, truth)
    return np.float32(problem(d=10, c=4)[0]), x, noisy.astype(np.int32)


def results(w, x, y):
    fit, validation = svdjax.fit_head(x, y, linear=True), blobs(500, spread=1.5, seed=1)
    column = data()[1][:, 0]
    middle = (abs(column - np.median(column)) < 1) ^ (np.arange(len(column)) % 10 == 0)
    curved = svdjax.fit_head(x, middle, settings=Settings(prototypes=200))
    assert curved.lift
    blank = {"kernel": w, "bias": np.zeros(4, np.float32)}
    return {
        "curved": curved.predict(validation[0]),
        "repaired": svdjax.repair(blank, x, y, validation=validation)[1].agreement_after,
        "lip": svdjax.lip(w, x, y, rank=1),
        "ridge": svdjax.ridge(x, y, penalty=1.0),
        "kernel": fit.kernel,
        "quality": fit.label_quality,
    }


def main(out, address=None, process=None):
    if address:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    w, *arrays = data()
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))
    own = (np.array_split(a, jax.process_count())[jax.process_index()] for a in arrays)
    x, y = (jax.make_array_from_process_local_data(sharding, part) for part in own)
    with jax.set_mesh(sharding.mesh):
        result = results(jax.numpy.asarray(w), x, y)
    result["jitted lip"] = jax.jit(lambda x, y: svdjax.lip(w, x, y, rank=1))(x, y)
    result["jitted ridge"] = jax.jit(lambda x, y: svdjax.ridge(x, y, penalty=1.0, num_classes=4))(
        x, y
    )
    np.savez(out, **result)


if __name__ == "__main__":
    main(*sys.argv[1:])
