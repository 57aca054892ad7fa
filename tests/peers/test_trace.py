"""`with tensorcheck.trace():`"""

import contextlib
import gc
import random
import sys
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peers.programs import FAULTS, HEALTHY, PRELUDE
from traced import assert_fails_at_its_origin, in_a_block, origin_line

import tensorcheck


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_origin(fault):
    report = in_a_block(PRELUDE + fault.text)
    origin = report["origin"]
    assert (origin["file"], origin["line"]) == ("program.py", origin_line(PRELUDE + fault.text))
    assert fault.op in origin["op"] and fault.remedy in (origin["remedy"] or "")
    found = [origin[key] for key in ("phase", "step", "outcome", "module", "severity")]
    assert found == [fault.phase, fault.step, fault.outcome, fault.module, fault.severity]
    assert len(report["findings"]) == 1 and not Path("saved.pt").exists()


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_program(text):
    assert in_a_block(PRELUDE + text)["findings"] == []


def test_the_operands_and_the_count():
    x = torch.tensor([[1.0, 2.0], [6.0, 3.0]])
    said = r"div\(6.0, 0.0\) at \[1, 0\], 2 of 4 values"
    with pytest.raises(tensorcheck.NumericsError, match=said), tensorcheck.trace():
        x /= torch.tensor([[1.0], [0.0]])
        torch.save(x, "x.pt")


def test_parameters_that_no_call_or_optimizer_touches():
    model, by_hand = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.zeros(2, requires_grad=True)
    for tensor, said in (model[0].weight, "parameter 0.weight"), (by_hand, "a parameter"):
        with pytest.raises(tensorcheck.NumericsError, match=said), tensorcheck.trace(), torch.no_grad():
            tensor /= 0


def test_each_origin_once():
    text = """
for step in range(5):
    with torch.no_grad(): m(x.log()), m(x.sqrt())
open("finished", "w").close()"""
    report = in_a_block(PRELUDE + text, keep_going=True)
    assert [origin["op"] for origin in report["origins"]] == ["log", "sqrt"] and Path("finished").exists()


def test_a_failure_that_the_block_swallows():
    with pytest.raises(tensorcheck.NumericsError), tensorcheck.trace(), contextlib.suppress(Exception):
        torch.zeros(1, requires_grad=True).log().backward()


def test_an_exception_that_no_nan_explains():
    with pytest.raises(RuntimeError, match="size"), tensorcheck.trace() as tracer:
        torch.ones(2).neg().sqrt() + torch.ones(3)
    assert tracer.report.status == "error"


def test_a_block_without_ops():
    with pytest.raises(tensorcheck.TensorcheckError, match="no PyTorch op"), tensorcheck.trace():
        pass


def test_a_thread_from_before_the_trace():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(tensorcheck.TensorcheckError, match="began before the trace"), tensorcheck.trace():
            pool.submit(torch.nn.ReLU(), torch.ones(1)).result()


def test_a_backward_pass_in_another_thread_has_its_forward_line():
    text = """
import threading
loss = (m(x) * 0).sqrt().sum()  # origin
thread = threading.Thread(target=loss.backward)
thread.start(), thread.join()"""
    assert assert_fails_at_its_origin(PRELUDE + text)["phase"] == "backward"


@pytest.mark.parametrize("show", [print, lambda loss: print(f"{loss.item():.2f}"), lambda loss: np.save("a", loss)])
def test_a_loss_that_code_from_before_the_block_prints_or_saves(show):
    with pytest.raises(tensorcheck.NumericsError, match="never tests it"), tensorcheck.trace():
        show(-torch.zeros(2).add(torch.tensor([0, 0.5])).log().mean())


WASTING = """
sgd = torch.optim.SGD(m.parameters(), 0.01)
for step in range(20):
    y = m(x)
    loss = (y - y.detach() + (step < 20 - {wasted})).square().sum().sqrt()  # origin
    sgd.zero_grad(), loss.backward()
    {guard}
"""
GUARDS = {
    "replaced": "[p.grad.nan_to_num_() for p in m.parameters()], sgd.step()",
    "skipped": "if nn.utils.clip_grad_norm_(m.parameters(), 1).isfinite(): sgd.step()",
    "replaced by hooks": "sgd.step(), step or [p.register_hook(torch.nan_to_num) for p in m.parameters()]",
}


