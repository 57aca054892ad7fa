"""Groups of functions that treat NaN and Inf alike. They go by the names of PyTorch, NumPy and JAX."""

from enum import Flag, auto
from functools import cache


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATE = names_in("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")


MOVE = names_in(
    "clone copy to_copy to contiguous reshape flatten cat stack index index_select index_put index_put_impl index_copy"
    " gather scatter slice_scatter select_scatter where masked_fill repeat roll flip constant_pad_nd pad triu tril"
)
# No mask goes through these, but as the first argument of those that add one.
MIX = names_in(
    "mm bmm matmul linear addmm baddbmm addbmm mv addmv dot einsum convolution conv1d conv2d conv3d embedding"
    " layer_norm native_layer_norm group_norm native_group_norm batch_norm native_batch_norm rms_norm"
)
ADD_A_MASK = names_in("addmm baddbmm addbmm addmv")


LOGS_OF_ZERO = names_in("log log2 log10 log1p logpdf logpmf logcdf logsf log_prob")
# An Inf from these is a pole, and no overflow.
LOGARITHMS = LOGS_OF_ZERO | names_in(
    "logit xlogy atanh arctanh erfinv erf_inv erfcinv lgamma gammaln digamma special_ndtri special_entr ndtri ppf isf"
    " rel_entr kl_div entropy slogdet"
)
DIVISIONS = names_in("div divide true_divide reciprocal rsqrt pow power integer_pow addcdiv floor_divide")

_NAN_TESTS = names_in("isnan isna isnull notna notnull dropna fillna ffill bfill combine_first fmax fmin")
_INF_TESTS = names_in("isinf isposinf isneginf")
_FINITE_TESTS = names_in("isfinite is_finite nan_to_num masked_invalid fix_invalid")


class Test(Flag):
    """What the program shows that it expects, by testing a value."""

    NOTHING = 0
    NAN = auto()
    INF = auto()
    BOTH = NAN | INF

    @staticmethod
    def for_kind(kind: str) -> "Test":
        return Test.NAN if kind == "nan" else Test.INF


@cache
def tested_by(function: str) -> Test:
    if function in _FINITE_TESTS:
        return Test.BOTH
    if function in _INF_TESTS:
        return Test.INF
    return Test.NAN if function in _NAN_TESTS or function.startswith("nan") else Test.NOTHING
