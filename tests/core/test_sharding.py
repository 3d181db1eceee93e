import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.core import sharded_worker
from tests.reference import error


@pytest.fixture(scope="module")
def one_device():
    return sharded_worker.results(*sharded_worker.data())


def launch(flags, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.core.sharded_worker", *map(str, arguments)],
        env=os.environ
        | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        cwd=Path(__file__).parents[2],
    )


def finish(workers):
    try:
        assert [worker.wait(1500) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()


def check(path, expected):
    with np.load(path) as result:
        for name in ("lip", "ridge", "jitted lip", "jitted ridge"):
            assert error(result[name], expected[name.split()[-1]]) < 1e-4
        assert error(result["kernel"], expected["kernel"]) < 0.02
        assert np.mean((result["quality"] < 0.5) == (expected["quality"] < 0.5)) > 0.998
        assert np.mean(result["curved"] == expected["curved"]) > 0.99
        assert result["repaired"] == pytest.approx(expected["repaired"], abs=0.005)


@pytest.mark.slow
def test_simulated_devices_agree_and_gather_nothing(tmp_path, one_device):
    dump = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    finish([launch(f"--xla_force_host_platform_device_count=2 {dump}", tmp_path / "out.npz")])
    check(tmp_path / "out.npz", one_device)
    programs = "".join(path.read_text() for path in tmp_path.glob("*after_optimizations.txt"))
    assert "all-reduce" in programs
    assert not re.findall(r".* (?:all-gather|all-to-all|collective-permute)\(", programs)


@pytest.mark.slow
def test_two_processes_that_each_hold_half(tmp_path, one_device):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    finish([launch("", tmp_path / f"{process}.npz", address, process) for process in (0, 1)])
    for process in (0, 1):
        check(tmp_path / f"{process}.npz", one_device)
