import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorcheck as tc

B = np.float32([3, 4, 0])
A = np.float32([3, 4, 0.5])


def names(outcome):
    return [entry["name"] for entry in outcome.report["tensors"]]


def test_the_relative_l2_error_is_a_gate(cli):
    np.save("a.npy", A)
    np.save("b.npy", B)
    plain = cli("diff", "a.npy", "b.npy")
    [entry] = plain.report["tensors"]
    assert (entry["relative_l2"], entry["cosine"]) == pytest.approx((0.1, 5 / np.sqrt(25.25)))
    assert "--max-rel-l2 0.11" in plain.said
    assert [cli("diff", "a.npy", "b.npy", "--max-rel-l2", limit).code for limit in (0.11, 0.09)] == [0, 1]
    assert cli("diff", "a.npy", "b.npy", "--max-rel-l2", 0.11, "--atol", 0.1).code == 1
    assert [tc.diff(A, B, max_rel_l2=limit).ok for limit in (0.11, 0.09)] == [True, False]


@pytest.mark.parametrize(("a", "b"), [([1, np.nan], [1, 2.0]), ([1.0, 0], [0.0, 0])])
def test_no_limit_lets_through_a_nan_or_a_zeroed_reference(a, b):
    assert not tc.diff(a, b, max_rel_l2="1e9%").ok


def test_rename_common_and_sort(cli):
    np.savez("a.npz", **{"blk.1": B, "blk.0": A, "rope": A})
    np.savez("b.npz", **{"layers.0": B, "layers.1": B})
    renamed = ["--rename", r"blk\.(\d)", r"layers.\1", "--atol", 1]
    assert cli("diff", "a.npz", "b.npz", *renamed).code == 1
    for pair in (("a.npz", "b.npz"), ("b.npz", "a.npz")):
        assert cli("diff", *pair, *renamed, "--common").code == 0
    assert names(cli("diff", "a.npz", "b.npz", *renamed, "--common")) == ["layers.0", "layers.1"]
    assert names(cli("diff", "a.npz", "b.npz", *renamed, "--common", "--sort", "file")) == ["layers.1", "layers.0"]
    assert cli("diff", "a.npz", "b.npz", "--common").code == 2
    assert cli("diff", "a.npz", "b.npz", "--rename", "blk", r"\2").code == 2


def test_allow_excuses_only_what_both_sides_hold(cli):
    np.savez("a.npz", mask=[0, -np.inf])
    np.savez("b.npz", mask=[0, 1.0])
    flags = [[], ["--allow", "mask:nan"], ["--allow", "mask:-inf"]]
    assert [cli("diff", "a.npz", "a.npz", "--strict", *each).code for each in flags] == [1, 1, 0]
    assert cli("diff", "a.npz", "b.npz", "--allow", "mask:-inf").code == 1


@pytest.mark.parametrize(("head", "tied", "code"), [(B, True, 0), (A, True, 1), (B, False, 1)])
def test_a_tied_head_that_was_saved_once(cli, head, tied, code):
    for folder, extra in (("once", {}), ("twice", {"lm_head.weight": head})):
        Path(folder).mkdir()
        save_file({"model.embed_tokens.weight": B, "norm": A} | extra, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    assert [cli("diff", "once", "twice").code, cli("diff", "twice", "once").code] == [code, code]


def test_moved_row_boundaries(cli):
    for path, rows in (("a.h5", [[1, 2], [3]]), ("b.h5", [[1], [2, 3]])):
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("x", (2,), h5py.vlen_dtype("f8"))
            dataset[0], dataset[1] = rows
    assert "other lengths" in cli("diff", "a.h5", "b.h5").said


@pytest.mark.parametrize(
    ("a", "b", "error", "cosine"),
    [([-1e308] * 4, [1e308] * 4, 2, -1), ([np.nan, 2, 1], [1000, 1, 1], 0.5**0.5, 3 / 10**0.5)],
)
def test_the_error_is_over_all_finite_pairs(cli, a, b, error, cosine):
    np.save("a.npy", a)
    np.save("b.npy", np.array(b, float))
    outcome = cli("diff", "a.npy", "b.npy", "--max-rel-l2", 0.1)
    [entry] = outcome.report["tensors"]
    assert (outcome.code, entry["relative_l2"], entry["cosine"]) == pytest.approx((1, error, cosine))


@pytest.mark.parametrize(
    ("a", "flags", "headline"),
    [
        ([3, 4.0], [], "all values are equal"),
        ([3, 4.375], ["--max-rel-l2", 0.15], "worst relative L2 error 7.5%, limit 15%"),
        ([3, 4.375], ["--atol", 0.5], "worst error 0.375, within atol 0.5 and rtol 0"),
        ([3, 4 + 2**-10], [], "worst relative L2 error 0.0195%, from rounding"),
    ],
)
def test_a_pass_gives_the_worst_error_and_its_limit(text, a, flags, headline):
    np.savez("a.npz", w=a, same=[1.0])
    np.savez("b.npz", w=np.float16([3, 4]), same=[1.0])
    assert text("diff", "a.npz", "b.npz", *flags).out.splitlines()[0] == f"OK  {headline}"


@pytest.mark.parametrize(
    ("a", "b", "hint"),
    [
        (1.444, 1.0, "--atol 0.45 or --rtol 0.45 would pass"),
        (1.555, 1.0, "--atol 0.56 would pass"),
        (0.1 - 2e-13, 0.0, "--atol 0.1 would pass"),
    ],
)
def test_a_suggested_tolerance_is_rounded_up_and_not_too_loose(a, b, hint):
    assert [finding.hint for finding in tc.diff([a], [b]).findings] == [hint]


@pytest.mark.parametrize(
    ("prefix", "others", "is_suggested"), [("a.b.c.", 1, True), ("a.b.c.d.", 1, False), ("a.", 2, False)]
)
def test_a_prefix_is_suggested_if_it_is_short_and_pairs_half_of_the_names(prefix, others, is_suggested):
    a = {f"{prefix}w": B} | {f"x{number}": B for number in range(others)}
    b = {"w": B} | {f"y{number}": B for number in range(others)}
    assert any(f"--strip-prefix {prefix}" in note for note in tc.diff(a, b).notes) == is_suggested
