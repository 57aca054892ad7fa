"""Has an installed release write its reports and tensor files here: `python tests/released/make.py PROGRAM`.

The release's folder must have a policy.toml with every key that it knows.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

W = np.float32([[30, 40], [0, 0]])
SUFFIXES = [".npy", ".npz", ".safetensors", ".h5"]
LINES = [
    "scan",
    "scan w.npy --detail --no-config",
    "diff w.npy twice.npy",
    "cast w.npy --to fp16,e4m3",
    "clip w.npy --global-norm 1",
    "run w.npy --print --clip-value 0 1",
    "eval log(x) --input x=0",
    "gradcheck log --dtype float64",
    "timeline w.npy nan.npy",
    "trace program.py",
    *(f"cast w.npy --to fp16 -o written{suffix}" for suffix in SUFFIXES),
]


def write_inputs(folder, release):
    (folder / "data").mkdir()
    sea = [[np.nan, 1], [np.nan, 2]]
    np.savez(folder / "data/a.npz", w=W, mask=[0, -np.inf], sea=sea, bad=[1, np.nan], ignored=[np.nan])
    (folder / "data/download.tmp").write_bytes(b"\x93NUMPY")
    for name, factor in {"w": 1, "twice": 2, "nan": np.nan}.items():
        np.save(folder / f"{name}.npy", W * factor)
    (folder / "program.py").write_text("import torch\n\ntorch.zeros(1, requires_grad=True).log().backward()\n")
    shutil.copy(release / "policy.toml", folder / "tensorcheck.toml")


def record(program):
    version = subprocess.check_output([program, "--version"], text=True).split()[1]
    release = Path(__file__).parent / version
    with tempfile.TemporaryDirectory() as folder, open(release / "reports.jsonl", "w") as reports:
        write_inputs(Path(folder), release)
        for line in LINES:
            done = subprocess.run([program, *shlex.split(_as_json(line))], cwd=folder, capture_output=True)
            if done.stdout and "-o" not in line.split():  # An early release lacks some commands.
                print(json.dumps(json.loads(done.stdout)), file=reports)
        for suffix in SUFFIXES:
            shutil.copy(Path(folder, f"written{suffix}"), release)


def _as_json(line):
    command, _, arguments = line.partition(" ")
    return f"{command} --format json {arguments}"


if __name__ == "__main__":
    record(sys.argv[1])
