"""A file's parts and checksums belong to it."""

import json
import os
import shutil
from pathlib import Path

import cloudpickle
import gguf
import keras
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr

from tensorcheck.core.selection import Selection
from tensorcheck.inspection import scan
from tensorcheck.inspection.inputs import open_paths
from tensorcheck.policy import Policy
from tensorcheck.runtime import Runtime

GOOD, BAD = np.full((40, 40), 2, "f4"), np.float32([1, np.nan])


def flip(path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(GOOD.tobytes()) + 8] ^= 1
    Path(path).write_bytes(data)


def test_any_split_of_a_gguf_stands_for_all(cli):
    writer = gguf.GGUFWriter("m.gguf", "llama", split_max_tensors=1)
    for name, values in {"a": GOOD, "b": GOOD, "c": BAD}.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for path in ("m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "."):
        assert (cli("scan", path).code, cli("scan", path).totals["tensors"]) == (1, 3)
    os.rename("m-00003-of-00003.gguf", "renamed.gguf")
    assert cli("scan", "m-00001-of-00003.gguf").code == cli("scan", "renamed.gguf").code == 2


def test_a_checkpoint_is_verified_beyond_its_views_and_where_it_is_only_copied(cli):
    torch.save({"view": torch.tensor(GOOD)[20:, ::2], "other": torch.ones(3)}, "c.pt")
    assert cli("scan", "c.pt").code == 0
    flip("c.pt")
    assert "CRC-32" in cli("scan", "c.pt").said
    assert "CRC-32" in cli("clip", "c.pt", "--norm", 1, "--include", "other", "-o", "d.pt").said
    assert not os.path.exists("d.pt")


def test_a_checkpoint_may_have_no_checksums(cli):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.tensor(GOOD), "b": torch.ones(3)}, "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert cli("clip", "c.pt", "--norm", 1, "--include", "b", "-o", "d.pt").code == cli("scan", "d.pt").code == 0


@pytest.mark.filterwarnings("ignore")
def test_keras_and_distributed_checkpoints_are_verified(cli):
    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40)])
    model.weights[0].assign(GOOD)
    model.save("m.keras")
    dcp.save({"w": torch.tensor(GOOD)}, checkpoint_id="run", no_dist=True)
    assert cli("scan", ".", "--strict").code == 0
    flip("m.keras")
    flip("run/__0_0.distcp")
    assert "CRC-32" in cli("scan", "run").said
    assert "CRC-32" in cli("scan", "m.keras").said
    assert "CRC-32" in cli("cast", "m.keras", "--to", "fp16", "--include", "*/1", "-o", "n.keras").said


def test_many_expanded_views_are_refused(cli):
    torch.save([torch.ones(1).expand(2**15, 2**15) for _ in range(200)], "c.pt")
    assert f"is {200 * 2**30:,}, over the limit of {2**31:,}" in cli("scan", "c.pt").said


@pytest.fixture(params=["disk", "web"])
def place(request, web):
    return "" if request.param == "disk" else f"{web.url}/"


@pytest.fixture(params=[2, 3])
def group(request):
    group = zarr.open_group("s.zarr", mode="w", zarr_format=request.param)
    for name in ("a", "b"):
        group.create_array(name, data=GOOD, chunks=(20, 40))
    return group


@pytest.mark.filterwarnings("ignore")
def test_consolidated_metadata_is_neither_trusted_nor_ignored(cli, group, place):
    zarr.consolidate_metadata("s.zarr")
    assert cli("scan", f"{place}s.zarr", "--strict").code == 0
    group.create_array(".w", data=BAD)
    assert cli("scan", f"{place}s.zarr").code == 1
    shutil.rmtree("s.zarr/b")
    assert [error["tensor"] for error in cli("scan", f"{place}s.zarr").report["errors"]] == ["b"]


def test_an_empty_shard_is_an_error_and_an_absent_one_is_counted(cli, place):
    zarr.create_array("y.zarr", data=GOOD, chunks=(10, 40), shards=(20, 40))
    Path("y.zarr/c/0/0").write_bytes(b"")
    assert "c/0/0 is empty" in cli("scan", f"{place}y.zarr").said
    os.remove("y.zarr/c/0/0")
    assert "2 of 4 chunks absent" in cli("scan", f"{place}y.zarr").report["notes"][0]


def test_with_no_fill_value_a_lost_chunk_is_not_zeros(cli, place):
    zarr.create_array("y.zarr", data=GOOD, chunks=(20, 40), fill_value=None, zarr_format=2)
    os.remove("y.zarr/1.0")
    outcome = cli("scan", f"{place}y.zarr", "--strict")
    assert (outcome.code, outcome.tensors["y"]["unwritten"], outcome.tensors["y"]["zeros"]) == (1, 800, 0)


