"""Tells whether the numbers in tensors and tensor files are healthy."""

__version__ = "0.3.0"

# Each name is imported on first use, so that importing this package costs nothing.
_HOMES = {
    "scan": "api.checks",
    "diff": "api.checks",
    "timeline": "api.checks",
    "check_numerics": "api.check_numerics",
    "clip_by_value": "api.transforms",
    "clip_by_norm": "api.transforms",
    "clip_by_average_norm": "api.transforms",
    "clip_by_global_norm": "api.transforms",
    "global_norm": "api.transforms",
    "cast": "api.transforms",
    "IndexedSlices": "arrays.frameworks.sparse",
    "SparseTensor": "arrays.frameworks.sparse",
    "evaluate": "api.gradients",
    "gradcheck": "api.gradients",
    "trace": "api.tracing",
    "NumericsError": "core.errors",
    "TensorcheckError": "core.errors",
    "Report": "api.result",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorcheck' has no attribute '{name}'")
    from importlib import import_module

    return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
