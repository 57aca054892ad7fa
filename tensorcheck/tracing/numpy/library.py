"""What the tracer must know of a library's function. It goes by the function's name and package."""

import re
from enum import Enum, auto
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.tracing.functions import names_in
from tensorcheck.tracing.host.arrays import package_of

# An operator has the name of NumPy's function.
OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "matmul": "matmul",
    "neg": "negative",
}
TABLES = ("pandas", "xarray", "polars")
WITHOUT_BACKEND = ("tensorflow", "cupy", "mlx", "paddle", "mxnet")


class Shape(Enum):
    """How a result's values come from the operands' values."""

    POINTWISE = auto()
    MOVED = auto()  # They are only picked and arranged.
    REDUCED = auto()
    UNKNOWN = auto()


_POINTWISE = names_in(
    "astype clip round around abs real imag angle sinc float complex float16 float32 float64 item pow sqrt log exp eval"
    " div divide truediv rdiv mul multiply add sub subtract pdf logpdf pmf logpmf cdf logcdf sf logsf ppf isf"
)
_MOVED = names_in(
    "array asarray asanyarray ascontiguousarray asfortranarray copy reshape ravel flatten transpose swapaxes moveaxis"
    " squeeze expand_dims atleast_1d atleast_2d atleast_3d broadcast_to concatenate concat stack hstack vstack dstack"
    " column_stack block append insert delete roll flip fliplr flipud rot90 tile repeat take take_along_axis compress"
    " where select choose diag diagonal tril triu full full_like pad filled"
)
_REDUCED = names_in("sum mean prod std var min max amin amax ptp median norm logsumexp average")
# These change their first argument, and return nothing.
WRITING = names_in("at copyto put putmask place put_along_axis fill_diagonal fill sort partition shuffle")
CONVERTING = names_in("astype array asarray asanyarray ascontiguousarray")
RANKING = names_in("argmax argmin")
# They make a tensor of another framework.
ENTERING = names_in("tensor as_tensor from_numpy asarray array Tensor FloatTensor DoubleTensor new_tensor device_put")
SENDING = names_in("put put_nowait send")

_PRINTING = names_in(
    "print pprint pp pformat str repr format info warning error critical exception log echo display tabulate dumps"
    " to_string to_markdown to_latex array2string array_str set_postfix add_scalar add_scalars join"
)
_SAVING = re.compile(
    r"_?save.*|(safe_)?dump|fromarray|.*write.*|imsave|tofile|create_dataset|to_bytes"
    r"|to_(csv|json|parquet|feather|pickle|hdf|excel|sql|netcdf|zarr|raster)"
)
# A NaN or Inf from these is read, or marks what does not exist.
_READING_OR_MARKING = re.compile(
    r".*load.*|(.*_|im|mm)?read.*|open.*|from.*|fetch.*|genfromtxt|recv.*|recfrom.*|empty.*|ndarray|memmap|griddata"
    r"|interpn|binned_statistic.*|interp1d|.*Interpolator|roc_curve|det_curve|dijkstra|floyd_warshall|bellman_ford"
    r"|johnson|shortest_path|query|support|cross_validate|cross_val_score|.*SearchCV|Bounds|.*Constraint|weightedtau"
)
_COMPUTING = names_in("numpy scipy math cmath statistics sklearn statsmodels skimage cv2 numba")
_COMPUTING_BUILTINS = names_in("sum pow abs round divmod")
_NEVER_COMPUTING = names_in(
    "builtins h5py netCDF4 zarr json pickle copy multiprocessing concurrent joblib dask queue matplotlib seaborn torch"
    " jax jaxlib flax optax datasets"
)


class Function(NamedTuple):
    name: str
    package: str
    owner: Any  # The object whose method it is, or None.
    shape: Shape

    @staticmethod
    def of(function: Any) -> "Function":
        if isinstance(function, np.ufunc):
            return Function(function.__name__, "numpy", None, Shape.UNKNOWN if function.signature else Shape.POINTWISE)
        is_routine = type(function).__name__ in _ROUTINES or isinstance(function, type)
        name = function.__name__ if is_routine else type(function).__name__
        owner = getattr(function, "__self__", None) if is_routine else function
        owner = None if isinstance(owner, ModuleType) else owner
        package = str(getattr(function, "__module__", None)).partition(".")[0] if owner is None else package_of(owner)
        return Function(name, package.lstrip("_"), owner, _shape_of(name))

    def computes(self, kind: str, *, has_arrays: bool) -> bool:
        """Whether a new NaN or Inf in its result is made by arithmetic. If not, it is a gap or a mask."""
        owner = "" if isinstance(self.owner, np.ndarray) else type(self.owner).__name__
        if _READING_OR_MARKING.fullmatch(self.name) or _READING_OR_MARKING.fullmatch(owner):
            return False
        if self.shape is Shape.MOVED or self.name in ("astype", "float", "float16", "float32", "float64"):
            return kind != "nan" and has_arrays  # A cast may overflow.
        if self.package in TABLES:
            return has_arrays and (kind != "nan" or self.shape is Shape.POINTWISE)
        if self.package in _NEVER_COMPUTING:
            return self.package == "builtins" and self.name in _COMPUTING_BUILTINS
        return self.package in _COMPUTING or has_arrays


_ROUTINES = (
    "function",
    "method",
    "builtin_function_or_method",
    "_ArrayFunctionDispatcher",
    "cython_function_or_method",
)


@cache
def _shape_of(name: str) -> Shape:
    if name.removeprefix("nan") in _REDUCED:
        return Shape.REDUCED
    return Shape.POINTWISE if name in _POINTWISE else Shape.MOVED if name in _MOVED else Shape.UNKNOWN


def prints(name: str, result: Any) -> bool:
    """`log` may be a logger's or the logarithm."""
    return name in _PRINTING and (result is None or isinstance(result, str))


@cache
def saves(name: str) -> bool:
    return bool(_SAVING.fullmatch(name))
