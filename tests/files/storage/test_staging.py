"""Real faults, in real processes."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

COMMAND = [sys.executable, "-m", "tensorcheck"]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_is_renamed_until_all_are_good(cli):
    np.save("a.npy", [9.0])
    np.save("b.npy", [np.nan])
    before = contents()
    assert (
        cli("clip", ".", "--value", 0, 1, "--in-place").code == cli("clip", ".", "--value", 0, 1, "-o", "x/y").code == 1
    )
    assert (contents(), sorted(os.listdir())) == (before, ["a.npy", "b.npy"])


def test_permissions_are_kept(cli):
    np.save("a.npy", [9.0])
    os.chmod("a.npy", 0o640)
    cli("clip", "a.npy", "--value", 0, 1, "--in-place")
    assert (np.load("a.npy"), os.stat("a.npy").st_mode & 0o777) == (1, 0o640)


@pytest.mark.parametrize("source", ["a.npy", "a.h5"])
@pytest.mark.parametrize("out", ["b.npz", "b.h5", "b.safetensors"])
def test_running_out_of_room_leaves_the_old_output(source, out):
    np.save("a.npy", np.ones(200_000, np.float32))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", data=np.ones(200_000, np.float32), chunks=(1000,))
    Path(out).write_bytes(b"old")
    before = contents()
    done = subprocess.run(
        [*COMMAND, "cast", source, "--to", "fp64", "-o", out, "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, contents()) == (2, "", before)
    assert "cannot write" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_during_the_write_leaves_the_old_content(cli, number):
    np.savez_compressed("a.npz", a=np.random.default_rng(0).integers(0, 9, 1000).astype(float))
    before = Path("a.npz").read_bytes()
    # The signal comes when the new content is flushed, just before it would replace the old.
    program = (
        f"import os, runpy; os.fsync = lambda file: os.kill(os.getpid(), {number}); runpy.run_module('tensorcheck')"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", program, "clip", "a.npz", "--value", "0", "7", "--in-place"],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
    )
    assert process.wait() == (-number if number == signal.SIGKILL else 130)
    assert Path("a.npz").read_bytes() == before
    assert number == signal.SIGKILL or os.listdir() == ["a.npz"]
    assert len(cli("scan", ".").report["files"]) == 1
