"""Expected values, from exact arithmetic."""

from decimal import Decimal
from fractions import Fraction

import numpy as np


def fractions(values):
    return [Fraction(*value.as_integer_ratio()) for value in np.ravel(values).tolist()]


def decimal(fraction):
    return Decimal(fraction.numerator) / fraction.denominator


def norm(*arrays):
    parts = [part for array in arrays for part in (np.real(array), np.imag(array))]
    return decimal(sum(value * value for part in parts for value in fractions(part)) + Fraction()).sqrt()


def moments(values):
    """The mean, the population's standard deviation and the L2 norm, as Decimals."""
    values = fractions(values)
    mean, squares = sum(values) / len(values), sum(value * value for value in values)
    return decimal(mean), decimal(squares / len(values) - mean * mean).sqrt(), decimal(squares).sqrt()


def near(got, wanted, relative="1e-9", scale=None):
    return abs(Decimal(got) - wanted) <= Decimal(relative) * abs(wanted if scale is None else Decimal(scale))
