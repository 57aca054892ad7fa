"""JAX programs, and trails that cross from one framework to another."""

import pytest
from traced import assert_fails_at_its_origin, by_command, in_a_block, origin_line

HEAD = """import jax, jax.numpy as jnp, numpy as np, optax
from functools import partial
from jax import lax
x = jnp.array([4.0, -1.0, 0.0, 9.0])
"""
ROOT = "def root(x):\n    return jnp.sqrt(x)  # origin\n"
FLAX = """from flax import linen as nn
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Dropout(0.1, deterministic=False)(nn.tanh(nn.Dense(8)(x)))
        y = nn.SelfAttention(2)(y, mask=nn.make_causal_mask(x[..., 0]))
        return nn.Dense(4)(nn.LayerNorm()(y))
key, data = jax.random.key(0), jnp.ones((2, 3, 4)).cumsum(1)
params = Model().init(key, data)
optimizer = OPTIMIZER
state = optimizer.init(params)
@partial(jax.jit, donate_argnums=(0, 1))
def step(params, state, key, shift):
    def loss(params):
        y = Model().apply(params, data, rngs={"dropout": key})
        return jnp.log(jnp.square(y).mean() + 1 - shift)  # origin
    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value
for n in range(16):
    params, state, value = step(params, state, jax.random.fold_in(key, n), SHIFT * (n >= 3))
"""
FAULTS = {
    "eager": ROOT + "print(root(x).sum())",
    "jit, on a later call": ROOT + "f = jax.jit(root); f(abs(x)); f(abs(x)); print(f(x))",
    "vmap": ROOT + "print(jax.jit(jax.vmap(root))(x))",
    "cond": ROOT + "print(jax.jit(lambda x: lax.cond(x[0] > 0, root, jnp.log, x))(x))",
    "remat": ROOT + "print(jax.jit(jax.grad(lambda x: jax.checkpoint(root)(x).sum()))(x))",
    "a key as an argument": ROOT + "f = jax.jit(lambda k: root(jax.random.normal(k, 9))); print(f(jax.random.key(0)))",
    "saved": ROOT + "np.save('a', np.asarray(jax.jit(root)(x)))",
    "an integer": ROOT + "root(x).astype(jnp.uint8)",
    "an integer within jit": ROOT + "jax.jit(lambda x: (255 * jax.jit(root)(x)).astype(jnp.uint8))(x)",
    "after debug_nans": ROOT + "f = jax.jit(root); f(abs(x))\nwith jax.debug_nans(False): pass\nprint(f(x))",
    "through logsumexp": ROOT + "print(jax.nn.logsumexp(root(x)))",
    "through softplus": ROOT + "print(jax.jit(lambda x: jax.nn.softplus(root(x)))(x))",
    "through a median": ROOT + "print(jnp.median(root(x)))",
    "tested, and yet in the weights": """y = jnp.array([1, np.nan, 3, 4])  # origin
step = jax.jit(lambda w: w - jax.grad(lambda w: jnp.nanmean((w - y) ** 2))(w))
step(step(x))""",
    "a number": ROOT + "print(float(root(x)[1]))",
    "a gradient that nobody prints": ROOT + "grads = jax.grad(lambda x: root(x).sum())(x)",
    "the one that is kept": ROOT + "print(jax.jit(lambda x: jnp.where(x > 0, jnp.log(x), root(x)))(x))",
    "a custom_vjp rule": """@jax.custom_vjp
def f(x): return x
def backward(_, g):
    return (g / (g - 1),)  # origin
f.defvjp(lambda x: (x, None), backward)
print(jax.jit(jax.grad(lambda x: f(x).sum()))(x))""",
    "a custom_jvp rule": """@jax.custom_jvp
def f(x): return x
@f.defjvp
def rule(xs, ts):
    return xs[0], ts[0] * jnp.log(xs[0])  # origin
print(jax.jit(jax.grad(lambda x: f(x).sum()))(x))""",
    "from NumPy": "data = np.log(np.array([-1.0, 2]))  # origin\nprint(jax.jit(lambda x: x.sum())(data))",
    "from NumPy, closed over": "data = np.log([-1.0, 2])  # origin\nprint(jax.jit(lambda: 2 * jnp.sin(data))())",
    "a gap in a gradient": """data = np.array([1, np.nan, 2, 3])
batch = jnp.asarray(data)  # origin
w = x - jax.jit(jax.grad(lambda w, batch: ((w * batch) ** 2).sum()))(x, batch)""",
    "from NumPy to PyTorch": """import torch
data = np.log(np.array([-1.0, 2]))  # origin
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(data[None]).float()))
for (batch,) in loader: torch.nn.Linear(2, 1)(batch).sum().backward()""",
    "from PyTorch to JAX": "import torch\ny = torch.tensor([-1.0]).sqrt()  # origin\nprint(jnp.asarray(y.numpy()) * 2)",
    "Flax and Optax": FLAX.replace("OPTIMIZER", "optax.adamw(1e-3)").replace("SHIFT", "9.0"),
    "every step is skipped": FLAX.replace("OPTIMIZER", "optax.apply_if_finite(optax.sgd(1e-3), 99)")
    .replace("SHIFT", "9.0")
    .replace("jnp.log", "jnp.sqrt"),
}
HEALTHY = {
    "discarded by where": "def f(x): return jnp.where(x > 0, jnp.log(x), 0)\nprint(jax.jit(f)(x), f(x))",
    "a mask": "y = jax.jit(lambda x: jnp.where(x > 0, x, -jnp.inf))(x); print(y, jax.nn.log_softmax(y))",
    "gaps": "y = jnp.array([1, jnp.nan]); print(y * 2, jax.jit(jnp.sum)(y), jnp.nanmean(y), jnp.full(2, jnp.nan))",
    "tested": "y = jnp.sqrt(x); print(y, jnp.isnan(y).any())",
    "tested within jit": "print(jax.jit(lambda x: (y := jnp.sqrt(x), jnp.isfinite(y)))(x))",
    "a best so far": "print(lax.scan(lambda best, y: (jnp.minimum(best, y), best), jnp.inf, x))",
    "Flax and Optax": FLAX.replace("OPTIMIZER", "optax.adamw(1e-3)").replace("SHIFT", "0.0") + "print(value)",
}


