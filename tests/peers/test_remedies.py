"""Each remedy is given for its fault, and cures it."""

import pytest
from traced import assert_fails_at_its_origin, in_a_block

from tensorcheck.features.trace.remedies import REMEDIES

TORCH = """import numpy as np, torch
from torch.nn import functional as F
torch.manual_seed(0)
w = torch.nn.Parameter(torch.tensor([1.0, 0.0, -1.0]))
def learn(loss, optimizer=torch.optim.SGD([w], 1e-3)):
    optimizer.zero_grad(), loss.backward(), optimizer.step()
"""
NUMPY = """import numpy as np
from scipy import signal, sparse, special, stats
from scipy.sparse.linalg import spsolve
x = np.array([1.0, 0.0, -1.0])
"""
JAX = """import jax, jax.numpy as jnp
x = jnp.array([1.0, 0.0, -1.0])
"""
# The fault, and the same with the advice applied.
CASES = [
    ("uninitialised", TORCH, "learn((w * torch.empty(3)).sum())", "learn((w * torch.zeros(3)).sum())"),
    (
        "bad weights",
        TORCH + "m = torch.nn.Linear(1, 1); np.save('good', np.ones(1)); np.save('bad', [np.nan])\n",
        "m.bias.data = torch.from_numpy(np.load('bad.npy')); m.double()(torch.ones(1).double())",
        "m.bias.data = torch.from_numpy(np.load('good.npy')); m.double()(torch.ones(1).double())",
    ),
    (
        "bad input",
        TORCH + "data = np.array([1, np.nan, 2])\n",
        "learn((w * torch.tensor(data)).sum())",
        "learn((w * torch.tensor(np.nan_to_num(data))).sum())",
    ),
    (
        "adam",
        TORCH + "h = w.detach().half().requires_grad_()\n",
        "learn(h[0], torch.optim.Adam([h]))",
        "learn(h[0], torch.optim.Adam([h], eps=1e-4))",
    ),
    (
        "ctc",
        TORCH + "given = w.expand(2, 1, 3).log_softmax(2), torch.tensor([[1, 1]]), [2], [2]\n",
        "learn(torch.nn.CTCLoss()(*given))",
        "learn(torch.nn.CTCLoss(zero_infinity=True)(*given))",
    ),
    (
        "ctc",
        TORCH + "def given(n): return w.expand(n, 1, 3).log_softmax(2), torch.tensor([[1, 1]]), [n], [2]\n",
        "learn(F.ctc_loss(*given(2)))",
        "learn(F.ctc_loss(*given(3)))",
    ),
    (
        "eigh",
        TORCH + "a = torch.diag(w.square() + 1)\n",
        "learn(torch.linalg.eigh(a)[1].cumsum(0).sum())",
        "learn(torch.linalg.eigh(a + torch.diag(1e-4 * torch.arange(3)))[1].cumsum(0).sum())",
    ),
    (
        "eigh",
        JAX + "def grad(shift): return jax.grad(lambda a: jnp.linalg.eigh(a + shift)[1].cumsum().sum())(jnp.eye(3))",
        "\nprint(grad(0))",
        "\nprint(grad(jnp.diag(1e-4 * jnp.arange(3))))",
    ),
    (
        "kl_div of logs",
        TORCH + "p, q = w.log_softmax(0), torch.randn(3).log_softmax(0)\n",
        "learn(F.kl_div(p, q, reduction='sum'))",
        "learn(F.kl_div(p, q, reduction='sum', log_target=True))",
    ),
    (
        "kl_div of zeros",
        TORCH + "p, q = w.log_softmax(0), (200 * w).softmax(0)\n",
        "learn(F.kl_div(p, q, reduction='sum'))",
        "learn(F.kl_div(p, q.detach(), reduction='sum'))",
    ),
    (
        "kl_div of a mask",
        TORCH + "def pair(fill): y = w.masked_fill(w < 0, fill); return y.log_softmax(0), y.detach().softmax(0)\n",
        "learn(F.kl_div(*pair(-torch.inf), reduction='sum'))",
        "learn(F.kl_div(*pair(-1e4), reduction='sum'))",
    ),
    ("arc's slope", TORCH, "learn(w.acos().sum())", "learn(torch.clip(w, -1 + 1e-6, 1 - 1e-6).acos().sum())"),
    (
        "arc's slope",
        JAX,
        "print(jax.grad(lambda x: jnp.arccos(x).sum())(x))",
        "print(jax.grad(lambda x: jnp.arccos(jnp.clip(x, -1 + 1e-6, 1 - 1e-6)).sum())(x))",
    ),
    (
        "where",
        TORCH,
        "learn(torch.where(w > 0, (w - 0.5).sqrt(), 0).sum())",
        "learn(torch.where(w > 0, torch.where(w > 0, w - 0.5, 1).sqrt(), 0).sum())",
    ),
    (
        "where",
        TORCH,
        "learn(torch.where(w > 0, (w - 0.5) ** 0.3, 0).sum())",
        "learn(torch.where(w > 0, torch.where(w > 0, w - 0.5, 1) ** 0.3, 0).sum())",
    ),
    (
        "where",
        JAX,
        "print(jax.grad(lambda x: jnp.where(x > 0, jnp.log(x), 0).sum())(x))",
        "print(jax.grad(lambda x: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 0).sum())(x))",
    ),
    (
        "masked row",
        TORCH,
        "learn(w.masked_fill(w < 5, -torch.inf).softmax(0)[0])",
        "learn(w.masked_fill(w < 5, torch.finfo(w.dtype).min).softmax(0)[0])",
    ),
    ("mask", NUMPY, "print((x < 0) * -np.inf)", "print(np.where(x < 0, -np.inf, 0 * x))"),
    ("float16 overflow", TORCH, "learn((300 * w.half()).square().sum())", "learn((300 * w.float()).square().sum())"),
    (
        "float16 epsilon",
        TORCH + "h = torch.zeros(1, 3).half()\n",
        "print(F.normalize(h, eps=1e-8))",
        "print(F.normalize(h.float(), eps=1e-8).half())",
    ),
    (
        "float16 epsilon",
        NUMPY + "h = abs(x).astype(np.float16)\n",
        "print(np.log(h + 1e-8).sum())",
        "print(np.log(h.astype(np.float32) + 1e-8).sum())",
    ),
    ("root's slope", TORCH, "learn(w.square().sqrt().sum())", "learn(torch.sqrt(w.square() + 1e-12).sum())"),
    (
        "root's slope",
        JAX,
        "print(jax.grad(lambda x: jnp.linalg.norm(0 * x))(x))",
        "print(jax.grad(lambda x: jnp.sqrt(((0 * x) ** 2).sum() + 1e-12))(x))",
    ),
    ("arc", NUMPY, "print(np.arccos(x * 1.01))", "print(np.arccos(np.clip(x * 1.01, -1 + 1e-6, 1 - 1e-6)))"),
    ("arc", JAX, "print(jnp.arctanh(x))", "print(jnp.arctanh(jnp.clip(x, -1 + 1e-6, 1 - 1e-6)))"),
    ("probability", NUMPY, "print(stats.norm.ppf(abs(x)))", "print(stats.norm.ppf(np.clip(abs(x), 1e-6, 1 - 1e-6)))"),
    ("root", NUMPY, "print(np.sqrt(x))", "print(np.sqrt(np.clip(x, 0, None)))"),
    ("power", NUMPY, "print(x**1.5)", "print(np.clip(x, 0, None) ** 1.5)"),
    ("log", TORCH, "learn(w.log().sum())", "learn(torch.log(torch.clip(w, 1e-12, None)).sum())"),
    ("division", NUMPY, "print(x / abs(x))", "print(x / (abs(x) + 1e-12))"),
    ("exp", NUMPY, "print(np.log(np.exp(999 * x).sum()))", "print(special.logsumexp(999 * x))"),
    ("empty mean", NUMPY, "print([x[x > n].mean() for n in (0, 1)])", "print([x[x > n].mean() for n in (0,)])"),
    ("empty mean", TORCH, "learn(w[w > 1].mean())", "(w > 1).any() and learn(w[w > 1].mean())"),
    ("one value", TORCH, "print(w[:1].std())", "print(w[:1].std(correction=0))"),
    (
        "ignored labels",
        TORCH + "labels = torch.tensor([-100])\n",
        "learn(F.cross_entropy(w[None], labels))",
        "(labels != -100).any() and learn(F.cross_entropy(w[None], labels))",
    ),
    ("constant", NUMPY, "print(np.corrcoef([x, -x, 0 * x]))", "print(np.corrcoef([x, -x]))"),
    (
        "singular",
        NUMPY + "a = sparse.diags(x).tocsc()\n",
        "print(spsolve(a, x))",
        "print(spsolve(a + 1e-9 * sparse.eye(3), x))",
    ),
    (
        "cholesky",
        JAX + "a = jnp.outer(x, x)\n",
        "print(jnp.linalg.cholesky(a))",
        "print(jnp.linalg.cholesky(a + 1e-4 * jnp.eye(3)))",
    ),
    (
        "filter",
        NUMPY + "record = np.sin(np.arange(99999.0))\n",
        "print(signal.lfilter(*signal.butter(14, 0.5, fs=1000), record)[-1])",
        "print(signal.sosfilt(signal.butter(14, 0.5, fs=1000, output='sos'), record)[-1])",
    ),
    (
        "empty segment",
        JAX + "def tops(): return jax.ops.segment_max(x, jnp.array([0, 0, 2]), 3)",
        "\nprint(tops().mean())",
        "\nprint(jnp.where(jnp.isinf(tops()), 0, tops()).mean())",
    ),
    (
        "learning rate",
        TORCH + "def fit(rate, sgd=torch.optim.SGD): o = sgd([w], rate); [learn((w * w).sum(), o) for _ in range(40)]",
        "\nfit(10)",
        "\nfit(0.1)",
    ),
    (
        "time step",
        NUMPY + "def decay(y, dt): return [y := y - dt * y for _ in range(500)][-1]",
        "\nprint(decay(x, 9))",
        "\nprint(decay(x, 0.9))",
    ),
]
ADVICE = {remedy.name: remedy.advice for remedy in REMEDIES}


def test_every_remedy_has_a_case():
    assert {case[0] for case in CASES} == set(ADVICE)


@pytest.mark.parametrize(("name", "head", "fault", "cure"), CASES, ids=[case[0] for case in CASES])
def test_a_remedy(name, head, fault, cure):
    report = in_a_block(head + fault, fill_empty=name == "uninitialised")
    assert report["status"] == "failed" and report["origin"]["remedy"] == ADVICE[name], report["findings"]
    assert in_a_block(head + cure, fill_empty=name == "uninitialised")["findings"] == []


def test_no_advice_where_no_cure_is_known():
    assert assert_fails_at_its_origin(NUMPY + "print(special.gamma(x - 2))  # origin")["remedy"] is None


def test_no_epsilon_is_advised_for_the_exponent_of_a_negative_base():
    assert assert_fails_at_its_origin(TORCH + "learn((torch.tensor(-2.0) ** w).sum())  # origin")["remedy"] is None
