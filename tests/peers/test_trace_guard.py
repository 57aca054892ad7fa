"""--guard, and the parameters that do not learn."""

import gc
import json
import random
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from peers.programs import FAULTS, HEALTHY, PRELUDE
from peers.test_trace import GUARDS, WASTING, llama, run_trainer
from peers.test_trace_command import DDP, RANKS, launched
from safetensors.torch import load_file
from traced import assert_fails_at_its_origin, by_command, in_a_block, origin_line

import tensorcheck
from tensorcheck.tracing.pytorch.guard import peaks

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.drop = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.6)
    def forward(self, x):
        h = self.drop(self.norm(self.a(x)))
        return h / (h.abs().sum(1, keepdim=True) + EPSILON)  # origin
net = Net()
sgd = torch.optim.SGD(net.parameters(), 0.01)
def loss(run=net): return run(torch.randn(6, 4))[:, 0].mean()
"""
LOOPS = {
    "plain": "for _ in range(60): sgd.zero_grad(), loss().backward(), sgd.step()",
    "accumulation": "for _ in range(60): [loss().backward() for _ in range(3)], sgd.step(), net.zero_grad()",
    "a closure": "for _ in range(60): sgd.zero_grad(), sgd.step(lambda: loss().backward())",
    "fused": "train(net, lambda step: loss(), 60, torch.optim.AdamW(net.parameters(), fused=True))",
    "checkpointing": """from torch.utils.checkpoint import checkpoint
train(net, lambda step: loss(lambda x: checkpoint(net, x.requires_grad_(), use_reentrant=step % 2)), 60)""",
    "a scaler": """scaler = torch.amp.GradScaler("cpu", 2.0**20)
for _ in range(60):
    with torch.autocast("cpu", torch.float16): value = loss()
    sgd.zero_grad(), scaler.scale(value).backward(), scaler.step(sgd), scaler.update()""",
    "by hand": """del sgd
for _ in range(60):
    net.zero_grad(), loss().backward()
    with torch.no_grad(): [p.sub_(0.01 * p.grad) for p in net.parameters()]""",
    "a compiled model": "run = torch.compile(net, backend='eager', fullgraph=True)\n"
    "train(net, lambda step: loss(run), 60)",
    "a compiled function": "run = torch.compile(lambda x: net(x) * 2, backend='eager', fullgraph=True)\n"
    "train(net, lambda step: loss(run), 60)",
    "a compiled optimizer": "update = torch.compile(lambda: sgd.step(), backend='eager')\n"
    "for _ in range(60): sgd.zero_grad(), loss().backward(), update()",
}


def program(loop, epsilon):
    net = NET.replace("EPSILON", epsilon)
    return PRELUDE + (net.replace("sgd = torch", "sgd = 0 and torch") if "del sgd" in loop else net) + loop


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_replay_finds_what_the_full_tracer_does(loop):
    text = program(loop, "0")
    guarded, traced = in_a_block(text, guard=True), in_a_block(text)
    assert guarded["replay"] == "reproduced" and guarded["origin"]["line"] == origin_line(text)
    for key in ("phase", "op", "step", "module", "index", "line"):
        assert guarded["origin"][key] == traced["origin"][key]


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_healthy_run_is_the_same_bit_for_bit(loop):
    text = program(loop, "0.1") + "\ntorch.save([net.state_dict(), torch.get_rng_state()], 'end.pt')"
    report = in_a_block(text, guard=True)
    Path("end.pt").rename("guarded.pt")
    runpy.run_path("program.py")
    assert not report["findings"] and report["steps"] == 60 and tensorcheck.diff("guarded.pt", "end.pt").ok


IN_TRAINING = {
    name: fault
    for name, fault in FAULTS.items()
    if fault.severity == "error" and fault.outcome in ("loss", "parameter", "buffer", "scaler", "output", "exception")
    if name != "a planted weight"  # A write by hand is laid to the update before it.
}


@pytest.mark.parametrize("fault", IN_TRAINING.values(), ids=IN_TRAINING)
def test_the_faults_of_the_full_tracer(fault):
    origin = assert_fails_at_its_origin(PRELUDE + fault.text, guard=True)
    assert origin["phase"] == fault.phase and (fault.op in origin["op"] or fault.phase == "input")


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program(text):
    assert in_a_block(PRELUDE + text, guard=True)["findings"] == []


def test_it_stops_before_the_update_and_the_replay_changes_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def state():
        gradients = [each.grad for each in model.parameters()]
        return [each.clone() for each in (*model.state_dict().values(), *gradients, torch.get_rng_state())]

    with pytest.raises(tensorcheck.NumericsError, match="at step 2"), tensorcheck.trace(guard=True):
        for step in range(3):
            (model(torch.randn(4, 2)).sum().abs() * (step < 2) + (step < 2)).sqrt().backward()
            before = state()
            optimizer.step()
    torch.testing.assert_close(state(), before, rtol=0, atol=0, equal_nan=True)


def test_a_fault_that_does_not_come_again():
    text = "factors = iter([1, 1, math.inf])\nm.register_forward_hook(lambda m, x, y: y * next(factors, 1))\n"
    report = in_a_block(PRELUDE + text + "train(m, lambda step: m(x).sum())", guard=True)
    assert (report["status"], report["replay"], report["origin"]["step"]) == ("failed", "clean", 2)
    assert "hardware" in " ".join(report["notes"])


def test_a_step_that_cannot_be_replayed():
    text = """