@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_ten_wasted_steps_up_to_the_last(guard):
    assert in_a_block(PRELUDE + WASTING.format(wasted=9, guard=guard))["status"] == "ok"
    origin = assert_fails_at_its_origin(PRELUDE + WASTING.format(wasted=10, guard=guard), first_step=500)
    assert (origin["step"], origin["outcome"]) == (510, "wasted-steps")


def test_the_sample_in_the_batch():
    text = "x[4, 1] = 0\ntrain(m, lambda step: m(1 / x).sum())  # origin"
    assert assert_fails_at_its_origin(PRELUDE + "m(x)\n" + text)["sample"] == 4


MORE_FAULTS = {
    "torch.func": "print(torch.func.vmap(torch.func.grad(lambda v: v.sqrt().sum()))(x))  # origin",
    "a functional step": """
def loss(weights):
    return torch.func.functional_call(m, weights, x).sqrt().sum()  # origin
grads = torch.func.grad(loss)(dict(m.named_parameters()))""",
    "forward()": "with torch.no_grad():\n    m.forward(x.log())  # origin",
    "a distributed checkpoint": """
import torch.distributed.checkpoint as dcp
dcp.async_save({"w": x.log()}, checkpoint_id="saved").result()  # origin""",
}


@pytest.mark.parametrize("text", MORE_FAULTS.values(), ids=MORE_FAULTS)
def test_a_fault_outside_of_a_plain_loop(text):
    assert_fails_at_its_origin(PRELUDE + text)


def test_a_strict_export_sees_no_hooks():
    text = """
class Half(nn.Module):
    def forward(self, x): return x / 2
print(torch.export.export(Half(), (x,), strict=True).module()(x))"""
    assert in_a_block(PRELUDE + text)["findings"] == []


def test_modules_that_compute_with_equality():
    text = """
import torchmetrics
metrics = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.R2Score()])
best = torchmetrics.MinMetric()
for _ in range(2): best(metrics(m(x)[:, 0], x[:, 0])["R2Score"])
print(metrics.compute(), best.compute())"""
    assert in_a_block(PRELUDE + text)["findings"] == []


def test_a_sampler_that_rejects_bad_proposals():
    text = """
import pyro
def model():
    scale = pyro.sample("scale", pyro.distributions.Normal(0, 1)).exp()
    pyro.factor("fit", -(x / scale).square().sum() - 24 * scale.log())
chain = pyro.infer.MCMC(pyro.infer.NUTS(model, step_size=200, max_tree_depth=2), 5, 12, disable_progbar=True)
chain.run()
print(chain.get_samples())"""
    assert in_a_block(PRELUDE + text)["findings"] == []


def test_weights_that_were_bad_before():
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2), "b": torch.nn.Linear(2, 2)})
    model["b"].bias.data[1] = torch.nan
    with pytest.raises(tensorcheck.NumericsError, match=r"parameter b.bias"), tensorcheck.trace():
        model["a"](torch.ones(2))


def test_nothing_stays_changed_or_alive():
    owners = torch, torch.Tensor, torch.nn.Module, torch.autograd, torch.amp.GradScaler, threading.Thread
    in_a_block(PRELUDE + "train(m, lambda step: m(x).sum())")  # Its imports add names.
    before = [dict(vars(owner)) for owner in owners]
    with tensorcheck.trace():
        bad = torch.zeros(9, requires_grad=True).log()
        references = weakref.ref(bad), weakref.ref(bad.untyped_storage())
        del bad
        assert [each() for each in references] == [None, None]
    assert [dict(vars(owner)) for owner in owners] == before


def test_memory_does_not_grow():
    model, cache = torch.nn.Linear(4, 4), torch.zeros(999, 4)
    optimizer = torch.optim.Adam(model.parameters())
    held = []
    tracemalloc.start()
    with tensorcheck.trace():
        for step in range(200):
            cache[step] = torch.zeros(4).log()
            model(torch.ones(4)).masked_fill(torch.arange(4) > 1, -torch.inf).softmax(0)[0].backward()
            optimizer.step()
            if step in (49, 199):
                gc.collect()
                sys._clear_type_cache()
                held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 150 * 50


