"""Each function prepares some work, and returns one step of it."""

import numpy as np


def heat_solver(size, land=False):
    grid = np.random.default_rng(0).random((size, size))
    if land:
        grid[: size // 4, : size // 4] = np.nan

    def step():
        inner = grid[1:-1, 1:-1]
        laplacian = grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2] - 4 * inner
        grid[1:-1, 1:-1] = inner + 0.2 * laplacian

    return step


def scalar_loop():
    def step():
        position, speed = 1.0, 0.0
        for _ in range(1000):
            speed -= 0.01 * np.sin(position)
            position += 0.01 * speed

    return step


def flax_training(width):
    import jax
    import optax
    from flax import linen as nn

    model = nn.Sequential([nn.Dense(width), nn.gelu, nn.Dense(width), nn.gelu, nn.LayerNorm(), nn.Dense(10)])
    images, labels = jax.random.normal(jax.random.key(0), (128, 784)), np.arange(128) % 10
    optimizer, parameters = optax.adam(1e-4), model.init(jax.random.key(1), images)
    state = [parameters, optimizer.init(parameters)]

    def loss(parameters, images):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(parameters, images), labels).mean()

    @jax.jit
    def update(parameters, moments, images):
        value, gradients = jax.value_and_grad(loss)(parameters, images)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(parameters, updates), moments, value

    def step():
        *state[:], value = update(*state, images)
        value.block_until_ready()

    return step
