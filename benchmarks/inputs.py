"""Makes the input that a file name describes: DTYPE-SIZE[-TENSORS][-TRAIT].EXTENSION, or SCHEME-LAYERS."""

import re
import sys
from pathlib import Path

import h5py
import ml_dtypes  # noqa: F401  (registers its names with NumPy)
import numpy as np
from safetensors.numpy import save_file


def values_for(dtype, size, trait):
    amount, unit = re.fullmatch(r"(\d+)([KMG])", size).groups()
    count = int(amount) * 1024 ** (1 + "KMG".index(unit)) // dtype.itemsize
    random = np.random.default_rng(0)
    piece = random.standard_normal(min(count, 1 << 24), np.float32)
    if trait == "near":
        piece *= 1 + 1e-6 * random.standard_normal(piece.size, np.float32)
    if trait in ("somenan", "allnan"):
        piece[random.random(piece.size) < (0.01 if trait == "somenan" else 1)] = np.nan
    return np.resize((piece * 30 if dtype.kind == "i" else piece).astype(dtype), count)


def quantized(scheme, layers):
    """Weights of 4,096 by 4,096: fp8 with a scale for each block of 128 by 128, or int4 in groups of 128."""
    weight = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    if scheme == "fp8":
        parts = {"": weight.astype("float8_e4m3fn"), "_scale_inv": np.abs(weight[:32, :32]).copy()}
    else:
        codes = np.clip(np.rint(2 * weight) + 8, 0, 15).astype(np.uint8)
        parts = {
            "_packed": (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32),
            "_scale": np.abs(weight[:, :32]).astype("bfloat16"),
            "_shape": np.array(weight.shape),
        }
    return {f"layers.{i}.weight{ending}": part for i in range(layers) for ending, part in parts.items()}


def make(path):
    dtype, size, *rest = path.stem.split("-")
    if dtype in ("fp8", "int4"):
        save_file(quantized(dtype, layers=int(size)), path, {"format": "pt"})
        return
    tensors = int(rest.pop(0)) if rest and rest[0].isdigit() else 1
    values = values_for(np.dtype(dtype), size, "".join(rest))
    parts = {f"layers.{i}.weight": part for i, part in enumerate(values.reshape(tensors, -1, 1024))}
    if path.suffix == ".npy":
        np.save(path, values.reshape((1024, -1, 1024) if "steps" in rest else (-1, 1024)))
    elif path.suffix == ".safetensors":
        save_file(parts, path, {"format": "pt"})
    elif path.suffix == ".pt":
        import torch

        torch.save({name: torch.from_numpy(part.copy()) for name, part in parts.items()}, path)
    else:
        packing = {"chunks": (256, 1024), "compression": "gzip", "shuffle": True} if "gzip" in rest else {}
        with h5py.File(path, "w") as file:
            for name, part in parts.items():
                file.create_dataset(name, data=part, **packing)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
