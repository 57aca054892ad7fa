"""Whatever holds numbers is checked or named."""

import array
import gzip
import io
import json
import os
import pickle
import random
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from junitparser import JUnitXml
from safetensors.numpy import save

from tensorcheck.core import limits

GOOD, BAD = np.float32([1, 2, 3]), np.float32([1, np.nan, 3])
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def saved(function, *arguments, **keywords):
    file = io.BytesIO()
    function(file, *arguments, **keywords)
    return file.getvalue()


def zipped(**members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name.replace("_", "."), content)

    return saved(write)


def tarred(**members):
    def write(file):
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))

    return saved(write)


def hdf5(values, **keywords):
    def write(target):
        with h5py.File(target, "w", **keywords) as file:
            file["group/x"] = values

    return saved(write)


READ = {
    "npy": lambda x: saved(np.save, x),
    "npz": lambda x: saved(np.savez_compressed, a=GOOD, b=x),
    "safetensors": lambda x: save({"a": GOOD, "b": x}),
    "hdf5": hdf5,
    "hdf5 after text": lambda x: b"notes " * 80 + hdf5(x, userblock_size=1024)[480:].replace(b"\0", b" ", 32),
    "tuple in protocol 0": lambda x: pickle.dumps((3, x), 0),
    "array in a pickle": lambda x: pickle.dumps([array.array("f", x)]),
    **{f"pickle {n}": lambda x, n=n: pickle.dumps({"layer": {"w": x}}, n) for n in range(6)},
}
NAMED_ONLY = {
    "raw": lambda x: np.tile(x, 100).tobytes(),
    "gzip": lambda x: gzip.compress(saved(np.save, x)),
    "zip": lambda x: zipped(w_safetensors=save({"b": x})),
    "member of an npz": lambda x: zipped(a_npy=saved(np.save, GOOD), w=save({"b": x})),
    "bytes in a pickle": lambda x: pickle.dumps({"a": GOOD, "blob": saved(np.save, x)}),
}


@pytest.fixture
def folder():
    os.mkdir("m")
    np.save("m/good.npy", GOOD)
    return Path("m")


