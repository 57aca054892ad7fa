"""Makes the sample files beside this script: `python samples/make.py`. It needs every extra."""

import json
from pathlib import Path

import gguf
import h5py
import ml_dtypes
import numpy as np
import xarray
from safetensors.numpy import save_file

HERE = Path(__file__).parent
SHAPES = {
    "embed.weight": (200, 32),
    "attn.qkv.weight": (96, 32),
    "attn.out.weight": (32, 32),
    "norm.weight": (32,),
    "mlp.up.weight": (128, 32),
    "mlp.up.bias": (128,),
    "mlp.down.weight": (32, 128),
}


def normal(seed, deviation):
    random = np.random.default_rng(seed)
    return {name: random.normal(0, deviation, shape).astype(np.float32) for name, shape in SHAPES.items()}


def write_gguf(name, tensors):
    writer, kind = gguf.GGUFWriter(HERE / name, "llama"), gguf.GGMLQuantizationType.Q4_0
    for key, values in tensors.items():
        writer.add_tensor(key, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def model_and_exports():
    """A model of three layers, its export to GGUF, and one by a converter with two faults."""
    random = np.random.default_rng(2)
    names = {"model.embed_tokens.weight": "token_embd.weight"}
    names |= {f"model.layers.{i}.{kind}_proj.weight": f"blk.{i}.attn_{kind}.weight" for i in range(3) for kind in "qv"}
    model = {name: random.normal(0, 0.05, (200 if "embed" in name else 32, 32)).astype(np.float32) for name in names}
    (HERE / "model").mkdir(exist_ok=True)
    (HERE / "model/config.json").write_text(json.dumps({"num_hidden_layers": 3, "rope_theta": 10000.0}) + "\n")
    save_file(model, HERE / "model/model.safetensors")
    export = {names[name]: values for name, values in model.items()}
    for name in (name for name in export if "attn_q" in name):
        export[name] = export[name].reshape(2, 2, 8, 32).swapaxes(1, 2).reshape(32, 32)
    write_gguf("model.Q4_0.gguf", export)
    export["blk.1.attn_q.weight"] = model["model.layers.1.q_proj.weight"]
    export["token_embd.weight"][-2:] = 0
    write_gguf("broken.Q4_0.gguf", export)


def ocean():
    """Heat in a basin with an island, for 12 days. In the second run, NaN spreads from one cell from day 7 on."""
    latitude, longitude = np.arange(40.0, 52), np.arange(-30.0, -14)
    north, east = np.meshgrid(latitude - 44, longitude + 20, indexing="ij")
    field = np.stack([12 + 6 * np.exp(-(north**2 + east**2) / (20 + 2 * day)) for day in range(12)]).astype(np.float32)
    field[:, 7:10, 2:5] = np.nan
    blown_up = field.copy()
    for day in range(7, 12):
        blown_up[day, np.hypot(north, east) <= day - 7] = np.nan
    coordinates = {"time": xarray.date_range("2024-03-01", periods=12), "lat": latitude, "lon": longitude}
    for name, values in ("ocean", field), ("ocean-blown-up", blown_up):
        dataset = xarray.Dataset({"temperature": (list(coordinates), values, {"units": "degC"})}, coordinates)
        dataset.to_netcdf(HERE / f"{name}.nc", format="NETCDF3_CLASSIC")


def main():
    ocean()
    model_and_exports()
    weights = normal(0, 0.05)
    weights["norm.weight"] += 1
    weights["embed.weight"][3, 7] = 512  # An outlier of the kind that large models have.
    save_file(weights, HERE / "weights.safetensors", {"format": "pt"})
    narrowed = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}
    save_file(narrowed, HERE / "weights-bf16.safetensors", {"format": "pt"})

    gradients = normal(1, 0.01)
    gradients["mlp.up.weight"] *= 300
    np.savez(HERE / "grads.npz", **gradients)

    gradients["embed.weight"][17] = np.nan
    gradients["mlp.up.weight"][:, 6:10] = np.inf
    gradients["mlp.down.weight"] *= 1e21
    gradients["mlp.up.bias"][41] = np.nan
    with h5py.File(HERE / "grads-blown-up.h5", "w") as file:
        for name, values in gradients.items():
            file[name.replace(".", "/")] = values


if __name__ == "__main__":
    main()