sgd, batch = torch.optim.SGD(m.parameters()), torch.ones(4)
for step in range(4):
    (m(x) * batch).abs().sqrt().sum().backward()
    batch.fill_(step != 1)  # The next batch goes into the same memory.
    sgd.step()"""
    report = in_a_block(PRELUDE + text, guard=True)
    assert (report["status"], report["replay"]) == ("failed", "impossible")
    assert "gradient of 2.bias" in report["findings"][0]["message"]


@pytest.mark.parametrize("steps", [3, 5])
def test_a_later_birth_in_the_optimizer(steps):
    text = f"""
sgd = torch.optim.SGD(m[2].parameters(), 0.1)
for step in range({steps}):
    sgd.param_groups[0]["lr"] = 3e38 if step == 2 else 0.1
    sgd.zero_grad(), (1e3 * m(x)).sum().backward()
    sgd.step()  # origin"""
    origin = assert_fails_at_its_origin(PRELUDE + text, guard=True)
    assert (origin["phase"], origin["step"]) == ("optimizer", 2) and "2.weight" in origin["path"][-1]["op"]


SKIPPING = """
sgd = torch.optim.SGD(m.parameters(), 0.01)
for step in range(20):
    loss = (m(x).square().sum() - 1e9 * (step >= 20 - {wasted})).sqrt()  # origin
    if loss.isfinite(): sgd.zero_grad(), loss.backward(), sgd.step()
"""
CLIPPING = """
sgd = torch.optim.SGD(m.parameters(), 0.01)
for step in range(20):
    sgd.zero_grad(), (m(x).sum() * (1e25 if step >= 20 - {wasted} else 1)).backward()
    nn.utils.clip_grad_norm_(m.parameters(), 1), sgd.step()  # origin
"""


@pytest.mark.parametrize(
    "text", [SKIPPING, CLIPPING, *(WASTING.replace("{guard}", GUARDS[name]) for name in ("replaced", "skipped"))]
)
def test_a_run_that_stops_learning(text):
    assert in_a_block(PRELUDE + text.format(wasted=9), guard=True)["status"] == "ok"
    assert assert_fails_at_its_origin(PRELUDE + text.format(wasted=10), guard=True)["outcome"] == "wasted-steps"


def test_it_keeps_one_steps_inputs():
    model, references, total = torch.nn.Linear(2, 2), [], 0
    optimizer = torch.optim.SGD(model.parameters())
    with tensorcheck.trace(guard=True):
        for _ in range(9):
            batch = torch.tensor([[1.0, 2.0]])
            references.append(weakref.ref(batch))
            loss = model(batch * 2).sum()
            loss.backward(), optimizer.step()
            total = total + loss.detach()
        gc.collect()
        assert sum(each() is not None for each in references) == 1


def test_peaks_on_a_device(monkeypatch):
    monkeypatch.setattr(peaks, "is_at_hand", lambda tensor: False)
    tensors = [torch.tensor([1, value]).half() for value in (-6e4, -torch.inf, torch.inf, torch.nan)]
    for may_be_masked, expected in (False, [False, True, True, True]), (True, [False, False, True, True]):
        assert peaks.are_bad([peaks.Peaks().add([each], may_be_masked=may_be_masked) for each in tensors]) == expected


def test_the_capture():
    text = PRELUDE + "m = m.bfloat16()\ntrain(m, lambda step: m(x.bfloat16() / (2 - step)).sum())"
    code, report, _ = by_command(text, "--guard", "--capture=step")
    assert code == 1 and json.loads(Path("step/report.json").read_text()) == report and report["written"] == ["step"]
    assert any(each.shape == (6, 4) and each.isinf().all() for each in load_file("step/inputs.safetensors").values())
    weights = load_file("step/weights.safetensors")
    assert len(weights) == 4 and all(each.isfinite().all() for each in weights.values())
    assert sorted(each.name for each in Path().iterdir()) == ["s.py", "step"]
    assert "exists" in by_command(text, "--guard", "--capture=step")[1]["errors"][0]["message"]


