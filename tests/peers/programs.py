"""Small PyTorch programs. The line that ends in `# origin` is where each one's NaN or Inf is born."""

from typing import NamedTuple

PRELUDE = """\
import math, numpy as np, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
def mlp(): return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
def train(model, loss_at, steps=4, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()
m, x = mlp(), torch.randn(6, 4)
"""


class Fault(NamedTuple):
    text: str
    phase: str
    op: str
    step: int
    outcome: str
    module: str | None = None
    remedy: str = ""
    severity: str = "error"


FAULTS = {
    "evaluation without no_grad": Fault(
        """
train(m, lambda step: m(x).sum())
y = x.log()  # origin
m.eval()(y)""",
        "forward", "log", 4, "output",
    ),
    "a saved object": Fault(
        """
import argparse
torch.save(argparse.Namespace(w=x.sqrt()), "saved.pt")  # origin""",
        "forward", "sqrt", 0, "checkpoint",
    ),
    "a loss given to grad": Fault(
        """
torch.autograd.grad(m(x).sum() * x.sqrt().sum(), m.parameters())  # origin""",
        "forward", "sqrt", 0, "loss",
    ),
    "a validation loss of saturated probabilities": Fault(
        """
loss = -(x * 1e9).sigmoid().log().mean()  # origin
print(f"{loss.item():.3f}")""",
        "forward", "log", 0, "printed",
    ),
    "a validation loss with a masked label": Fault(
        """
logits = x.masked_fill(torch.arange(4) == 0, -math.inf)  # origin
print(F.cross_entropy(logits, torch.zeros(6).long()))""",
        "forward", "masked_fill", 0, "printed",
    ),
    "a ranking": Fault(
        """
x.sqrt().topk(2).indices.tolist()  # origin""",
        "forward", "sqrt", 0, "python", severity="warning",
    ),
    "every batch skipped": Fault(
        """
optimizer = torch.optim.SGD(m.parameters())
loss = m(x.sqrt()).sum()  # origin
if loss.isfinite(): loss.backward()""",
        "forward", "sqrt", 0, "output", severity="warning",
    ),
    "root at zero": Fault(
        """
def loss(step):
    return (m(x) * (step != 2)).pow(2).sum().sqrt()  # origin
train(m, loss)""",
        "backward", "SqrtBackward0", 2, "parameter", remedy="infinite at 0",
    ),
    "where hides a root": Fault(
        """
def loss(step):
    y = m(x).abs() - 9 * (step == 1)
    root = y.sqrt()  # origin
    return torch.where(y > 0, root, 0).sum()
train(m, loss)""",
        "forward", "sqrt", 1, "parameter", remedy="where()",
    ),
    "where hides a log": Fault(
        """
def loss(step):
    y = m(x).abs() * (step != 1)
    return torch.where(y > 0, y.log(), 0).sum()  # origin
train(m, loss)""",
        "backward", "LogBackward0", 1, "parameter", remedy="where()",
    ),
    "masked row": Fault(
        """
attention = nn.ModuleDict({"self": nn.MultiheadAttention(4, 2, batch_first=True)})
def loss(step):
    pad = torch.arange(6)[None] >= 3 - step
    return attention["self"](x[None], x[None], x[None], key_padding_mask=pad)[0].sum()  # origin
train(attention, loss)""",
        "forward", "softmax", 3, "loss", "self", "fully masked",
    ),
    "zero times a mask": Fault(
        """
def loss(step):
    logp = m(x).masked_fill(torch.arange(4) < step - 1, -math.inf).log_softmax(-1)
    return (logp.exp() * logp).sum()  # origin
train(m, loss)""",
        "forward", "mul", 2, "loss", remedy="0 * inf",
    ),
    "a label that is masked": Fault(
        """
def loss(step):
    logits = m(x).masked_fill(torch.arange(4) == 3, -math.inf)  # origin
    return F.cross_entropy(logits, torch.full((6,), step))
train(m, loss)""",
        "forward", "masked_fill", 3, "loss",
    ),
    "all labels ignored": Fault(
        """
train(m, lambda step: F.cross_entropy(m(x), torch.full((6,), -100 if step else 1)))  # origin""",
        "forward", "nll_loss_forward", 1, "loss", remedy="ignored",
    ),
    "a new NaN beside handled ones": Fault(
        """
data = np.ones((6, 4), "f4"); data[0] = np.nan
def loss(step):
    data[3, 1] = 1 - step
    roots = torch.from_numpy(data.copy()).sqrt()  # origin
    return m(roots[1:]).sum()
train(m, loss)""",
        "forward", "sqrt", 2, "loss",
    ),
    "a bad row of a dataset": Fault(
        """
data = np.ones((24, 4), "f4"); data[13, 1] = np.inf
dataset = torch.utils.data.TensorDataset(torch.from_numpy(data))  # origin
batches = iter(torch.utils.data.DataLoader(dataset, batch_size=6))
train(m, lambda step: m(next(batches)[0]).sum())""",
        "input", "new tensor", 2, "parameter", remedy="input is bad",
    ),
    "memory that NumPy changes": Fault(
        """
def loss(step):
    x.numpy()[2, 2] = np.nan if step == 3 else 0
    return m(x).sum()  # origin
train(m, loss)""",
        "input", "addmm", 3, "loss", "0",
    ),
    "a planted weight": Fault(
        """
def loss(step):
    if step == 2: m[2].weight.data[1, 1] = math.inf  # origin
    return m(x).sum()
train(m, loss)""",
        "forward", "new tensor", 2, "parameter",
    ),
    "a planted activation": Fault(
        """
m[1].register_forward_hook(lambda module, args, y: y.index_fill(1, torch.tensor([0]), math.inf))  # origin
with torch.no_grad(): m(x)""",
        "forward", "index_fill", 0, "output", "1",
    ),
    "a gradient hook": Fault(
        """
def loss(step):
    y = m(x)
    y.register_hook(lambda g: g / (step != 1))  # origin
    return y.sum()
train(m, loss)""",
        "backward", "div", 1, "parameter", "2",
    ),
    "a write to a view": Fault(
        """
def loss(step):
    y = m(x).abs() * (step != 2)
    y[:, :2].sqrt_()  # origin
    return y.sum()
train(m, loss)""",
        "backward", "sqrt_ backward", 2, "parameter",
    ),
    "a second derivative": Fault(
        """
def loss(step):
    y = m(x).abs() * (step != 1)
    z = y.pow(1.5).sum()  # origin
    return torch.autograd.grad(z, y, create_graph=True)[0].sum()
train(m, loss)""",
        "backward", "PowBackward0", 1, "parameter",
    ),
    **{
        f"checkpointed, reentrant={reentrant}": Fault(
            f"""
class Block(nn.Module):
    def forward(self, y):
        return (y * 0).sqrt()  # origin
m.add_module("block", Block())
from torch.utils.checkpoint import checkpoint
train(m, lambda step: checkpoint(m, x.requires_grad_(), use_reentrant={reentrant}).sum())""",
            "backward", "SqrtBackward0", 0, "parameter", "block",
        )
        for reentrant in (False, True)
    },
    **{
        f"Adam in float16, {flag}": Fault(
            f"""
m = nn.Embedding(9, 4).half()
optimizer = torch.optim.Adam(m.parameters(), {flag})
m(torch.tensor([1])).float().sum().backward()
optimizer.step()  # origin""",
            "optimizer", "addcdiv_", 0, "parameter", remedy="eps",
        )
        for flag in ("foreach=False", "foreach=True")
    },
    "through a fused optimizer": Fault(
        """
def loss(step):
    return (m(x) * (step != 3)).sum().abs().sqrt()  # origin
train(m, loss, optimizer=torch.optim.AdamW(m.parameters(), fused=True))""",
        "backward", "SqrtBackward0", 3, "parameter",
    ),
    "Adam's state overflows": Fault(
        """
optimizer = torch.optim.Adam(m.parameters())
(m(x).sum() * 1e25).backward()
optimizer.step()  # origin""",
        "optimizer", "addcmul_", 0, "optimizer",
    ),
    "accumulation": Fault(
        """
optimizer = torch.optim.SGD(m.parameters(), lr=1e-3)
for batch in range(12):
    (m(x) * (batch != 7)).pow(2).sum().sqrt().backward()  # origin
    if batch % 3 == 2:
        nn.utils.clip_grad_norm_(m.parameters(), 1, foreach=True)
        optimizer.step(); optimizer.zero_grad()""",
        "backward", "SqrtBackward0", 2, "parameter",
    ),
    "two optimizers": Fault(
        """
g = mlp()
first, second = (torch.optim.SGD(each.parameters(), lr=1e-3) for each in (m, g))
for step in range(5):
    m(x).sum().backward(); first.step()
    (g(x).abs() * (step != 3)).log().sum().backward(); second.step()  # origin""",
        "forward", "log", 3, "loss",
    ),
    "no optimizer": Fault(
        """
w = torch.tensor([2.0], requires_grad=True)
for step in range(3):
    (w.sqrt().sum()).backward()  # origin
    with torch.no_grad(): w -= w.grad / w.grad; w.grad = None""",
        "backward", "SqrtBackward0", 2, "parameter",
    ),
    "only a gradient": Fault(
        """
w = torch.zeros(3, requires_grad=True)
w.sqrt().sum().backward()  # origin""",
        "backward", "SqrtBackward0", 0, "gradient",
    ),
    "a closure": Fault(
        """
optimizer = torch.optim.LBFGS(m.parameters())
def closure():
    loss = (m(x) - 9).log().sum()  # origin
    loss.backward()
    return loss
optimizer.step(closure)""",
        "forward", "log", 0, "loss",
    ),
    "running statistics": Fault(
        """
norm = nn.BatchNorm1d(4)
norm(x * 1e25)  # origin""",
        "forward", "batch_norm", 0, "buffer", "BatchNorm1d",
    ),
    "a checkpoint": Fault(
        """
average = x.std(0, correction=6)  # origin
torch.save({"ema": [average]}, "saved.pt")""",
        "forward", "std", 0, "checkpoint",
    ),
    "a safetensors checkpoint": Fault(
        """
import safetensors.torch
safetensors.torch.save_file({"w": (x * 1e6).half()}, "saved.pt")  # origin""",
        "forward", "to_copy", 0, "checkpoint", remedy="65504",
    ),
    "a cast in inference mode": Fault(
        """
m.half()
with torch.inference_mode():
    for step in range(4):
        m[0]((x * 1e3**step).to(torch.float16))  # origin""",
        "forward", "to", 2, "output",
    ),
    "inference that records gradients": Fault(
        """
m.eval()(x.acos()).argmax()  # origin""",
        "forward", "acos", 0, "output",
    ),
    "sampling": Fault(
        """
torch.multinomial((x / 0).softmax(-1), 1)  # origin""",
        "forward", "div", 0, "exception",
    ),
    "a distribution's own test": Fault(
        """
torch.distributions.Normal(x.sqrt(), 1, validate_args=True)  # origin""",
        "forward", "sqrt", 0, "exception",
    ),
    "the program's own assertion": Fault(
        """
y = x.log()  # origin
assert torch.isfinite(y).all()""",
        "forward", "log", 0, "exception",
    ),
    **{
        f"a scaler that skips for ever, fused={fused}": Fault(
            f"""
optimizer, scaler = torch.optim.Adam(m.parameters(), fused={fused}), torch.amp.GradScaler("cpu")
for step in range(99):
    optimizer.zero_grad()
    scaler.scale((m(x) * (step < 2)).abs().sum().sqrt()).backward()  # origin
    scaler.step(optimizer); scaler.update()""",
            "backward", "SqrtBackward0", 2, "scaler",
        )
        for fused in (False, True)
    },
    "compiled": Fault(
        """
@torch.compile(fullgraph=True)
def loss(y):
    return y.log().sum()  # origin
train(m, lambda step: loss(m(x).abs() * (step != 1)))""",
        "forward", "log", 1, "loss",
    ),
    "sparse gradients": Fault(
        """
m = nn.Embedding(9, 4, sparse=True)
train(m, lambda step: (m(torch.tensor([1])) * (step != 1)).abs().sqrt().sum())  # origin""",
        "backward", "SqrtBackward0", 1, "parameter",
    ),
    "complex": Fault(
        """
def loss(step):
    z = torch.fft.rfft(m(x) * (step != 2))
    return (z / z.abs()).real.sum()  # origin
train(m, loss)""",
        "forward", "div", 2, "loss",
    ),
    "float8": Fault(
        """
train(m, lambda step: m((x * 1e6**step).to(torch.float8_e5m2).float()).sum())  # origin""",
        "forward", "to_copy", 1, "loss",
    ),
    "only printed": Fault(
        """
repr(x.sqrt())  # origin""",
        "forward", "sqrt", 0, "printed",
    ),
    "a cache with two origins": Fault(
        """
cache = torch.full((4, 4), math.nan)
cache[1] = x[0].abs().neg().log()  # origin
cache[2] = x[0].abs().neg().sqrt()
cache[1].sum().numpy()""",
        "forward", "log", 0, "python", severity="warning",
    ),
    "swallowed": Fault(
        """
h = (x * 300).half()
square = h * h  # origin
h * square.mean().rsqrt()""",
        "forward", "mul", 0, "nowhere", remedy="65504", severity="warning",
    ),
}  # fmt: skip

