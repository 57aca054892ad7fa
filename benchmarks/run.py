"""Prints the tables of docs/performance.md: `python benchmarks/run.py FOLDER [SUITE...]`.

Inputs are made in FOLDER once, and kept.
"""

import argparse
import compileall
import os
import subprocess
import sys
from pathlib import Path

from harness import HERE, cost, free_port, heading, input_file, peer, race, ratio, row, serving, tensorcheck


def scan(folder, rounds):
    heading("input", "time", "memory", "faster than the NumPy script")
    for title, name in {
        "2 GiB float32 .npy": "float32-2G.npy",
        "205 MiB of the same": "float32-205M.npy",
        "2 GiB bfloat16 safetensors, 64 tensors": "bfloat16-2G-64.safetensors",
        "256 MiB gzip + shuffle HDF5, 1 MiB chunks": "float32-256M-gzip.h5",
        "20,000 tensors of 1,024 values": "float32-80000K-20000.safetensors",
        "4 KB .npy": "float32-4K.npy",
    }.items():
        path = input_file(folder, name)
        ours, numpy = race({"ours": tensorcheck("scan", path), "numpy": peer("numpy_scan", path)}, rounds).values()
        row(title, *cost(ours), ratio(numpy, ours))
    heading("start-up", "over the floor")
    path = input_file(folder, "float32-4K.npy")
    row("4 KB .npy", ratio(*race({"ours": tensorcheck("scan", path), "floor": peer("floor", path)}, rounds).values()))


def types(folder, rounds):
    heading("2 GiB", "over the floor", "the same with AVX2 only")
    for title, name in {
        "float32": "float32-2G.npy",
        "float64": "float64-2G.npy",
        "float16": "float16-2G.npy",
        "bfloat16": "bfloat16-2G-64.safetensors",
        "float8_e4m3fn": "float8_e4m3fn-2G.safetensors",
        "int32": "int32-2G.npy",
        "float32, 1% NaN": "float32-2G-somenan.npy",
        "float32, all NaN": "float32-2G-allnan.npy",
    }.items():
        path = input_file(folder, name)
        best = tensorcheck("scan", path)
        commands = {"best": best, "avx2": ["env", "TENSORCHECK_KERNEL=avx2", *best], "floor": peer("floor", path)}
        ours, avx2, floor = race(commands, rounds, failing=["best", "avx2"] if "nan" in name else []).values()
        row(title, ratio(ours, floor), ratio(avx2, floor))


def quantized(folder, rounds):
    heading("2³⁰ values in 64 weights", "time", "memory", "over bfloat16")
    names = {"bfloat16": "bfloat16-2G-64", "fp8, a scale for each block": "fp8-64", "packed int4": "int4-64"}
    commands = {title: tensorcheck("scan", input_file(folder, f"{name}.safetensors")) for title, name in names.items()}
    timings = race(commands, rounds)
    for title, timing in timings.items():
        row(title, *cost(timing), ratio(timing, timings["bfloat16"]))


def axes(folder, rounds):
    heading("1 GiB of float32", "time", "memory", "over a plain scan")
    matrix, steps = input_file(folder, "float32-1G.npy"), input_file(folder, "float32-1G-steps.npy")
    for title, command in {
        "`scan --by 0`, 262,144 rows": tensorcheck("scan", matrix, "--by", "0"),
        "`scan --by 1`, 1,024 columns": tensorcheck("scan", matrix, "--by", "1"),
        "`timeline --axis 0`, 1,024 steps": tensorcheck("timeline", steps, "--axis", "0"),
    }.items():
        ours, plain = race({"ours": command, "plain": tensorcheck("scan", command[2])}, rounds).values()
        row(title, *cost(ours), ratio(ours, plain))


def command_in(folder, line):
    """A word that begins with @ names an input."""
    return tensorcheck(*(input_file(folder, word[1:]) if word[0] == "@" else word for word in line.split()))


