import os
import signal
import socket
import subprocess
import sys
import time

import distributed
import h5py
import netCDF4
import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.measure import cluster


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def dask():
    """A real scheduler on loopback, and a function that starts a worker in another folder."""
    address, processes = free_address(), []

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
        processes.append(subprocess.Popen(command, cwd=os.sep, stderr=subprocess.DEVNULL))
        return processes[-1]

    def workers(count):
        started = [start("worker", address, "--nthreads=1", "--no-nanny") for _ in range(count)]
        client.wait_for_workers(count, timeout=60)
        return started

    start("scheduler", f"--port={address.rpartition(':')[2]}")
    try:
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            yield address, workers, client
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_reports_equal_the_local_ones_even_if_a_worker_dies(cli, dask, monkeypatch):
    address, workers, client = dask
    first, _ = workers(2)
    values = np.random.default_rng(0).standard_normal((6000, 1000), np.float32)
    np.save("step_1.npy", values)
    torch.save({"w": torch.from_numpy(values[:99].copy()).bfloat16().T}, "w.pt")
    values[17] = np.nan
    with h5py.File("step_2.h5", "w") as file:
        file.create_dataset("w", values.shape, "f4", chunks=(100, 1000), fillvalue=np.nan)[:3000] = values[:3000]
    with netCDF4.Dataset("gaps.nc", "w") as file:
        file.createDimension("time", None)
        packed = file.createVariable("t", "f4", "time")
        packed.scale_factor = 2.0
        packed[:] = np.ma.masked_array([1, np.nan, 0], [0, 0, 1])
    for command in (
        ["scan", ".", "--detail"],
        ["diff", "step_1.npy", "step_2.h5"],
        ["timeline", "step_1.npy", "step_2.h5"],
        ["clip", "w.pt", "--norm", 1],
        ["cast", "w.pt", "--to", "fp16,e4m3"],
    ):
        assert cli(*command, "--scheduler", address) == cli(*command)
    assert (
        "not distributed" in cli("clip", "w.pt", "--norm", 1, "-o", "out.pt", "--scheduler", address).report["notes"][0]
    )

    submit, submitted = distributed.Client.submit, []

    def submit_and_kill(self, *arguments, **keywords):
        """The worker is frozen while it is given tasks, so that it dies with them."""
        submitted.append(submit(self, *arguments, **keywords))
        if len(submitted) == 3:
            time.sleep(0.5)
            first.kill()
        return submitted[-1]

    monkeypatch.setattr(cluster, "_BATCH", 1)
    monkeypatch.setattr(distributed.Client, "submit", submit_and_kill)
    connect = cluster.ClusterEngine._connect
    monkeypatch.setattr(
        cluster.ClusterEngine, "_connect", lambda self: (connect(self), first.send_signal(signal.SIGSTOP))
    )
    assert cli("scan", "step_1.npy", "--scheduler", address) == cli("scan", "step_1.npy")
    assert len(client.nthreads()) == 1


def test_a_cluster_that_cannot_work_is_a_clear_error(cli, dask, monkeypatch):
    address, workers, _ = dask
    np.save("a.npy", [1.0])
    monkeypatch.setattr(cluster, "PATIENCE", 6)
    assert "no Dask scheduler" in cli("scan", "a.npy", "--scheduler", free_address()).said
    assert "no workers" in cli("scan", "a.npy", "--scheduler", address).said
    workers(1)
    monkeypatch.setattr(tensorcheck, "__version__", "99")
    assert "version mismatch" in cli("scan", "a.npy", "--scheduler", address).said