@pytest.mark.parametrize("kind", READ)
@pytest.mark.parametrize("name", ["best.model", "cat.png", ".hidden", ".old/checkpoint_100"])
def test_a_file_is_recognised_whatever_its_name(cli, folder, kind, name):
    (folder / ".old").mkdir()
    (folder / name).write_bytes(READ[kind](BAD))
    outcome = cli("scan", folder)
    assert (outcome.code, outcome.totals["nan"]) == (1, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model", b"\x1c\0\0\0TFL3" + bytes(64)),
        ("table", b"Obj\x01" + bytes(64)),
        ("model.engine", b"anything"),
        ("best.model", b""),
        ("params.pkl", b""),
        ("params.pkl", b"<html>Not found</html>"),
        ("params.pkl", b"words"),
        ("field.npy.gz", gzip.compress(saved(np.save, GOOD))),
        ("renamed.txt.gz", gzip.compress(saved(np.save, GOOD))),
        ("run.tar.gz", tarred(log=b"words", w=saved(np.save, GOOD))),
        ("old.hdf", b"\x0e\x03\x13\x01" + bytes(200)),
        ("best.model", b"version https://git-lfs.github.com/spec/v1\n"),
        ("forest.pkl", b"\x80\2cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81" + bytes(40)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers_that_are_not_read_are_an_error_in_every_output(cli, text, folder, name, content):
    (folder / name).write_bytes(content)
    outcome = cli("scan", folder)
    assert (outcome.code, [each["file"] for each in outcome.report["errors"]]) == (2, [f"m/{name}"])
    assert f"--exclude-file m/{name}" in outcome.said
    assert name in text("scan", folder, "--format", "markdown").out
    assert text("scan", folder, "--format", "github").out.startswith(f"::error file=m/{name}")
    assert JUnitXml.fromstring(text("scan", folder, "--format", "junit").out.encode()).errors == 1
    assert (cli("scan", folder, "--exclude-file", f"m/{name}").code, cli("scan", folder / name).code) == (0, 2)


def test_unknown_binary_data_is_a_guess(cli, text, folder):
    (folder / "blob").write_bytes(bytes(range(256)))
    outcome = cli("scan", folder)
    assert (outcome.code, outcome.rules, outcome.report["coverage"]["unknown"]) == (0, ["unknown-data"], 1)
    assert "1 not checked (blob)" in text("scan", folder).out.splitlines()[0]
    assert JUnitXml.fromstring(text("scan", folder, "--format", "junit").out.encode()).skipped == 1
    assert cli("scan", folder, "--strict").code == 1


def test_what_holds_no_numbers_stays_quiet(cli, folder):
    quiet = {
        "README": "naïve words\n".encode("cp1252"),
        "about.md": b"GGUF files of our model",
        "todo": b"MATLAB scripts, and PAR1",
        "notes": "words".encode("utf-16"),
        "picture": PNG,
        "spiece.model": b"\n\x0e\n\x05<pad>\x15\0\0\0\0\x18\x03",
        "vocab.pkl": pickle.dumps({"the": 0}),
        "words.txt.gz": gzip.compress(b"the"),
        "code.tar.gz": tarred(LICENSE=b"words", logo=PNG),
        "stdout.3.gz": gzip.compress(b"step 3"),
        "pictures.zip": zipped(a_png=PNG),
        "._good.npy": b"\0\5\x16\7" + bytes(60),
        "_SUCCESS": b"",
        ".git/objects/pack": saved(np.save, BAD),
    }
    for name, content in quiet.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    os.symlink("/gone/debug.log", folder / "debug.log")
    os.mkfifo(folder / "pipe")
    outcome = cli("scan", folder, "--strict")
    assert outcome.code == 0
    assert outcome.report["coverage"] == {
        "checked": 1,
        "left_out": 1,
        "no_numbers": 15,
        "unknown": 0,
        "not_read": 0,
        "failed": 0,
    }
    assert "m/.git" in outcome.report["notes"][0]


def test_a_dangling_link_is_named(cli, folder):
    os.symlink("unmounted", folder / "checkpoint-2")
    outcome = cli("scan", folder)
    assert outcome.code == 2 and "unmounted" in outcome.said


def test_a_cut_archive_fails_under_any_name(cli, folder):
    (folder / "latest").write_bytes(saved(np.savez, a=GOOD)[:-30])
    assert "truncated" in cli("scan", folder).report["errors"][0]["message"]


def test_a_file_of_empty_tensors_fails(cli):
    np.savez("a.npz", a=np.empty(0), b=np.empty((0, 3)))
    outcome = cli("scan", "a.npz")
    assert (outcome.code, outcome.rules) == (1, ["no-data"])


def test_a_cast_copies_what_it_cannot_change_and_a_clip_refuses(cli, folder):
    kept = {"params.pkl": READ["pickle 4"](GOOD * 100), "state": saved(np.save, {"w": GOOD}), "x.tflite": b"12"}
    for name, content in kept.items():
        (folder / name).write_bytes(content)
    outcome = cli("clip", folder, "--global-norm", 1, "-o", "out")
    assert (outcome.code, os.path.exists("out")) == (2, False)
    assert cli("clip", folder, "--global-norm", 1).code == 2
    excluding = [word for name in kept for word in ("--exclude-file", name)]
    assert cli("clip", folder, "--global-norm", 1, "-o", "clipped", *excluding).code == 0
    np.testing.assert_allclose(np.load("clipped/good.npy"), GOOD / 14**0.5, rtol=1e-6)

    outcome = cli("cast", folder, "--to", "fp16", "-o", "out")
    assert (outcome.code, sorted(each["file"][2:] for each in outcome.report["findings"])) == (0, sorted(kept))
    assert {name: Path("out", name).read_bytes() for name in kept} == kept
    assert np.load("out/good.npy").dtype == np.float16


def test_deep_folders_are_refused(cli, folder):
    os.makedirs("m/" + "d/" * (limits.NESTING + 2))
    assert "limit of 100" in cli("scan", folder).said


def test_limits_count_many_small_things(cli, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 10_000)
    Path("a.pkl").write_bytes(pickle.dumps([f"{number:0100}" for number in range(200)]))
    assert "over the limit" in cli("scan", "a.pkl").said
    Path("a.npy").write_bytes(saved(np.save, GOOD[:0]) * (limits.TENSORS + 1))
    assert "the number of arrays is 1,000,001" in cli("scan", "a.npy").said


@pytest.mark.parametrize("seed", range(150))
def test_one_nan_anywhere_in_a_tree_is_never_a_silent_ok(cli, seed):
    rng = random.Random(seed)
    kinds, paths = READ | NAMED_ONLY, []
    for number in range(count := rng.randint(2, 6)):
        folders = rng.choices(["run", "checkpoint-5", ".stash", "a b", "x.npy", "données"], k=rng.randint(0, 3))
        name = rng.choice(["w{}", "w{}.model", ".w{}", "it's {}.tar", "{}.pkl", "w{}.npy", "W{}.H5", "w{}.dat"])
        paths.append(Path("tree", *folders, name.format(number)))
    culprit = paths[rng.randrange(count)]
    for path in paths:
        kind = rng.choice(list(kinds if path == culprit else READ))
        path.parent.mkdir(parents=True, exist_ok=True)
        target = Path(f"blob{path.name}") if rng.random() < 0.2 else path
        target.write_bytes(kinds[kind](BAD if path == culprit else GOOD))
        if target != path:
            path.symlink_to(target.resolve())
    report = cli("scan", "tree").report
    assert {each["file"] for each in report["findings"] + report["errors"]} == {str(culprit)}, json.dumps(report)
    assert report["status"] != "ok" or report["findings"][0]["rule"] == "unknown-data"


def test_archives_end_to_end_are_refused(cli):
    Path("two.npz").write_bytes(saved(np.savez, a=BAD) + saved(np.savez, b=GOOD))
    assert "several archives" in cli("scan", "two.npz").said


def test_a_dry_check_reads_what_a_write_could_not_change(cli, folder):
    (folder / "a.pkl").write_bytes(READ["pickle 4"](BAD))
    assert cli("run", folder, "--check-numerics").code == 1


def test_a_raw_part_is_not_called_unread(cli, folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=GOOD, external=[(os.path.abspath("m/raw.dat"), 0, 12)])
    assert cli("scan", folder, "--strict").code == 0


def test_a_timeline_scans_a_checkpoint_that_it_cannot_place(cli):
    for name in ("step1", "step2", "ema"):
        np.save(name, GOOD)
    assert cli("timeline", ".", "--strict").code == 0
    np.save("ema", BAD)
    outcome = cli("timeline", ".")
    assert (outcome.code, [each["file"] for each in outcome.report["findings"]]) == (1, ["ema.npy"])