def paths(folder, rounds):
    heading("work", "time", "memory", "compared with", "ratio")
    f32, bf16 = "@float32-1G-32.safetensors", "@bfloat16-1G-32.safetensors"
    clip, scan = (f"clip {f32} --global-norm 1", "that of 1 GiB float32"), (f"scan {bf16}", "its scan")
    as_many, one_chunk = (scan[0], "as many bfloat16 values"), "@float32-128M-onechunk.h5"
    for title, line, (other, described) in [
        ("`clip --global-norm`, 1 GiB bfloat16", f"clip {bf16} --global-norm 1", clip),
        ("`clip --norm --axes 1`, the same", f"clip {bf16} --norm 1 --axes 1", (clip[0], "the same")),
        ("`cast` preview of 3 types, the same", f"cast {bf16} --to fp16,e4m3,e5m2", scan),
        ("`scan --detail`, the same", f"scan {bf16} --detail", scan),
        ("`cast` preview of 4 types, 1 GiB float32", f"cast {f32} --to fp16,bf16,e4m3,e5m2", (f"scan {f32}", scan[1])),
        ("scan, 1 GiB complex64", "scan @complex64-1G.npy", ("scan @float32-1G.npy", "1 GiB float32")),
        ("scan, 2²⁹ values of GGUF Q4_K", "scan @Q4_K-32.gguf", as_many),
        ("scan, 2²⁹ values of GGUF Q8_0", "scan @Q8_0-32.gguf", as_many),
        (
            "diff, 1 GiB in C against Fortran order",
            "diff @float32-1G-wide.npy @float32-1G-fortran.npy",
            ("diff @float32-1G-wide.npy @float32-1G-wide2.npy", "equal orders"),
        ),
        (
            "the same, 128 MiB compressed",
            "diff @float32-128M-wide.npz @float32-128M-fortran.npz",
            ("diff @float32-128M-wide.npz @float32-128M-wide2.npz", "equal orders"),
        ),
        ("diff, one zstd chunk of 128 MiB", f"diff {one_chunk} @float32-128M.npy", (f"scan {one_chunk}", "its scan")),
        (
            "scan, 20,000 small tensors with a NaN each",
            "scan @float32-80000K-20000-onenan.safetensors",
            ("scan @float32-80000K-20000.safetensors", "clean ones"),
        ),
    ]:
        commands = {"ours": command_in(folder, line), "other": command_in(folder, other)}
        ours, theirs = race(commands, rounds, failing=["ours"] if "nan" in line else []).values()
        row(title, *cost(ours), described, ratio(ours, theirs))


def growth(folder, rounds):
    heading("work", "n", "time", "memory", "time at 10n", "memory at 10n")
    out = folder / "out"
    for title, line, usual in [
        ("scan, a virtual dataset of n sources", "scan @float32-{kib}K-{n}-virtual.h5", 110),
        ("scan, n small files", "scan @float32-{kib}K-{n}.folder", 2000),
        ("clip, n tensors into HDF5", f"clip @float32-{{kib}}K-{{n}}.safetensors --norm 1 -o {out}.h5", 5000),
        ("clip, n MiB of records of 256 fields", f"clip @float32-{{n}}M-records.npy --value -1 1 -o {out}.npy", 100),
        ("diff, n MiB of gzip columns against .npy", "diff @float32-{n}M-columns.h5 @float32-{n}M-wide.npy", 64),
        (
            "diff, sparse datasets of n chunks, in other places",
            "diff @float32-{kib}K-{n}-sparse0.h5 @float32-{kib}K-{n}-sparse7.h5 --allow x:unwritten",
            1000,
        ),
    ]:
        commands = {n: command_in(folder, line.format(n=n, kib=4 * n)) for n in (usual, 10 * usual)}
        small, large = race(commands, rounds, before=lambda: remove_outputs(folder)).values()
        row(title, f"{usual:,}", *cost(small), ratio(large, small), cost(large)[1])
    remove_outputs(folder)


def remove_outputs(folder):
    for path in folder.glob("out.*"):
        path.unlink()
    os.sync()


