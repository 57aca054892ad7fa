"""Times whole processes against each other. It imports no NumPy: a child's peak memory starts at its parent's."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Timing(NamedTuple):
    seconds: float
    mebibytes: float


def tensorcheck(*arguments):
    return [Path(sys.executable).with_name("tensorcheck"), *arguments]


def peer(name, *arguments):
    return [sys.executable, HERE / "peers" / f"{name}.py", *arguments]


def input_file(folder, name):
    path = folder / name
    if not path.exists():
        subprocess.run([sys.executable, HERE / "inputs.py", path], check=True)
        os.sync()
    return path


def run_once(command, expect=0):
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expect:
        raise SystemExit(f"exit code {process.returncode}, not {expect}: {' '.join(map(str, command))}")
    return Timing(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def race(commands, rounds, *, before=lambda: None, failing=()):
    """Each command's median time and highest memory. They take turns, so that noise falls on all alike."""
    runs = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            if len(runs[name]) < 2 or runs[name][-1].seconds < 5:  # A slow peer is timed only once.
                before()
                runs[name].append(run_once(command, int(name in failing)))
    return {
        name: Timing(statistics.median(run.seconds for run in each[1:]), max(run.mebibytes for run in each))
        for name, each in runs.items()
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(commands, port):
    processes = [subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) for command in commands]
    try:
        for _ in range(300):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def heading(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def ratio(a, b):
    return f"{a.seconds / b.seconds:.2f}×" if a.seconds < 10 * b.seconds else f"{a.seconds / b.seconds:.0f}×"


def cost(timing):
    return f"{timing.seconds:.2f} s", f"{timing.mebibytes:.0f} MiB"
