"""A custom op with two gradients for `tensorcheck gradcheck --fn`. One of them is wrong."""

import numpy as np

W = np.array([[0.5, -1.0, 0.2], [0.3, 0.8, -0.6], [-0.7, 0.1, 0.9]])


def mix(x):
    return np.sin(x) @ W


def mix_vjp(g, x):
    return g @ W.T * np.cos(x)


def mix_vjp_wrong(g, x):
    return g @ W * np.cos(x)