def peers(folder, rounds):
    heading("1 GiB float32, 32 tensors", "time", "memory", "over our scan of safetensors")
    path, checkpoint = (input_file(folder, f"float32-1G-32.{extension}") for extension in ("safetensors", "pt"))
    commands = {
        "tensorcheck, safetensors": tensorcheck("scan", path),
        "tensorcheck, PyTorch checkpoint": tensorcheck("scan", checkpoint),
        "the NumPy script": peer("numpy_scan", path),
        "the PyTorch script": peer("torch_scan", path),
        "weightlens": [Path(sys.executable).with_name("lens"), "analyze", path],
    }
    timings = race(commands, rounds)
    for title, timing in timings.items():
        row(title, *cost(timing), ratio(timing, next(iter(timings.values()))))

    heading("cold cache", "time", "memory", "over the floor")
    commands = {"ours": tensorcheck("scan", path), "floor": peer("floor", path)}
    ours, floor = race(commands, rounds, before=lambda: evict(path)).values()
    row("1 GiB float32 safetensors", *cost(ours), ratio(ours, floor))


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(folder, rounds):
    heading("1 GiB float32 safetensors", "time", "memory", "faster than the PyTorch script", "over a copy with fsync")
    path, out = input_file(folder, "float32-1G-32.safetensors"), folder / "out.safetensors"
    for command, *flags in (["clip", "--global-norm", "1"], ["cast", "--to", "bf16"]):
        commands = {
            "ours": tensorcheck(command, path, *flags, "-o", out),
            "torch": peer("torch_write", command, path, out),
            "copy": peer("plain_copy", path, out),
        }
        ours, torch, copy = race(commands, rounds, before=lambda: remove_outputs(folder)).values()
        row(f"`{' '.join([command, *flags])}`", *cost(ours), ratio(torch, ours), ratio(ours, copy))
    out.unlink()


def diff(folder, rounds):
    heading("two 1 GiB float32 HDF5 files", "time", "memory", "faster than h5diff", "faster than the allclose script")
    reference = input_file(folder, "float32-1G.h5")
    for title, name in {"equal": "float32-1G-same.h5", "all within 1e-4": "float32-1G-near.h5"}.items():
        pair = input_file(folder, name), reference
        commands = {
            "ours": tensorcheck("diff", *pair, "--rtol", "1e-4"),
            "h5diff": ["h5diff", "--relative=1e-4", *pair],
            "numpy": peer("numpy_diff", *pair),
        }
        ours, h5diff, numpy = race(commands, rounds).values()
        row(title, *cost(ours), ratio(h5diff, ours), ratio(numpy, ours))


def conversions(folder, rounds):
    heading("Q8_0 against bfloat16, with `--match values`", "time", "memory", "over the diff by names")
    sizes = {"1.07B values in 112 tensors": (2048, 16), "1,001 tensors": (64, 143), "10,010 tensors": (64, 1430)}
    for title, (width, layers) in sizes.items():
        if not (place := folder / f"conversion-{width}-{layers}").exists():
            subprocess.run([sys.executable, HERE / "conversion.py", place, str(width), str(layers)], check=True)
        rest = place / "model.safetensors", "--max-rel-l2=15%"
        commands = {
            "values": tensorcheck("diff", place / "renamed.gguf", *rest, "--match=values"),
            "names": tensorcheck("diff", place / "same-names.gguf", *rest),
        }
        by_values, by_names = race(commands, rounds).values()
        row(title, *cost(by_values), ratio(by_values, by_names))


def science(folder, rounds):
    heading("a land mask over time", "time", "memory", "over the scan without a mask")
    for title, stem in {"1 GiB float32": "float32-1G-field", "256 MiB with gzip": "float32-256M-fieldgzip"}.items():
        commands = {name: tensorcheck("scan", input_file(folder, f"{stem}{name}.h5")) for name in ("masked", "")}
        masked, plain = race(commands, rounds).values()
        row(title, *cost(masked), ratio(masked, plain))
    heading("1 GiB of Parquet", "time", "memory", "over pyarrow's read")
    traits = {
        "16 columns": "columns",
        "embeddings, in row groups of 32 MiB": "groups",
        "embeddings, in one row group": "onegroup",
    }
    for title, trait in traits.items():
        path = input_file(folder, f"float32-1G-{trait}.parquet")
        ours, arrow = race({"ours": tensorcheck("scan", path), "arrow": peer("arrow_read", path)}, rounds).values()
        row(title, *cost(ours), ratio(ours, arrow))


def gradcheck(folder, rounds):
    heading("gradcheck", "time", "memory", "over --version")
    function = ["--fn", f"{HERE}/peers/one_wrong_element.py:sine", "--vjp", "sine_vjp", "--input", "x=random:1000000"]
    large = "one wrong element in 1,000,000, float64"
    commands = {"every op in every dtype": tensorcheck("gradcheck"), large: tensorcheck("gradcheck", *function)}
    timings = race(commands | {"start": tensorcheck("--version")}, rounds, failing=[large])
    for title in commands:
        row(title, *cost(timings[title]), ratio(timings[title], timings["start"]))