@pytest.mark.parametrize("text", FAULTS.values(), ids=FAULTS)
def test_a_fault(text):
    assert_fails_at_its_origin(HEAD + text)


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program(text):
    assert in_a_block(HEAD + text)["findings"] == []


@pytest.mark.parametrize(
    "loop",
    [
        "lax.scan(lambda y, _: (y - 1, root(y)), 2.5, length=9)[1]",
        "lax.while_loop(lambda s: s[0] > -5, lambda s: (s[0] - 1, s[1] + root(s[0])), (2.5, 0.0))",
        "lax.fori_loop(0, 9, lambda i, total: total + root(2.5 - i), 0.0)",
    ],
)
def test_the_iteration(loop):
    assert assert_fails_at_its_origin(f"{HEAD}{ROOT}print(jax.jit(lambda: {loop})())")["iteration"] == [3]


@pytest.mark.parametrize("compiled", ["jax.jit", ""])
def test_a_backward_op_has_its_forward_line(compiled):
    text = f"{HEAD}{ROOT}print({compiled}(jax.grad(lambda x: root(abs(x)).sum()))(x))"
    assert assert_fails_at_its_origin(text)["phase"] == "backward"


def test_the_step_counts_from_first_step():
    assert assert_fails_at_its_origin(HEAD + FAULTS["every step is skipped"], first_step=100)["step"] == 103


def test_the_users_python_is_traced_by_jax_only_once():
    text = HEAD + "@jax.jit\ndef f(x):\n    print('tracing')\n    return jnp.sqrt(x)  # origin\nf(abs(x)); print(f(x))"
    code, report, printed = by_command(text)
    assert (code, report["origin"]["line"], printed.count("tracing")) == (1, origin_line(text), 1)


@pytest.mark.parametrize("guard", ["optax.apply_if_finite(sgd, 99)", "optax.chain(optax.zero_nans(), sgd)"])
@pytest.mark.parametrize(("steps", "wasted", "status"), [(20, 9, "ok"), (20, 10, "failed"), (131, 14, "failed")])
def test_a_compiled_step_that_hides_its_bad_gradients(guard, steps, wasted, status):
    text = f"""sgd = optax.sgd(0.01)
optimizer = {guard}
state = optimizer.init(x)
@jax.jit
def step(x, state, scale):
    updates, state = optimizer.update(jax.grad(lambda x: jnp.linalg.norm(scale * x))(x), state)
    return x + updates, state
for n in range({steps}): x, state = step(x, state, float(n < {steps - wasted}))"""
    assert in_a_block(HEAD + text)["status"] == status
