"""Writes a model with random weights and its export to GGUF's Q8_0: `conversion.py FOLDER WIDTH LAYERS`."""

import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

folder, (width, layers) = Path(sys.argv[1]), map(int, sys.argv[2:])
HEAD, KIND = 16, gguf.GGMLQuantizationType.Q8_0
SHAPES = {"q": (1, 1), "k": (1, 1), "v": (1, 1), "o": (1, 1), "gate": (4, 1), "up": (4, 1), "down": (1, 4)}
random, model = np.random.default_rng(0), {}
folder.mkdir()
exports = {name: gguf.GGUFWriter(folder / f"{name}.gguf", "llama") for name in ("renamed", "same-names")}
for layer in range(layers):
    for name, (rows, columns) in SHAPES.items():
        weight = random.standard_normal((rows * width, columns * width), np.float32)
        model[f"model.layers.{layer}.{name}_proj.weight"] = weight.astype(ml_dtypes.bfloat16)
        codes = gguf.quants.quantize(weight, KIND)
        exports["same-names"].add_tensor(f"model.layers.{layer}.{name}_proj.weight", codes, raw_dtype=KIND)
        if name in "qk":
            codes = codes.reshape(-1, 2, HEAD // 2, codes.shape[1]).swapaxes(1, 2).reshape(codes.shape)
        exports["renamed"].add_tensor(f"blk.{layer}.{name}.weight", codes, raw_dtype=KIND)
save_file(model, folder / "model.safetensors")
for writer in exports.values():
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