def test_a_healthy_run_captures_nothing():
    in_a_block(PRELUDE + "train(m, lambda step: m(x).sum())", guard=True, capture="step")
    assert [each.name for each in Path().iterdir()] == ["program.py"]


def test_compiled_code_stays_compiled():
    text = """
def backend(graph, inputs):
    return lambda *given: print("compiled") or graph(*given)
run = torch.compile(m, backend=backend, fullgraph=True)
train(m, lambda step: run(x).sum())"""
    code, _, printed = by_command(PRELUDE + text, "--guard")
    assert (code, printed.count("compiled")) == (0, 4)


@pytest.mark.parametrize("wrap", [DDP, "fully_shard"])
def test_ranks(wrap):
    text = PRELUDE + RANKS.format(wrap=wrap, step=2)
    done = launched(text, "--guard", "--capture=step")
    report = json.loads(Path("step/report.json").read_text())
    assert done.returncode and report["replay"] == "reproduced" and Path("step/rank1-inputs.safetensors").exists()
    assert [(each["rank"], each["line"], each["step"]) for each in report["origins"]] == [(1, origin_line(text), 2)]


def test_lightning():
    text = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = m
    def training_step(self, batch, index):
        loss = (self.net(batch) * (index != 3)).square().sum().sqrt()  # origin
        self.log("loss", loss)
        return loss
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(x))"""
    for guard in (True, False):
        assert assert_fails_at_its_origin(PRELUDE + text, guard=guard)["step"] == 3


@pytest.mark.parametrize("seed", range(30))
def test_a_fault_planted_in_a_real_model(seed):
    """The fault depends on the batch alone, as a real one does, so that a replay meets it too."""

    def origin(**options):
        model, chance, batches = llama(), random.Random(seed), []
        name, module = chance.choice([each for each in model.named_modules() if hasattr(each[1], "weight")])
        batch, offset = chance.randrange(8), chance.randrange(2)

        def note_batch(module, args):
            batches.append(args[0].tolist())

        def plant(module, args, y):
            return y + (y.abs() * 0 - offset).sqrt() if batches[batch:] and batches[-1] == batches[batch] else y

        model.model.embed_tokens.register_forward_pre_hook(note_batch), module.register_forward_hook(plant)
        with pytest.raises(tensorcheck.NumericsError), tensorcheck.trace(**options) as tracer:
            run_trainer(model, gradient_accumulation_steps=2, bf16=seed % 2 == 0, use_cpu=True)
        found = tracer.report.to_dict()["origin"]
        assert (found["module"], found["step"], found["phase"]) == (name, batch // 2, ["backward", "forward"][offset])
        return [found[key] for key in ("op", "line", "index", "call")]

    assert origin(guard=True) == origin()


NORM = """
net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)).to(torch.{dtype})
train(net, lambda step: -net(x.to(torch.{dtype})).abs().sum(), {steps}, torch.optim.{optimizer})
"""


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize(
    ("dtype", "steps", "optimizer", "stalls"),
    [
        ("bfloat16", 8, "AdamW(net[1].parameters(), 1e-4)", True),
        ("bfloat16", 8, "AdamW(net[1].parameters(), 1e-4, foreach=True)", True),
        ("bfloat16", 8, "AdamW(net[1].parameters(), 1e-4, fused=True)", True),
        ("bfloat16", 7, "AdamW(net[1].parameters(), 1e-4)", False),
        ("float32", 8, "AdamW(net[1].parameters(), 1e-4)", False),
        # Above 1, bfloat16 has steps of 2**-7. So 1.4 steps lose 29%, and 1.15 steps 13%.
        ("bfloat16", 8, "Rprop(net[1].parameters(), 1.4 * 2**-7, step_sizes=(0, 1.4 * 2**-7))", True),
        ("bfloat16", 8, "Rprop(net[1].parameters(), 1.15 * 2**-7, step_sizes=(0, 1.15 * 2**-7))", False),
    ],
)
def test_updates_that_are_rounded_away(dtype, steps, optimizer, stalls, guard):
    findings = in_a_block(PRELUDE + NORM.format(dtype=dtype, steps=steps, optimizer=optimizer), guard=guard)["findings"]
    assert any((each["rule"], each["tensor"]) == ("stalled", "1.weight") for each in findings) == stalls


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize(("steps", "expected"), [(3, ["head.weight"]), (2, [])])
def test_a_parameter_without_a_gradient(guard, steps, expected):
    text = f"""
