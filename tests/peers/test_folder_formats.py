import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

SAVE_ON_TWO_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(35.0).reshape(5, 7)
whole[4, 1] = whole[2, 6] = float("nan")
model = {name: distribute_tensor(whole, mesh, [Shard(axis)]) for axis, name in enumerate(["rows", "columns"])}
model["half"] = torch.ones(4).bfloat16()
state = {"model": model, "optimizer": {"step": torch.tensor(3.0)}, "loss": float("inf")}
checkpoint.save(state, checkpoint_id="saved")
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # Gloo's threads sometimes abort while Python shuts down.
"""


def test_a_checkpoint_saved_by_two_ranks(cli, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SAVE_ON_TWO_RANKS, rank, tmp_path / "meet"], env=environment)
        for rank in "01"
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    whole = np.arange(35, dtype="f4").reshape(5, 7)
    whole[4, 1] = whole[2, 6] = np.nan
    outcome = cli("scan", ".")
    for name in ("model.rows", "model.columns"):
        assert (outcome.tensors[name]["shape"], outcome.tensors[name]["first_nonfinite"]) == ([5, 7], [2, 6])
    assert (outcome.tensors["model.half"]["l2"], outcome.tensors["optimizer.step"]["role"]) == (2, "counter")
    assert outcome.report["findings"][0]["tensor"] == "loss"
    assert cli("run", "saved", "--print", "--allow", "*:nan", "-o", "merged.npz").code == 0
    np.testing.assert_array_equal(np.load("merged.npz")["model.columns"], whole)
    os.remove("saved/__1_0.distcp")
    assert "__1_0.distcp is missing" in cli("scan", "saved").said


@pytest.mark.parametrize("how", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (20, 20)}])
@pytest.mark.parametrize("fill", [0, 2, np.nan])
def test_absent_zarr_chunks_count_as_the_fill(cli, how, fill):
    group = zarr.open_group("a.zarr", zarr_format=how.get("zarr_format", 3))
    array = group.create_array(
        "g/x", shape=(10**6, 10**6), chunks=(10, 10), shards=how.get("shards"), dtype="f4", fill_value=fill
    )
    array[:10, :10] = 3
    group.create_array("scalar", shape=(), dtype="f8")[()] = 7
    outcome = cli("scan", "a.zarr")
    tensor, rest = outcome.tensors["g/x"], 10**12 - 100
    assert (outcome.tensors["scalar"]["max"], tensor["unwritten"]) == (7, 0)
    if np.isnan(fill):
        assert (outcome.code, tensor["nan"], tensor["first_nonfinite"]) == (1, rest, [0, 10])
    else:
        assert (outcome.report["findings"], tensor["l2"]) == ([], pytest.approx((900 + rest * fill**2) ** 0.5))


def test_zarr_is_compared_converted_and_never_passed_when_damaged(cli):
    values = np.zeros((6, 6))
    values[:3] = 1
    zarr.open_group("a.zarr").create_array("x", shape=(6, 6), dtype="f8", chunks=(3, 3))[...] = values
    assert cli("cast", "a.zarr", "--to", "fp32", "-o", "b.npy").code == cli("diff", "a.zarr", "b.npy").code == 0
    np.testing.assert_array_equal(np.load("b.npy"), values)
    for part in ("c/0/0", "zarr.json"):
        Path("a.zarr/x", part).write_text("junk")
        assert cli("scan", "a.zarr").report["errors"][0]["tensor"] == "x"
