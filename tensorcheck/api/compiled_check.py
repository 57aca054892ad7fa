"""`check_numerics` inside `torch.compile` and `torch.func`: an op that stays in the graph, and checks when it runs."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensorcheck.api.check_numerics import check_now


@torch.library.custom_op("tensorcheck::check_numerics", mutates_args=())  # type: ignore[untyped-decorator]
def _check(tensor: torch.Tensor, message: str) -> None:
    check_now(tensor, message)


_check.register_fake(lambda tensor, message: None)
_check.register_vmap(lambda info, axes, tensor, message: (_check(tensor.movedim(axes[0], 0), message), None))
torch.fx.node.has_side_effect(torch.ops.tensorcheck.check_numerics.default)  # It has no result, and would be removed.
if hasattr(_check, "register_effect"):
    _check.register_effect(torch.library.EffectType.ORDERED)


def check_when_run(x: Any, message: str) -> Any:
    for leaf in pytree.tree_leaves(x):
        if isinstance(leaf, torch.Tensor):
            _check(leaf.detach(), message)
        elif not torch.compiler.is_compiling():
            check_now(leaf, message)
    return x