def test_all_else_in_a_store_has_a_fate(cli, group):
    np.save("s.zarr/stray.npy", BAD)
    assert [error["tensor"] for error in cli("scan", "s.zarr").report["errors"]] == ["stray.npy"]
    for name in {"zarr.json", ".zarray", ".zattrs"} & set(os.listdir("s.zarr/b")):
        os.remove(f"s.zarr/b/{name}")
    assert "lost its metadata" in cli("scan", "s.zarr").said
    assert "inside the input" in cli("scan", "s.zarr", "--report", "json:s.zarr/a/report").said


def test_a_store_that_changes_during_the_scan_is_an_error(group):
    with Runtime() as runtime:
        inputs = open_paths(["s.zarr"], Selection(), runtime.engine)
        group["a"][0] = 7
        assert "changed while" in scan(inputs, Policy(), runtime.engine).report.errors[0].message


def test_a_pickle_codec_is_refused(cli):
    os.mkdir("p.zarr")
    metadata = {"shape": [1], "chunks": [1], "dtype": "<f4", "fill_value": 0, "order": "C", "filters": None}
    Path("p.zarr/.zarray").write_text(json.dumps(metadata | {"zarr_format": 2, "compressor": {"id": "pickle"}}))
    Path("p.zarr/0").write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    assert "pickle" in cli("scan", "p.zarr").report["errors"][0]["message"]
    assert not os.path.exists("ran")


def test_deep_groups_are_refused(cli):
    zarr.open_group("d.zarr", mode="w").create_array("/".join("g" * 103), data=GOOD)
    assert "limit of 100" in cli("scan", "d.zarr").said


def test_a_folder_write_copies_a_store(cli):
    zarr.create_array("m/y.zarr", data=GOOD)
    np.save("m/w.npy", GOOD)
    assert cli("clip", "m", "--norm", 1, "-o", "out").code == 2
    outcome = cli("cast", "m", "--to", "fp16", "-o", "out")
    assert (outcome.code, outcome.report["findings"][0]["file"]) == (0, "m/y.zarr")
    np.testing.assert_array_equal(zarr.open_array("out/y.zarr")[:], GOOD)


def test_every_form_of_link_in_a_web_listing_is_followed(cli, web):
    os.makedirs("m/sub")
    names = ["a.npy", "it's.npy", "t:1.npy", "http_x", "sub/50% b"]
    for name in names:
        with open(f"m/{name}", "wb") as file:
            np.save(file, BAD)
    Path("m/empty").touch()
    links = ["./a.npy", "it&#39;s.npy", "./t:1.npy", "/m/http_x", "sub/", "empty", "../", "?C=N", "#top"]
    Path("m/index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    outcome = cli("scan", f"{web.url}/m/")
    assert (outcome.code, outcome.totals["nan"], len(outcome.report["findings"])) == (1, 5, 5)


def test_names_and_folders_on_the_web_are_those_on_disk(cli, web):
    zarr.open_group("s.zarr", mode="w").create_array("a b", data=GOOD)
    zarr.open_group("s.zarr").create_array(".cache", data=GOOD)
    totals = cli("diff", "s.zarr", f"{web.url}/s.zarr").totals
    assert (totals["tensors"], totals["elements"], totals["different"]) == (2, 3200, 0)
    for step in (1, 2):
        os.makedirs(f"run/checkpoint-{step}")
        np.save(f"run/checkpoint-{step}/w.npy", GOOD)
    assert cli("timeline", f"{web.url}/run/").code == 0
    Path("run/checkpoint-2/index.html").write_text("Welcome")
    assert "is no index" in cli("scan", f"{web.url}/run/").said


def test_an_array_in_a_function_that_was_pickled_by_value(cli):
    values = BAD
    Path("f.pkl").write_bytes(cloudpickle.dumps(lambda: values))
    assert cli("scan", "f.pkl").code == 1


def test_absent_chunks_inside_a_shard_are_counted(cli):
    array = zarr.create_array("s.zarr", shape=(10, 4), dtype="f4", chunks=(2, 4), shards=(4, 4))
    array[:2] = array[4:8] = 1
    outcome = cli("scan", "s.zarr", "--strict")
    assert outcome.code == 0 and "2 of 5 chunks absent" in outcome.report["notes"][0]


def test_a_web_server_is_not_asked_for_a_billion_chunks(cli, web):
    zarr.create_array("x.zarr", shape=(10**9,), chunks=(1,), dtype="f4")
    assert f"is {10**9:,}, over the limit of {10**8:,}" in cli("scan", f"{web.url}/x.zarr").said


def test_after_256_remote_files_a_name_like_text_is_trusted(cli, web):
    os.mkdir("m")
    np.save("m/a.npy", [1.0])
    for number in range(258):
        Path(f"m/{number}.txt").write_text("words")
    assert cli("scan", f"{web.url}/m/").report["notes"] == ["2 remote files taken for text or images by name alone"]
