"""The tracer, told by hand what a back end would tell it."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from tensorcheck.tracing.events import Birth, Cause, Sighting, Site, Trail, Where
from tensorcheck.tracing.masks import Masks
from tensorcheck.tracing.tracer import Tracer


def test_it_imports_no_framework():
    script = "import sys, tensorcheck.tracing.tracer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "jax"} & set(loaded)


@pytest.mark.parametrize(("skips", "scale", "fails"), [(10, 0.06, True), (9, 0.06, False), (30, 0.07, False)])
def test_when_a_loss_scaler_has_given_up(skips, scale, fails):
    birth = Birth("backward", "MulBackward0", "mul", [], "+inf", Cause.OVERFLOW, Site(), 0, (), 1, 1, "float16", True)
    tracer = Tracer(Mock(rank=None, is_accepted=lambda traced: False))
    for _ in range(skips):
        tracer.scaler_updated(scale, Sighting(Trail(birth), "+inf", Where.GRADIENT, "", Site(), 0))
    assert tracer.has_failed == fails


@pytest.mark.parametrize(
    ("filled_with", "number", "is_mask"), [(-1e4, -1.005e4, True), (-1e4, -1.02e4, False), (-9e3, -9e3, False)]
)
def test_finite_masks(filled_with, number, is_mask):
    masks = Masks()
    masks.learn(["a tensor", filled_with])
    assert masks.holds(number) == is_mask
