"""Small valid files to damage, and what must hold for any bytes. The fuzzer in fuzz/ uses them too."""

import contextlib
import io
import json
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save

import tensorcheck as tc
from tensorcheck.core.errors import READER_FAILED

_TENSOR = (
    b"\x80\2}X\1\0\0\0wctorch._utils\n_rebuild_tensor_v2\n((X\7\0\0\0storagectorch\nFloatStorage\n"
    b"X\1\0\0\x000X\3\0\0\0cpuK\4%btQK\0K\2K\2\x86K\2K\1\x86\x89ccollections\nOrderedDict\n)RtRs."
)


def _saved(function, *arguments, **keywords):
    file = io.BytesIO()
    function(file, *arguments, **keywords)
    return file.getvalue()


def _checkpoint(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a/data.pkl"), _TENSOR % b"")
        archive.writestr(zipfile.ZipInfo("a/data/0"), bytes(16))


def _exported(file):
    described = {"dtype": 7, "sizes": [{"as_int": 4}], "strides": [{"as_int": 1}], "storage_offset": {"as_int": 0}}
    config = {"config": {"w": {"path_name": "w", "use_pickle": False, "tensor_meta": described}}}
    members = {"archive_format": "pt2", "data/weights/model_weights_config.json": json.dumps(config)}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (members | {"data/weights/w": bytes(16), "models/model.json": "{}"}).items():
            archive.writestr(zipfile.ZipInfo(f"a/{name}"), content)


FILES = Path(__file__).parent / "files/formats/files"
# Written by their own libraries. Each holds a NaN, and is read under its own name, with what lies beside it.
WRITTEN = ["model.onnx", "state.msgpack", "classic.nc", "tensorflow/frozen.pb", "tensorflow/older/model.ckpt.index"]

SEEDS = {
    "pt2": _saved(_exported),
    "npy": _saved(np.save, np.ones((2, 2), [("a", "f4", 2), ("b", "i1")])),
    "npz": _saved(np.savez_compressed, a=np.ones(3)),
    "pickle": _saved(np.save, {"a": np.ones(2), "b": np.ones(1, [("x", "f2")]), "c": np.float32(1)}),
    "safetensors": save({"a": np.ones((2, 2), "f4"), "b": np.ones(2, "i1")}),
    "checkpoint": _saved(_checkpoint),
    "older checkpoint": b"".join(
        [
            *(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {})),
            _TENSOR % b"N",
            pickle.dumps(["0"], 2),
            struct.pack("<q16x", 4),
        ]
    ),
    "gguf": struct.pack("<4sIQQQ1sIIQ1sIQIQ6x8x", b"GGUF", 3, 1, 1, 1, b"k", 4, 7, 1, b"w", 1, 2, 0, 0).ljust(
        104, b"\0"
    ),
}


def scan_bytes(data, path):
    with open(path, "wb") as file:
        file.write(data)
    return check_report(tc.scan(path))


def check_report(report):
    """Any bytes give a report in strict JSON, whose errors are worded by us."""
    json.dumps(report.to_dict(), allow_nan=False)
    for error in report.errors:
        assert not error.message.startswith(READER_FAILED), error
    return report


def evaluate_text(text):
    from tensorcheck.policy.conditions import Condition

    for parse in (Condition, lambda text: tc.evaluate(text, {"x": np.ones((2, 2)), "y": np.arange(2)})):
        with contextlib.suppress(tc.TensorcheckError):
            parse(text)
