"""Each target prepares the working directory. It returns valid inputs, and a function that must survive any bytes."""

import contextlib
import json
import shutil
from functools import partial
from pathlib import Path

import mangled
import numpy as np
from released.make import write_inputs
from safetensors.numpy import save_file

import tensorcheck as tc
from tensorcheck.core import locations
from tensorcheck.features.timeline.step_names import UnclearOrder, parse_names
from tensorcheck.files.formats.tensorflow import table

TESTS = Path(__file__).parents[1]
table.crc_of = table.unmasked = lambda *_: 0  # No mutation would get past the checksums of TensorFlow's index.


def in_file(path):
    return [Path(path).read_bytes()], lambda data: mangled.scan_bytes(data, path)


def through_a_library(path):
    """The library may refuse the bytes in its own words."""

    def consume(data):
        Path(path).write_bytes(data)
        json.dumps(tc.scan(path).to_dict(), allow_nan=False)

    return [Path(path).read_bytes()], consume


def in_text(seeds, parse):
    def consume(data):
        with contextlib.suppress(tc.TensorcheckError, UnclearOrder):
            parse(data.decode(errors="replace"))

    return [seed.encode() for seed in seeds], consume


def beside_tensors(path, seeds, run):
    """For a file that says how other files are read or judged."""

    def consume(data):
        Path(path).write_bytes(data)
        with contextlib.suppress(tc.TensorcheckError):
            mangled.check_report(run())

    return seeds, consume


def handmade(name):
    Path(name).write_bytes(mangled.SEEDS[name])
    return in_file(name)


def written(name):
    shutil.copytree((mangled.FILES / name).parent, ".", dirs_exist_ok=True)
    return in_file(Path(name).name)


def sample(name):
    return in_file(shutil.copy(TESTS.parent / "samples" / name, name))


def quantized_onnx():
    from onnx import helper, numpy_helper, save

    arrays = {"codes": np.ones((2, 4), "i1"), "scale": np.ones((2, 2), "f4"), "zero": np.ones((2, 2), "i1")}
    arrays |= {"packed": np.ones((2, 1, 8), "u1"), "scales": np.ones(2, "f4"), "zeros": np.ones(2, "u1")}
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["w"], axis=1, block_size=2),
        helper.make_node("MatMulNBits", ["x", "packed", "scales", "zeros"], ["y"], K=16, N=2, bits=4, block_size=16),
    ]
    nodes[1].domain = "com.microsoft"
    initializers = [numpy_helper.from_array(values, name) for name, values in arrays.items()]
    save(helper.make_model(helper.make_graph(nodes, "g", [], [], initializers)), "m.onnx")
    return in_file("m.onnx")


def table_file(name):
    import pyarrow as pa
    from pyarrow import feather, parquet

    columns = pa.table({"x": [1.0, None], "rows": [[1.0, 2.0], None], "nested": [{"a": [1]}, {"a": [2, 3]}]})
    if name.endswith(".parquet"):
        parquet.write_table(columns, name, compression="none")
    else:
        feather.write_feather(columns, name, compression="uncompressed")
    return through_a_library(name)


def tiff():
    import tifffile

    tifffile.imwrite("m.tif", np.ones((2, 4, 4), "f4"), photometric="minisblack", extratags=[(42113, "s", 0, "-9")])
    return through_a_library("m.tif")


def configuration():
    tensors = {"a.qweight": np.ones((1, 8), "i4"), "a.qzeros": np.ones((1, 1), "i4"), "a.scales": np.ones((1, 8), "f2")}
    save_file(tensors | {"b.weight": np.ones((2, 2), "i1"), "b.weight_scale": np.ones((2, 1), "f4")}, "m.safetensors")
    methods = [
        {"quant_method": "gptq", "bits": 4, "group_size": 8, "checkpoint_format": "gptq"},
        {"quant_method": "fp8", "weight_block_size": [1, 2]},
        {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 8}}}},
        {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int8", "qscheme": "per_group"}}},
    ]
    seeds = [json.dumps({"rope": {"theta": [1.5]}, "quantization_config": each}).encode() for each in methods]
    return beside_tensors("config.json", seeds, lambda: tc.scan("."))


def stored(path, name, **flags):
    release = TESTS / "released/0.2.0"
    write_inputs(Path(), release)
    seed = (release / name).read_bytes()
    seed = seed.splitlines()[0] if name.endswith(".jsonl") else seed
    return beside_tensors(path, [seed], lambda: tc.scan("data", config="tensorcheck.toml", **flags))


def parse_url(text):
    locations.without_secrets(f"cannot read {text}", [text])
    locations.location(text)


EXPRESSIONS = ["softmax(x @ x.T, axis=0)[::-1, y] / 2", "concat(split(x, 2))", "absmax < 2 ** 4 and shape[0] in [1]"]
URLS = ["https://me:a/b@nas:80/run@2/x.npy?key=1", "s3://bucket/x", "http://[::1]:80/x"]  # Parsed, and never opened.
STEP_NAMES = ["t-1.0\nt1e-3\nt0p25", "2024/01/02\n2024/01/03", "epoch=1-step=750k-loss=0.1\nepoch=2-step=1M-loss=0.3"]

TARGETS = {
    **{name: partial(handmade, name) for name in mangled.SEEDS},
    **{name: partial(written, name) for name in mangled.WRITTEN},
    **{name: partial(sample, name) for name in ["ocean.nc", "model.Q4_0.gguf"]},
    **{name: partial(table_file, name) for name in ["table.parquet", "table.arrow"]},
    "quantized.onnx": quantized_onnx,
    "tiff": tiff,
    "config.json": configuration,
    "policy": partial(stored, "tensorcheck.toml", "policy.toml"),
    "baseline": partial(stored, "known.json", "reports.jsonl", baseline="known.json"),
    "expression": partial(in_text, EXPRESSIONS, mangled.evaluate_text),
    "url": partial(in_text, URLS, parse_url),
    "step names": partial(in_text, STEP_NAMES, lambda text: parse_names(list(dict.fromkeys(text.split("\n"))))),
}
