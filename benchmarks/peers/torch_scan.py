"""The script that a PyTorch user would write for the same statistics."""

import sys

from safetensors import safe_open

with safe_open(sys.argv[1], "pt") as file:
    for name in file.keys():  # noqa: SIM118
        x = file.get_tensor(name).float()
        print(name, x.isnan().sum(), x.isinf().sum(), x.min(), x.max(), x.mean(), x.std(), x.norm())
