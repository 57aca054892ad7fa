"""Makes the sample files beside this script: `python samples/make.py`. It needs the `test` extra."""

from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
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


def main():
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
