"""`check_numerics` inside `torch.compile`: an op that the compiler keeps in its graph, and that checks when it runs."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensorcheck.api.check_numerics import check_numerics


@torch.library.custom_op("tensorcheck::check_numerics", mutates_args=())  # type: ignore[untyped-decorator]
def _check(tensor: torch.Tensor, message: str) -> None:
    check_numerics(tensor, message)


_check.register_fake(lambda tensor, message: None)
torch.fx.node.has_side_effect(torch.ops.tensorcheck.check_numerics.default)  # It has no result, and would be removed.
if hasattr(_check, "register_effect"):
    _check.register_effect(torch.library.EffectType.ORDERED)


def check_when_run(x: Any, message: str) -> Any:
    for leaf in pytree.tree_leaves(x):
        if isinstance(leaf, torch.Tensor):
            _check(leaf.detach(), message)
    return x