HEALTHY = {
    "a resumed record": """
m.register_buffer("best", torch.from_numpy(np.array([np.inf], "f4")))
train(m, lambda step: m(x).sum())
torch.save(m.state_dict(), "resumed.pt")""",
    "export": "torch.export.export(m, (x,)); m(x)",
    "jit.trace": "assert torch.equal(torch.jit.trace(m, x)(x), m(x))",
    "masks in float16": """
scores = (x * 40).half() + torch.full((6, 4), torch.finfo(torch.float16).min).triu(1).half()
(scores + (1 - torch.ones(6, 4).tril().half()) * -1e9).softmax(-1).tolist()
x.half().masked_fill(x < -1, -65504).mul(1).sub(30).log_softmax(-1)""",
    "a mask made with log": """
class Masked(nn.Module):
    def forward(self, y): return y + torch.ones(6, 4).tril().log()
with torch.no_grad(): Masked()(x)""",
    "masks in state": """
m.register_buffer("prior", torch.tensor([0.5, 0.5, 0, 0]).log())
m.register_buffer("best", torch.tensor(math.inf))
m.register_buffer("unset", torch.full((2,), math.nan))
m.transitions = nn.Parameter(torch.zeros(4).masked_fill(torch.arange(4) == 3, -math.inf))
train(m, lambda step: (m(x) + m.prior + m.transitions).logsumexp(-1).sum())
torch.save(m.state_dict(), "saved.pt")""",
    "an unread cache": """
m.register_buffer("cache", torch.empty(99, 4))
m.cache[:6] = x
with torch.no_grad(): m(m.cache.clone()[:6])
torch.save(m, "saved.pt")""",
    "missing targets": """
target = np.ones((6, 4), "f4"); target[1] = np.nan
target = torch.from_numpy(target)
train(m, lambda step: (m(x) - target)[~target.isnan()].sum() + target.nanmean().item())""",
    "an initialiser that passes through Inf": """
m(x)
with torch.no_grad(): m[0].weight.fill_(1).erfinv_().clamp_(-2, 2)
train(m, lambda step: m(x).sum())""",
    "a skipped batch": """
optimizer = torch.optim.SGD(m.parameters(), lr=1e-3)
for step in range(4):
    optimizer.zero_grad()
    loss = m(x.sqrt() if step % 2 else x).sum()
    if loss.isfinite():
        loss.backward(); optimizer.step()""",
    "skipped gradients": """
optimizer = torch.optim.SGD(m.parameters(), lr=1e-3)
for step in range(4):
    (m(x) * (step % 2 == 0)).abs().sum().sqrt().backward()
    if nn.utils.clip_grad_norm_(m.parameters(), 1).isfinite(): optimizer.step()
    optimizer.zero_grad()""",
    "a scaler that starts high": """
optimizer, scaler = torch.optim.Adam(m.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**32)
for step in range(30):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16): loss = m(x).float().pow(2).mean()
    scaler.scale(loss).backward(); scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(m.parameters(), 1).item()
    scaler.step(optimizer); scaler.update()
assert optimizer.state""",
    "other kinds of tensor": """
with torch.device("meta"): mlp()(torch.ones(2, 4))
nn.LazyLinear(3)(x)
torch.vmap(torch.func.grad(lambda row: m(row).sum()))(x)
torch.func.jvp(m, (x,), (x,))
m(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
(x.to_sparse_csr() @ x.T, x.to_sparse() * 2, x.to_mkldnn().to_dense())
torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
with torch.no_grad(): layer(x[None], src_key_padding_mask=torch.arange(6)[None] > 3)""",
    "connectionist loss": """
labels = torch.ones(1, 2, dtype=torch.long)
train(m, lambda step: F.ctc_loss(m(x)[:, None].log_softmax(-1), labels, [6], [2]))""",
}