def modules(folder, rounds):
    heading("gradcheck", "time", "memory", "over importing PyTorch")
    layer = ["--fn", f"{HERE}/peers/encoder_layer.py:layer", "--input", "src=randn:10x2x64"]
    commands = {"ours": tensorcheck("gradcheck", *layer), "import": [sys.executable, "-c", "import torch"]}
    ours, start = race(commands, rounds).values()
    row("a float64 `TransformerEncoderLayer` of width 64, 281,152 parameters", *cost(ours), ratio(ours, start))


def trace(folder, rounds):
    heading("parameters", "a plain step", "traced", "with `--guard`", "outside `--steps`", "under detect_anomaly")
    for width, depth in (64, 2), (256, 4):
        printed = subprocess.check_output(peer("traced_step", str(width), str(depth), str(2 * rounds)))
        parameters, plain, *others = map(float, printed.split())
        row(
            f"{parameters / 1e6:.1f}M, width {width}",
            f"{plain * 1000:.0f} ms",
            *(f"{each / plain:.2f}×" for each in others),
        )
    heading("workload", "a plain step", "traced")
    for title, arguments in {
        "A NumPy heat solver, 512×512": ["heat_solver", "512"],
        "The same with a quarter-width corner of NaN gaps": ["heat_solver", "512", "1"],
        "The same, 10×10, without gaps": ["heat_solver", "10"],
        "A Python loop over 1,000 scalars": ["scalar_loop"],
        "A jitted Flax and Optax step, width 512": ["flax_training", "512"],
        "The same, width 64": ["flax_training", "64"],
    }.items():
        plain, traced = map(float, subprocess.check_output(peer("traced_workload", *arguments)).split())
        row(title, f"{plain * 1000:.2g} ms", f"{traced / plain:.2f}×")


def scale(folder, rounds):
    heading("case", "time", "memory", "compared with", "ratio")
    path, port = input_file(folder, "float32-1G-32.safetensors"), free_port()
    with serving([peer("slow_server", folder, port)], port):
        url = f"http://127.0.0.1:{port}/{path.name}"
        ours, plain = race({"ours": tensorcheck("scan", url), "download": peer("download", url)}, rounds).values()
    row("1 GiB over HTTP, 30 ms a request", *cost(ours), "one plain download, discarded", ratio(ours, plain))

    path, address = input_file(folder, "float32-8G.npy"), f"tcp://127.0.0.1:{(port := free_port())}"
    dask = [Path(sys.executable).with_name("dask")]
    worker = [*dask, "worker", address, "--nthreads=1", "--host=127.0.0.1", "--no-dashboard", "--no-nanny"]
    with serving(
        [[*dask, "scheduler", "--host=127.0.0.1", f"--port={port}", "--dashboard-address=127.0.0.1:0"], worker, worker],
        port,
    ):
        commands = {"dask": tensorcheck("scan", path, "--scheduler", address), "threads": tensorcheck("scan", path)}
        ours, threads = race(commands, rounds).values()
    row("8 GiB on two Dask workers", *cost(ours), "the scan on threads", ratio(ours, threads))

    paths = [input_file(folder, f"float32-{4 * count}K-{count}.safetensors") for count in (200_000, 20_000)]
    many, few = race({path: tensorcheck("scan", path, "--format=json") for path in paths}, rounds).values()
    row("200,000 tensors, as JSON", *cost(many), "20,000 tensors", ratio(many, few))


SUITES = {
    suite.__name__: suite
    for suite in [
        scan,
        types,
        quantized,
        axes,
        paths,
        growth,
        peers,
        write,
        diff,
        conversions,
        science,
        gradcheck,
        modules,
        trace,
        scale,
    ]
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernel", choices=["numpy", "baseline", "avx2", "avx512"], help="the best one by default")
    arguments = parser.parse_args()
    if arguments.kernel:
        os.environ["TENSORCHECK_KERNEL"] = arguments.kernel
    compileall.compile_dir(HERE.parent / "tensorcheck", quiet=1)  # An installed package has its bytecode.
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites or SUITES:
        SUITES[suite](arguments.folder, arguments.rounds)
