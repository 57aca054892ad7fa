"""The script that a user would write for the same statistics."""

import sys

import numpy as np


def tensors(path):
    if path.endswith(".npy"):
        yield path, np.load(path, mmap_mode="r")
    elif path.endswith(".h5"):
        import h5py

        with h5py.File(path) as file:
            yield from ((name, file[name][...]) for name in file)
    else:
        from safetensors import safe_open

        if "bfloat16" in path:
            import ml_dtypes  # noqa: F401
        with safe_open(path, "np") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


for name, x in tensors(sys.argv[1]):
    if x.itemsize < 4:
        x = x.astype(np.float32)
    print(name, np.isnan(x).sum(), np.isinf(x).sum(), x.min(), x.max(), x.mean(), x.std(), np.linalg.norm(x))
