"""Functions with gradients derived on paper, for the checker to judge. Each keeps its input's precision."""

import numpy as np

W = np.random.default_rng(1).uniform(-1, 1, (4, 4))


def _like(x):
    return W.astype(x.dtype)


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _rms(x):
    return np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _in_float32(function):
    return lambda *arrays: function(*(x.astype(np.float32) for x in arrays)).astype(float) * (1 + 2**-30)


def _slope(derivative):
    return lambda g, x: g * derivative(x)


FUNCTIONS = {
    "cube": (lambda x: x**3, _slope(lambda x: 3 * x * x)),
    "sin": (np.sin, _slope(np.cos)),
    "shifted cos": (lambda x: np.cos(x + 5), _slope(lambda x: -np.sin(x + 5))),
    "fast sin": (lambda x: np.sin(50 * x), _slope(lambda x: 50 * np.cos(50 * x))),
    "ripple": (lambda x: x + np.sin(100 * x) / 200, _slope(lambda x: 1 + np.cos(100 * x) / 2)),
    "tanh": (np.tanh, _slope(lambda x: 1 - np.tanh(x) ** 2)),
    "arctan": (np.arctan, _slope(lambda x: 1 / (1 + x * x))),
    "reciprocal": (lambda x: 1 / x, _slope(lambda x: -(1 / x) / x)),
    "log abs": (lambda x: np.log(np.abs(x)), _slope(lambda x: 1 / x)),
    "root": (lambda x: np.sqrt(np.abs(x)), _slope(lambda x: np.sign(x) / 2 / np.sqrt(np.abs(x)))),
    "gaussian": (lambda x: np.exp(-x * x), _slope(lambda x: -2 * x * np.exp(-x * x))),
    "silu": (lambda x: x * _sigmoid(x), _slope(lambda x: _sigmoid(x) * (1 + x * (1 - _sigmoid(x))))),
    "naive softplus": (
        lambda x: np.log(1 + np.exp(-np.abs(x))),
        _slope(lambda x: -np.sign(x) / (1 + np.exp(np.abs(x)))),
    ),
    "leaky relu": (lambda x: np.where(x > 0, x, x / 8), lambda g, x: np.where(x > 0, g, g / 8)),
    "huber": (lambda x: np.where(abs(x) < 1, x * x / 2, abs(x) - 0.5), _slope(lambda x: np.clip(x, -1, 1))),
    "offset": (lambda x: x * x + 100, _slope(lambda x: 2 * x)),
    "cumsum": (lambda x: np.cumsum(x, -1), lambda g, x: np.cumsum(g[:, ::-1], -1)[:, ::-1]),
    "product": (lambda x: x.prod(-1), lambda g, x: (g * x.prod(-1))[:, None] / x),
    "sort": (np.sort, lambda g, x: np.take_along_axis(g, x.argsort().argsort(), -1)),
    "mean square": (lambda x: (x * x).mean(), lambda g, x: g * 2 * x / x.size),
    "softmax": (_softmax, lambda g, x: _softmax(x) * (g - (g * _softmax(x)).sum(-1, keepdims=True))),
    "log softmax": (lambda x: np.log(_softmax(x)), lambda g, x: g - _softmax(x) * g.sum(-1, keepdims=True)),
    "rms norm": (
        lambda x: x / _rms(x),
        lambda g, x: (g - x / _rms(x) * (g * x / _rms(x)).mean(-1, keepdims=True)) / _rms(x),
    ),
    "relu network": (
        lambda x: np.maximum(x @ _like(x), 0) @ _like(x),
        lambda g, x: (g @ _like(x).T * (x @ _like(x) > 0)) @ _like(x).T,
    ),
    "gram": (lambda x: x @ x.T, lambda g, x: (g + g.T) @ x),
}
FUNCTIONS["float32 inside"] = tuple(map(_in_float32, FUNCTIONS["arctan"]))
FUNCTIONS["partly float32"] = (lambda x: x * _in_float32(np.sin)(x), _slope(lambda x: np.sin(x) + x * np.cos(x)))


def inputs(dtype, scale, seed):
    random = np.random.default_rng(seed)
    return (random.uniform(0.1, 1, (2, 4)) * random.choice([-1, 1], (2, 4)) * scale).astype(dtype)


def scaled(vjp, factor):
    return lambda g, x: vjp(g, x) * factor
