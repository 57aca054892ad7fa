"""What the guard must agree on with the other ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from tensorcheck.tracing.pytorch import private


def has_other_ranks() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def on_any_rank(answers: list[bool], parameters: Sequence[Any]) -> list[bool]:
    """A sharded model can only be replayed by all its ranks together, though one shard alone may be bad."""
    mesh = getattr(parameters[0], "device_mesh", None) if parameters else None
    if mesh is None or not has_other_ranks():
        return answers
    with private.unobserved():
        flags = torch.tensor(answers, dtype=torch.int32, device=mesh.device_type)
        for group in mesh.get_all_groups():
            distributed.all_reduce(flags, distributed.ReduceOp.MAX, group)
        return list(map(bool, flags.tolist()))
