"""Models that PyTorch's two exporters wrote. They give most weights only a serial number."""

import copy
from collections import OrderedDict

import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.fx.experimental.optimization import fuse

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
GATE = ["--match=values", "--max-rel-l2=5%", "--strict"]


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def model():
    torch.manual_seed(0)
    blocks = (named(k=nn.Linear(32, 32, False), act=nn.Tanh(), v=nn.Linear(32, 32, False)) for _ in range(2))
    return named(layers=nn.Sequential(*blocks)).eval()


def export(module, shape=(1, 3, 32), *, dynamo=False):
    torch.onnx.export(module, (torch.ones(shape),), "m.onnx", dynamo=dynamo, verbose=False)


@pytest.mark.parametrize("form", ["script", "dynamo", "int8", "wrapped"])
@pytest.mark.parametrize("other", ["layers.0.v", "layers.1.v", "layers.0.k"])
def test_swapped_weights_fail(cli, form, other):
    exported = model()
    torch.save(exported.state_dict(), "source.pt")
    a, b = exported.get_submodule("layers.0.v"), exported.get_submodule(other)
    a.weight, b.weight = b.weight, a.weight
    export(named(model=exported).eval() if form == "wrapped" else exported, dynamo=form == "dynamo")
    if form == "int8":
        quantization.quantize_dynamic("m.onnx", "m.onnx")
    for sides in ("m.onnx", "source.pt"), ("source.pt", "m.onnx"):
        assert cli("diff", *sides, *GATE).rules == ([] if a is b else ["misplaced"] * 2)


def test_a_source_with_other_names_passes(cli):
    """The source's `v` is not the `v` of each layer."""
    exported = named(body=model(), v=nn.Linear(32, 32, False)).eval()
    names = {name: name.replace(".v.", ".value.").replace("body.", "") for name in exported.state_dict()}
    torch.save({names[name]: weight for name, weight in exported.state_dict().items()}, "source.pt")
    export(exported)
    assert cli("diff", "m.onnx", "source.pt", *GATE).code == 0


def test_the_advice_on_a_folded_batch_norm_cures(cli):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16))
    network(torch.randn(4, 3, 8, 8) * 3)
    export(network.eval(), (1, 3, 8, 8))
    torch.save(network.state_dict(), "source.pt")
    torch.save(fuse(copy.deepcopy(network)).state_dict(), "fused.pt")
    outcome = cli("diff", "m.onnx", "source.pt", *GATE)
    assert outcome.code == 1 and any("optimization.fuse" in note for note in outcome.report["notes"])
    assert cli("diff", "m.onnx", "fused.pt", *GATE).code == 0
