"""For gradcheck: an elementwise function whose gradient is 2% off in one element."""

import numpy as np


def sine(x):
    return np.sin(x)


def sine_vjp(g, x):
    gradient = g * np.cos(x)
    gradient[654_321] *= 1.02
    return gradient
