import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch.distributed.checkpoint.filesystem import SerializationFormat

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


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (4, 4)}])
def test_zipped_zarr(cli, web, options):
    values = np.arange(64, dtype="f4").reshape(8, 8)
    values[5, 6] = np.nan
    zarr.create_array("d.zarr", name="g/x", data=values, chunks=(2, 2), compressors=None, **options)
    shutil.make_archive("inside", "zip", "d.zarr")
    shutil.make_archive("around", "zip", ".", "d.zarr")
    for path in ("inside.zip", "around.zip", f"{web.url}/inside.zip"):
        assert cli("scan", path).tensors == cli("scan", "d.zarr").tensors
    with zipfile.ZipFile("stored.zip", "w") as archive:
        for path in Path("d.zarr").rglob("*"):
            archive.write(path)
    Path("stored.zip").write_bytes(Path("stored.zip").read_bytes().replace(values[7, 7].tobytes(), bytes(4)))
    assert "CRC-32" in cli("scan", "stored.zip").said


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_zarr_of_bfloat16(cli, driver):
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": os.path.abspath("x.zarr")}}
    layout = tensorstore.ChunkLayout(chunk_shape=[2])
    array = tensorstore.open(spec, create=True, dtype="bfloat16", shape=[6], chunk_layout=layout, fill_value=3).result()
    array[:2] = [4, np.inf]
    found = cli("scan", "x.zarr").tensors["x"]
    assert (found["dtype"], found["posinf"], found["l2"]) == ("bfloat16", 1, pytest.approx(52**0.5))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"compressor": {"id": "rare"}}, "needs the codec rare"),
        ({"dtype": "|O", "filters": [{"id": "json2"}]}, "objects"),
    ],
)
def test_a_sound_zarr_that_is_not_read_says_why(cli, fields, said):
    zarr.create_array("x.zarr", shape=(2,), dtype="f4", zarr_format=2)
    metadata = Path("x.zarr/.zarray")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | fields))
    assert said in cli("scan", "x.zarr").said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["uncoordinated", "safetensors", "float4"])
def test_other_forms_of_distributed_checkpoint(cli, form):
    state = {"w": torch.tensor([[1, np.nan]]), "b": torch.ones(3), "step": 3}
    if form == "float4":
        state["q"] = torch.full((2, 2), 0x22, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    options = {"serialization_format": SerializationFormat.SAFETENSORS} if form == "safetensors" else {}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("c", **options), use_collectives=form != "uncoordinated")
    outcome = cli("scan", "c")
    assert (outcome.code, outcome.tensors["w"]["first_nonfinite"], len(outcome.report["findings"])) == (1, [0, 1], 1)
    assert outcome.totals["l2"] == pytest.approx(12**0.5 if form == "float4" else 2)


def test_a_chunk_under_a_key_that_no_reader_asks_for(cli):
    zarr.create_array("x.zarr", data=np.full((2, 2), np.nan), zarr_format=2, fill_value=0)
    os.renames("x.zarr/0.0", "x.zarr/0/0")
    assert "no place for the chunks 0/0" in cli("scan", "x.zarr").said
