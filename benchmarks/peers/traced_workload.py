"""Prints the median seconds of a step of workloads.py, plain and traced: `traced_workload.py NAME ARGUMENT...`"""

import contextlib
import runpy
import statistics
import sys
import time
from pathlib import Path

import tensorcheck

name, *arguments = sys.argv[1:]
times = {contextlib.nullcontext: [], tensorcheck.trace: []}
for _ in range(6):
    for way, taken in times.items():
        with way():  # Code that is loaded in a trace gets its hooks.
            step = runpy.run_path(str(Path(__file__).with_name("workloads.py")))[name](*map(int, arguments))
            for count in range(40):
                start = time.perf_counter()
                step()
                taken += [time.perf_counter() - start] * (count >= 5)
print(*map(statistics.median, times.values()))
