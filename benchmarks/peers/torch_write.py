"""The script that a user would write to clip by global norm or to cast."""

import os
import sys

import torch
from safetensors.torch import load_file, save_file

command, source, destination = sys.argv[1:]
tensors = load_file(source)
if command == "clip":
    norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(x) for x in tensors.values()]))
    tensors = {name: x * torch.clamp(1 / norm, max=1) for name, x in tensors.items()}
else:
    tensors = {name: x.to(torch.bfloat16) for name, x in tensors.items()}
save_file(tensors, destination)
os.fsync(os.open(destination, os.O_RDONLY))
