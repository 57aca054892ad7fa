"""Gives each module its path in the model that it belongs to."""

from itertools import count
from typing import Any, NamedTuple

from tensorcheck.tracing.identity import ByIdentity

# Their one child is the model, whose paths should not depend on how it is run.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


class Name(NamedTuple):
    path: str  # A whole model goes by its class.
    number: int  # Its own, since two models may have the same paths.
    is_wrapper: bool


class Modules:
    def __init__(self) -> None:
        self.names = ByIdentity[Name]()
        self.models = ByIdentity[None]()  # The outermost of those that have run.
        self._parents = ByIdentity[None]()
        self._numbers = count()

    def note_parent(self, parent: Any, *registration: object) -> None:
        self._parents[parent] = None

    def name(self, module: Any) -> Any:
        """Names a module that runs for the first time, and its whole model. Returns the model."""
        model = module
        for _ in range(len(self._parents)):  # Modules can form a cycle.
            holders = [parent for parent in self._parents if any(child is model for child in parent.children())]
            if not holders:
                break
            model = max(holders, key=lambda parent: sum(1 for _ in parent.modules()))
        inner = unwrapped(model)
        for path, each in [*inner.named_modules(), *((None, each) for each in model.modules())]:
            if each not in self.names:
                for attribute in ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
                    path = path and path.replace(f".{attribute}", "")
                self.names[each] = Name(path or type(inner).__name__, next(self._numbers), unwrapped(each) is not each)
        self.models[inner] = None
        return inner


def unwrapped(module: Any) -> Any:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS and kind.__module__.startswith("torch."):
            return unwrapped(getattr(module, _WRAPPERS[kind.__name__]))
    return module
