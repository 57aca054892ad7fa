import pickle

import pytest

from tensorcheck.core.dtypes import DTYPES, parse_dtype
from tensorcheck.core.errors import UsageError


@pytest.mark.parametrize(
    ("text", "name"),
    [("f16", "float16"), ("HALF", "float16"), ("e4m3", "float8_e4m3fn"), ("BF16", "bfloat16")],
)
def test_short_forms(text, name):
    assert parse_dtype(text).name == name


@pytest.mark.parametrize("text", ["f8", "fp8", "i8", "float", "int"])
def test_ambiguous_names_list_the_choices(text):
    with pytest.raises(UsageError, match=r"ambiguous: say \w+.* or "):
        parse_dtype(text)


def test_a_typo_gets_the_nearest_name():
    with pytest.raises(UsageError, match="Did you mean 'bfloat16'"):
        parse_dtype("bflaot16")


def test_types_keep_their_identity_through_a_pickle():
    assert all(pickle.loads(pickle.dumps(dtype)) is dtype for dtype in DTYPES.values())
