"""Makes the input that a file name describes: DTYPE-SIZE[-PARTS][-TRAIT].EXTENSION, or SCHEME-LAYERS.EXTENSION."""

import re
import sys
from pathlib import Path

import h5py
import hdf5plugin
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
    if trait == "onenan":
        piece[5::1024] = np.nan
    if dtype.kind == "c":
        piece = piece + 1j * piece[::-1]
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


def write_gguf(path, scheme, layers):
    import gguf

    kind = gguf.GGMLQuantizationType[scheme]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    # Bytes below 64 make only finite scales.
    stored = np.random.default_rng(0).integers(0, 64, (4096, 4096 // values * size), np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    for layer in range(layers):
        writer.add_tensor(f"blk.{layer}.weight", stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def shaped(values, trait):
    if trait == "records":
        return values.view([(f"field{i}", values.dtype) for i in range(256)])
    if trait == "steps":
        return values.reshape(1024, -1, 1024)
    matrix = values.reshape(-1, 8192 if trait in ("wide", "wide2", "fortran", "columns") else 1024)
    return np.asfortranarray(matrix) if trait == "fortran" else matrix


def write_hdf5(path, parts, trait):
    with h5py.File(path, "w") as file:
        for name, part in parts.items():
            packing = {
                "gzip": {"chunks": (256, 1024), "compression": "gzip", "shuffle": True},
                "columns": {"chunks": (len(part), 16), "compression": "gzip", "compression_opts": 1},
                "onechunk": {"chunks": part.shape, **hdf5plugin.Zstd()},
            }
            file.create_dataset(name, data=part, **packing.get(trait, {}))


def write_sparse(path, parts, first):
    """Zeros, in chunks far apart in a dataset of terabytes. `first` shifts them."""
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (1 << 30, 1024), "f4", chunks=next(iter(parts.values())).shape)
        for at, part in enumerate(parts.values(), first):
            dataset[at << 14 : (at << 14) + len(part)] = 0


def write_virtual(path, parts):
    path.with_suffix("").mkdir()
    layout = h5py.VirtualLayout((len(parts), *next(iter(parts.values())).shape), "f4")
    for at, part in enumerate(parts.values()):
        write_hdf5(path.with_suffix("") / f"{at}.h5", {"x": part}, "")
        layout[at] = h5py.VirtualSource(f"{path.stem}/{at}.h5", "x", part.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def write_masked(path, values, trait):
    """A field over time with a quarter of its cells masked, or with no mask."""
    field = values.reshape(-1, 512, 1024)
    if "masked" in trait:
        field[:, :128] = np.nan
    with h5py.File(path, "w") as file:
        packing = {"chunks": (1, 512, 1024), "compression": "gzip", "shuffle": True} if "gzip" in trait else {}
        dataset = file.create_dataset("t", data=field, **packing)
        dataset.attrs["_FillValue"], dataset.dims[0].label = np.float32("nan"), "time"


def write_parquet(path, values, trait):
    import pyarrow as pa
    import pyarrow.parquet as pq

    if trait == "columns":
        pq.write_table(pa.table({f"x{i}": each for i, each in enumerate(values.reshape(16, -1))}), path)
        return
    lists = pa.ListArray.from_arrays(np.arange(0, values.size + 1, 1024, np.int32), values)
    pq.write_table(pa.table({"embedding": lists}), path, None if trait == "onegroup" else 8192)


def make(path):
    dtype, size, *rest = path.stem.split("-")
    if dtype in ("fp8", "int4"):
        save_file(quantized(dtype, layers=int(size)), path, {"format": "pt"})
        return
    if path.suffix == ".gguf":
        write_gguf(path, dtype, layers=int(size))
        return
    count = int(rest.pop(0)) if rest and rest[0].isdigit() else 1
    trait = "".join(rest)
    values = values_for(np.dtype(dtype), size, trait)
    if path.suffix == ".parquet" or trait.startswith("field"):
        (write_parquet if path.suffix == ".parquet" else write_masked)(path, values, trait)
        return
    parts = {f"layers.{i}.weight": shaped(part, trait) for i, part in enumerate(values.reshape(count, -1))}
    if path.suffix == ".npy":
        np.save(path, *parts.values())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **parts)
    elif path.suffix == ".safetensors":
        save_file(parts, path, {"format": "pt"})
    elif path.suffix == ".pt":
        import torch

        torch.save({name: torch.from_numpy(part.copy()) for name, part in parts.items()}, path)
    elif path.suffix == ".folder":
        path.mkdir()
        for name, part in parts.items():
            np.save(path / f"{name}.npy", part)
    elif trait.startswith("sparse"):
        write_sparse(path, parts, first=int(trait.removeprefix("sparse")))
    elif trait == "virtual":
        write_virtual(path, parts)
    else:
        write_hdf5(path, parts, trait)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