def test_what_fits():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return x, x + torch.full_like(x, torch.finfo(x.dtype).min).triu(1), x.masked_fill(x < 0, -1e4)

    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU(), Attend())
    for value, overflows in (464.0, []), (465.0, ["float8_e4m3fn"]), (65520.0, ["float16", "float8_e4m3fn"]):
        tracer = tensorcheck.trace(fits=[torch.float16, "e4m3"])
        with pytest.raises(tensorcheck.NumericsError) if overflows else warnings.catch_warnings(), tracer:
            model(torch.tensor([[value, -1.0], [1.0, 2.0]]))
            model[2](-torch.ones(2, 2))
        expected = [{"module": name, "absmax": value, "overflows": overflows} for name in ("0", "1", "2", "Sequential")]
        assert tracer.report.to_dict()["ranges"] == expected


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, attention_dropout=0.1, **sizes))


def run_trainer(model, **arguments):
    rows = [{"input_ids": [n, 3, 4, 5], "labels": [n, 3, 4, 5], "attention_mask": [1, 1, 1, n % 2]} for n in range(40)]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "report_to": [], "disable_tqdm": True}
    transformers.Trainer(
        model, transformers.TrainingArguments("run", **settings | arguments), train_dataset=rows
    ).train()


def test_a_trainer_is_silent_and_gets_the_same_bits():
    arguments = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "bf16": True, "use_cpu": True}
    plain, model = llama(), llama()
    run_trainer(plain, **arguments)
    with tensorcheck.trace() as tracer:
        run_trainer(model, **arguments)
        model.eval().generate(torch.tensor([[1, 2]]), do_sample=True, top_k=5, top_p=0.9, max_new_tokens=4)
    assert not tracer.report.findings and tracer.report.to_dict()["steps"] == 4
    assert all(map(torch.equal, plain.parameters(), model.parameters()))


@pytest.mark.parametrize("seed", range(8))
def test_a_fault_planted_in_a_real_model(seed):
    model, chance = llama(), random.Random(seed)
    name, module = chance.choice([each for each in model.named_modules() if hasattr(each[1], "weight")])
    step, phase, steps = chance.randrange(4), chance.choice(["forward", "backward"]), iter(range(9))

    def plant(module, args, y):
        if next(steps) == step:
            return y + (y.abs() * 0 - int(phase == "forward")).sqrt()
        return y

    module.register_forward_hook(plant)
    with pytest.raises(tensorcheck.NumericsError), tensorcheck.trace() as tracer:
        run_trainer(model)
    origin = tracer.report.to_dict()["origin"]
    found = [origin[key] for key in ("phase", "module", "step", "line")]
    assert found == [phase, name, step, plant.__code__.co_firstlineno + 2]


def test_a_library_line_and_the_call_of_it():
    model = llama().half().eval()
    model.model.layers[1].mlp.up_proj.weight.data *= 1e5
    model.model.layers[1].mlp.gate_proj.weight.data *= 1e3
    with pytest.raises(tensorcheck.NumericsError), tensorcheck.trace() as tracer, torch.no_grad():
        model(torch.tensor([[1, 2, 3]]))
    origin = tracer.report.to_dict()["origin"]
    assert origin["module"].startswith("model.layers.1.mlp") and origin["library"]["file"].endswith("modeling_llama.py")
    assert any("model(torch.tensor" in each["text"] for each in origin["source"] if each["line"] == origin["line"])


def test_steps_go_on_after_one_that_raised():
    def fails():
        raise MemoryError

    with pytest.raises(tensorcheck.NumericsError), tensorcheck.trace() as traced:
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model(torch.ones(2)).sum().div(3 - step).backward()
            with contextlib.suppress(MemoryError):
                optimizer.step(fails if step == 1 else None)
    origin = traced.report.to_dict()["origin"]
    assert (origin["step"], origin["phase"]) == (3, "forward")
