"""Training on several devices and processes. Each worker process runs `work` from this file."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

from svdjax.training import Recipe, activations, load_checkpoint, train

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (1003, 8, 8, 1), np.uint8)
SETS = RNG.uniform(size=(1003, 3)) < 0.7
PARTS = (slice(0, 602), slice(602, None))
RECIPE = Recipe(epochs=3, batch_size=250, augment=True)


class Network(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(not train)(nn.Conv(4, (3, 3), use_bias=False)(images / 255))
        return nn.Dense(3)(nn.tanh(x).mean((1, 2)))


def work(directory, devices, process=None, address=None, die=False):
    jax.config.update("jax_num_cpu_devices", devices)
    if address is not None:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address,
            2,
            process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )

    def on_epoch(epoch, _):
        while die and not (directory / "run" / "epochs" / "1").exists():
            time.sleep(0.01)
        if die and epoch == 2:  # While the second checkpoint is being written.
            os.kill(os.getpid(), signal.SIGKILL)

    own = slice(None) if process is None else PARTS[process]
    trained = train(
        Network(), IMAGES[own], SETS[own], RECIPE, checkpoint=directory / "run", on_epoch=on_epoch
    )
    logits = activations(Network(), trained.variables, IMAGES[own])["logits"]
    np.savez(directory / f"{process}.npz", weights=trained.weights, logits=logits)


def start(directory, **options):
    flags = (
        f"--xla_dump_to={directory}/hlo --xla_dump_hlo_module_re=train_step --xla_dump_hlo_as_text"
    )
    environment = {**os.environ, "XLA_FLAGS": flags, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    code = f"import runpy, pathlib; runpy.run_path({__file__!r})['work']"
    code += f"(pathlib.Path({str(directory)!r}), **{options})"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=environment | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
    )


def finish(*workers):
    try:
        return [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def check_against_one_device(directory: Path, parts):
    expected = train(Network(), IMAGES, SETS, RECIPE)
    logits = activations(Network(), expected.variables, IMAGES)["logits"]
    for process, own in parts:
        result = np.load(directory / f"{process}.npz")
        np.testing.assert_allclose(result["weights"], expected.weights[own], atol=1e-5)
        np.testing.assert_allclose(result["logits"], logits[own], atol=1e-5)
    saved = load_checkpoint(directory / "run")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), saved, expected.variables
    )


@pytest.mark.slow
def test_a_killed_run_on_four_devices_resumes_to_the_result_of_one(tmp_path):
    assert finish(start(tmp_path, devices=4, die=True)) == [-signal.SIGKILL]
    assert finish(start(tmp_path, devices=4)) == [0]
    check_against_one_device(tmp_path, [(None, slice(None))])

    # Each device holds 251 of the 1,004 padded rows, and no array of the step ever has them all.
    compiled = next((tmp_path / "hlo").glob("*after_optimizations.txt")).read_text()
    assert "u8[251,8,8,1]" in compiled and "all-reduce" in compiled
    assert not re.search(r"\[1004\b", compiled)


@pytest.mark.slow
def test_two_processes_with_unequal_parts_get_the_result_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [start(tmp_path, devices=2, process=process, address=address) for process in (0, 1)]
    assert finish(*workers) == [0, 0]
    check_against_one_device(tmp_path, enumerate(PARTS))
