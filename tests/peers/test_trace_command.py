"""`tensorcheck trace`, in processes of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from peers.programs import PRELUDE
from traced import TRACE, by_command, origin_line


def test_it_stops_at_the_harm_and_writes_every_format():
    text = (
        PRELUDE
        + """
import atexit, os
atexit.register(print, "at exit")
os.system("echo child"); os.mkdir("elsewhere"); os.chdir("elsewhere")
try: train(m, lambda step: (m(x).abs() * (step != 2)).log().sum())  # origin
except Exception: pass
print("went on")"""
    )
    flags = [f"--report={kind}:{kind}.out" for kind in ("junit", "github", "markdown", "text")]
    code, report, err = by_command(text, *flags)
    line = origin_line(text)
    assert code == 1 and report["origin"]["line"] == line and err.split("\n")[-3:] == ["child", "at exit", ""]
    assert f"::error file=s.py,line={line}," in Path("github.out").read_text()
    assert "log(0.0) at [0, 0]" in ElementTree.parse("junit.out").find(".//failure").text
    assert all(f"> {line} | try: train(" in Path(f"{kind}.out").read_text() for kind in ("markdown", "text"))


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_runs_as_under_python(target):
    Path("app").mkdir()
    Path("app/main.py").write_text("""
import gc, os, signal, sys
print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), input(), sorted(os.environ.items()))
print(gc.get_threshold(), signal.getsignal(signal.SIGTERM), "torch" in sys.modules)
os.environ["OMP_NUM_THREADS"] = "1"
import torch
torch.manual_seed(0)
print(torch.get_num_threads(), torch.nn.Linear(9, 9)(torch.randn(9)).tolist())""")
    plain, traced = (
        subprocess.run([*start, *target, "--format", "--", "-h"], input="typed", capture_output=True, text=True)
        for start in ([sys.executable], [Path(sys.executable).with_name("tensorcheck"), "trace"])
    )
    assert traced.returncode == 0 and plain.stdout and traced.stdout.startswith(plain.stdout + "OK")


@pytest.mark.parametrize(
    ("text", "said", "shown"),
    [
        ("print(1)", "ran no PyTorch op", "1"),
        ("def f(): {}['key']\nf()", "raised KeyError", "line 1, in f\n"),
        ("import sys; sys.exit('why')", "exited with 'why'", "why"),
        ("x = (", "raised SyntaxError", "never closed"),
    ],
)
def test_a_program_that_was_not_checked(text, said, shown):
    code, report, err = by_command(text)
    assert code == 2 and said in report["errors"][0]["message"] and shown in err and "tensorcheck/" not in err


def test_an_old_pytorch():
    Path("torch.py").write_text("__version__ = '1.13.1'")
    code, report, _ = by_command("import torch")
    assert code == 2 and "PyTorch 1.13.1 cannot be traced" in report["errors"][0]["message"]


def test_ctrl_c_gives_the_report_so_far():
    Path("s.py").write_text("import torch, time\ntorch.ones(1).neg().sqrt().item()\nprint(flush=True)\ntime.sleep(99)")
    process = subprocess.Popen(
        [*TRACE, "s.py"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate()
    assert process.returncode == 130 and "interrupted" in out and "sqrt(-1.0)" in out


def test_steps_and_empty_memory_and_workers():
    text = (
        PRELUDE
        + """
list(torch.utils.data.DataLoader([x.sqrt()], num_workers=1))
def loss(step):
    return m(x).sum() + torch.empty(3).sum() * 0  # origin
train(m, loss, optimizer=torch.optim.SGD(m.parameters(), lr=0))"""
    )
    code, report, _ = by_command(text, "--fill-empty", "--steps=2:")
    origin = report["origin"]
    assert (code, origin["op"], origin["line"], origin["step"]) == (1, "empty", origin_line(text), 2)


@pytest.mark.parametrize("extension", ["npz", "safetensors", "h5"])
def test_a_dump_shows_where_two_runs_part(extension, cli):
    text = """
import numpy as np, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(12)]).to(getattr(torch, sys.argv[1]))
model[9].weight.data *= float(sys.argv[2])
with torch.no_grad():
    for step in range(3):
        np.save(f"step{step}", model(torch.full((2, 8), step).to(model[0].weight.dtype)).float())"""
    if extension == "npz":
        assert by_command(text, "--dump=all.npz", "--steps=1:3", arguments=["float32", "1"])[0] == 0
        saved = np.load("all.npz")
        assert list(saved) == [f"{name}@{step}" for step in (1, 2) for name in [*range(12), "Sequential"]]
        assert np.array_equal(saved["11@2"], np.load("step2.npy"))
    for name, arguments in ("a", ["bfloat16", "1.5"]), ("b", ["float32", "1"]):
        code, report = by_command(text, f"--dump={name}.{extension}", arguments=arguments)[:2]
        assert (code, report["written"]) == (0, [f"{name}.{extension}"])
    outcome = cli("diff", f"a.{extension}", f"b.{extension}", "--sort=file", "--max-rel-l2=0.03")
    assert outcome.report["findings"][0]["tensor"] == "9" and len(outcome.report["tensors"]) == 13


def launched(text, *flags):
    Path("s.py").write_text(text)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--monitor-interval=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*launch, *TRACE[1:], *flags, "s.py"], capture_output=True, text=True, env=environment)


RANKS = """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
model = {wrap}(m)
def loss(step):
    return (model(x) * ((torch.distributed.get_rank(), step) != (1, {step}))).abs().sum().sqrt()  # origin
train(model, loss)
torch.distributed.barrier()
torch.distributed.destroy_process_group()"""
DDP = "nn.parallel.DistributedDataParallel"


def test_a_report_for_each_rank():
    text = PRELUDE + RANKS.format(wrap=DDP, step=2)
    done = launched(text, "--report=json:{rank}.json")
    healthy, faulty = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert done.returncode and "rank 1: Inf is born" in done.stdout
    assert (faulty["rank"], faulty["origin"]["line"], faulty["origin"]["step"]) == (1, origin_line(text), 2)
    assert healthy["origin"]["cause"] == "received" and "parameter 0.weight" in healthy["findings"][0]["message"]


@pytest.mark.parametrize("wrap", [DDP, "fully_shard"])
def test_one_report_names_the_rank(wrap):
    text = PRELUDE + RANKS.format(wrap=wrap, step=2)
    done = launched(text, "--report=json:all.json")
    origins = json.loads(Path("all.json").read_text())["origins"]
    assert done.returncode and done.stdout.count("FAILED  ") == 1 and "rank 1: Inf is born" in done.stdout
    assert [(each["rank"], each["line"], each["step"]) for each in origins] == [(1, origin_line(text), 2)]


def test_healthy_ranks():
    done = launched(PRELUDE + RANKS.format(wrap="fully_shard", step=99))
    assert done.returncode == 0 and done.stdout.count("OK  ") == 1


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loaders_worker(context):
    text = f"""import numpy as np, torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index):
        return np.log(np.float32([index != 6, 1]))  # origin
if __name__ == "__main__":
    model = torch.nn.Linear(2, 1)
    for batch in torch.utils.data.DataLoader(Data(), 4, num_workers=1, multiprocessing_context="{context}"):
        model(batch).sum().backward()"""
    code, report, _ = by_command(text)
    assert (code, report["origin"]["line"], report["origin"]["sample"]) == (1, origin_line(text), 2)