def layer(): return nn.Linear(4, 4, bias=False)
parts = {{"head": layer(), "frozen": layer().requires_grad_(False), "experts": nn.ModuleList([layer(), layer()])}}
net = nn.ModuleDict(parts)
train(net, lambda step: net.experts[0](net.frozen(x)).sum(), {steps})"""
    findings = in_a_block(PRELUDE + text, guard=guard)["findings"]
    assert [each["tensor"] for each in findings if each["rule"] == "no-gradient"] == expected


def test_lora_is_quiet():
    import peft

    model = peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    with tensorcheck.trace() as tracer:
        run_trainer(model, max_steps=10, learning_rate=2e-4, use_cpu=True)
    assert not tracer.report.findings


STUCK = "(m(x) * (step < 4)).square().sum().sqrt()  # origin"
LOOP = "adam = torch.optim.Adam(m.parameters())\nfor step in range(20):\n    adam.zero_grad()\n"
GAN = """d = mlp(); of_m, of_d = (torch.optim.Adam(each.parameters()) for each in (m, d))
scaler = torch.amp.GradScaler("cpu")
for step in range(20):
    of_d.zero_grad(), scaler.scale(d(x).sum()).backward(), scaler.step(of_d)
"""
STOPPING = {
    "skipped, and then evaluated": LOOP
    + """    loss = (m(x) + 9 - 99 * (step > 3)).log().mean()  # origin
    if loss.isfinite(): loss.backward(), adam.step()
m[0].weight.norm().item(), m.eval()(x)""",
    "replaced by a constant": LOOP
    + """    loss = (m(x) + 9 - 99 * (step > 3)).log().mean()  # origin
    (loss if loss.isfinite() else torch.zeros((), requires_grad=True)).backward(), adam.step()""",
    "gradients masked": f"""{LOOP}    loss = {STUCK}
    loss.backward()
    for each in m.parameters(): each.grad[each.grad.isnan()] = 0
    adam.step()""",
    "one of two models": f"""{GAN}    loss = {STUCK}
    of_m.zero_grad(), scaler.scale(loss).backward(), scaler.step(of_m), scaler.update()""",
}


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("text", STOPPING.values(), ids=STOPPING)
def test_a_run_that_stops_learning_unseen(text, guard):
    assert_fails_at_its_origin(PRELUDE + text, guard=guard)


@pytest.mark.parametrize(
    "text",
    [
        "def main(m): train(m, lambda step: m(x).sum() * 1e25 ** (step == 2), 5, torch.optim.Adam(m.parameters()))\n"
        "main(mlp()); __import__('gc').collect()",
        "average = mlp(); train(m, lambda step: m(x).sum()); average[0].bias.data /= 0; torch.kept = average",
        "w = torch.ones(4, requires_grad=True); m(x); (w * 0).sum().backward(); w.data /= w.grad",
    ],
    ids=["an optimizer's state", "a module that is never called", "a tensor trained by hand"],
)
def test_what_is_bad_at_the_end(text, monkeypatch):
    monkeypatch.setattr(torch, "kept", None, raising=False)
    assert in_a_block(PRELUDE + text, guard=True)["status"] == "failed"


def test_a_gradient_penalty_under_a_scaler():
    text = """scaler = torch.amp.GradScaler("cpu", 2.0**20)
    with torch.autocast("cpu", torch.float16): loss = m(x).float().square().mean()
    gradients = torch.autograd.grad(scaler.scale(loss), list(m.parameters()), create_graph=True)
    loss = loss + sum((each / scaler.get_scale()).square().sum() for each in gradients)
    scaler.scale(loss).backward(), scaler.step(adam), scaler.update()""".replace("\n", "\n" + LOOP, 1)
    report = in_a_block(PRELUDE + text, guard=True)
    assert report["status"] == "ok" and "The loss scaler skipped" in str(report["notes"])


def test_a_buffer_that_is_set_to_inf_on_purpose():
    text = "train(m, lambda step: m.register_buffer('best', torch.tensor(math.inf if step else 0)) or m(x).sum())"
    assert in_a_block(PRELUDE + text, guard=True)["status"] == "ok"


def test_the_capture_has_the_labels():
    text = "train(m, lambda step: F.cross_entropy(m(x), torch.full((6,), -100 if step == 2 else 1)))"
    in_a_block(PRELUDE + text, guard=True, capture="step")
    assert [-100] * 6 in [each.tolist() for each in load_file("step/inputs.safetensors").values()]
