import io
import os
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import h5py
import numpy as np
import pytest
import s3fs
import torch
import zarr
from moto.server import ThreadedMotoServer
from safetensors.numpy import save_file

from tensorcheck.storage.remote import store

VALUES = np.random.default_rng(0).standard_normal((3000, 1000), np.float32)
VALUES[2999] = np.nan


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(store, "time", type("Clock", (), {"sleep": staticmethod(lambda _: None)}))


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "EC2_METADATA_DISABLED": "true",
        }
        settings |= {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        system = s3fs.S3FileSystem()
        system.mkdir("bucket")
        yield system
    server.stop()


def write_every_format():
    os.mkdir("d")
    np.save("d/a.npy", VALUES)
    np.savez_compressed("d/b.npz", w=VALUES[2900:])
    save_file({"w": VALUES[2900:]}, "d/c.safetensors")
    torch.save({"w": torch.from_numpy(VALUES[2900:].copy())}, "d/d.pt")
    with h5py.File("d/e.h5", "w") as file:
        file["plain"] = VALUES[2900:]
        file.create_dataset("gzip", data=VALUES[2900:], compression="gzip", chunks=(30, 1000))


def test_every_format_over_http_equals_the_local_scan(cli, web):
    write_every_format()
    assert cli("scan", f"{web.url}/d/").out.replace(f"{web.url}/", "") == cli("scan", "d").out
    assert cli("diff", f"{web.url}/d/a.npy", "d/a.npy").code == 0
    assert cli("cast", f"{web.url}/d/d.pt", "--to", "fp16", "--allow", "*:nan").code == 0
    zarr.save("z.zarr", VALUES[2900:])
    assert cli("scan", f"{web.url}/z.zarr").totals["nan"] == 1000


def test_every_format_in_a_bucket_equals_the_local_scan(cli, bucket):
    write_every_format()
    zarr.create_array("d/f.zarr", shape=(9, 9), chunks=(3, 3), dtype="f4", fill_value=np.nan)[:3] = 1
    bucket.put("d", "bucket/d", recursive=True)
    assert cli("scan", "s3://bucket/d").out.replace("s3://bucket/", "") == cli("scan", "d").out
    assert cli("scan", "s3://bucket/absent").code == 2


def test_a_prefix_of_more_objects_than_one_listing_holds(cli, bucket):
    def saved(value):
        np.save(file := io.BytesIO(), [value])
        return file.getvalue()

    bucket.pipe({f"bucket/many/{number:04}.npy": saved(np.nan if number == 1009 else 1.0) for number in range(1010)})
    totals = cli("scan", "s3://bucket/many/").totals
    assert (totals["tensors"], totals["nan"]) == (1010, 1)


def test_a_timeline_in_a_bucket_and_an_object_that_changes(cli, bucket, monkeypatch):
    for step, value in ((200, 1.0), (1000, np.nan)):
        np.save("a.npy", [value])
        bucket.put("a.npy", f"bucket/run/step_{step}/w.npy")
    assert cli("timeline", "s3://bucket/run").report["timeline"]["last_clean"] == "s3://bucket/run/step_200"
    monkeypatch.setattr(store.RemoteStore, "forget", lambda _: bucket.put("a.npy", "bucket/run/step_200/w.npy"))
    assert "changed" in cli("scan", "s3://bucket/run/step_200/w.npy").said


def test_only_the_bytes_needed_in_few_requests(cli, web):
    save_file({"big": VALUES} | {f"small.{number}": VALUES[number] for number in range(200)}, "a.safetensors")
    assert cli("scan", f"{web.url}/a.safetensors", "--include", "small.*").totals["tensors"] == 200
    assert len(web.requests) < 8
    assert sum(last - first for first, last in web.requests) < 1_000_000


def short_read(handler, wanted):
    return wanted[0] > 1 << 20 and handler.send_range(Path("a.npy").read_bytes(), wanted[0], wanted[1] + 1, sent=100)


def replaced(handler, wanted):
    return wanted[0] > 1 << 20 and handler.send_range(bytes(os.path.getsize("a.npy")), wanted[0], wanted[1] + 1)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (short_read, "fewer bytes"),
        (replaced, "changed"),
        (lambda handler, _: SimpleHTTPRequestHandler.do_GET(handler) or True, "ignores Range"),
        (lambda handler, _: handler.send_error(403) or True, "denied"),
        (lambda handler, _: handler.send_error(503) or True, "gave up after 4"),
    ],
)
def test_a_faulty_server_is_never_a_pass_and_secrets_stay_secret(cli, text, web, fault, said):
    np.save("a.npy", VALUES[:-1])
    web.fault = fault
    url = f"{web.url.replace('//', '//me:hunter2@')}/a.npy?Signature=hunter2"
    outcome = cli("scan", url)
    assert (outcome.code, len(web.requests) < 12) == (2, True)
    assert said in outcome.said
    assert "hunter2" not in str(
        [outcome, text("diff", url, "a.npy"), text("timeline", url), text("clip", url, "--norm", 1, "--in-place")]
    )


def test_a_passing_fault_is_retried(cli, web):
    np.save("a.npy", VALUES)
    web.fault = lambda handler, wanted: (
        web.requests.count(wanted) == 1 and (short_read(handler, wanted) or handler.send_error(500) or True)
    )
    assert cli("scan", f"{web.url}/a.npy").tensors == cli("scan", "a.npy").tensors
