"""--match values, the causes of failures, and the gate on rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import tensorcheck as tc

RANDOM = np.random.default_rng(0)
SHAPES = {"q.weight": (64, 48), "k.weight": (32, 48), "v.weight": (32, 48), "o.weight": (48, 48), "q.bias": (64,)}
LAYERS = range(3)


def weights(*shape):
    return RANDOM.normal(size=shape).astype("f4")


MODEL = {f"layers.{i}.{name}": weights(*shape) for i in LAYERS for name, shape in SHAPES.items()}
MODEL |= {f"layers.{i}.ln_{j}.weight": 1 + weights(48) / 30 for i in LAYERS for j in (1, 2)}
MODEL |= {"embed.weight": weights(100, 48), "conv.weight": weights(16, 9, 3, 3)}


def rotary(w, head=16):
    return w.reshape(-1, 2, head // 2, *w.shape[1:]).swapaxes(1, 2).reshape(w.shape)


def noisy(model):
    random = np.random.default_rng(1)
    return {name: w + (w.ndim > 1) * w.std() * random.normal(0, 0.1, w.shape).astype("f4") for name, w in model.items()}


def renamed(name):
    return name.replace("layers.", "h_").replace("ln_1", "pre").replace("ln_2", "post").replace(".", "/")


def export(kind="", change=lambda w: w):
    return {renamed(name): change(w) if kind in name else w for name, w in MODEL.items()}


def with_rotary(then=lambda w: w):
    return {name: then(rotary(w)) if "/q/" in name or "/k/" in name else w for name, w in export().items()}


def fused(axis=0):
    model = export()
    for i in LAYERS:
        q, k, v = (model.pop(f"h_{i}/{name}/weight") for name in "qkv")
        joined = np.concatenate([rotary(q), rotary(k), v])
        model[f"h_{i}/qkv/weight"] = joined.T if axis else joined
    return model


def stacked(order=LAYERS):
    kinds = {name.split(".", 2)[2] for name in MODEL if name.startswith("layers")}
    model = {f"all/{kind}": np.stack([MODEL[f"layers.{i}.{kind}"].T for i in order]) for kind in kinds}
    return model | {"e": MODEL["embed.weight"], "c": MODEL["conv.weight"]}


EXPORTS = {
    "renamed": (export(), []),
    "transposed": (export("o.weight", np.transpose), ["transposed"]),
    "heads": (export("q.weight", lambda w: w.T.reshape(48, 4, 16)), ["reshaped", "transposed"]),
    "flat": (export("k.weight", np.ravel), ["reshaped"]),
    "other rows": (export("k.weight", lambda w: w.reshape(16, 96)), ["reshaped"]),
    "rotary": (with_rotary(), ["rotary"]),
    "rotary, transposed": (with_rotary(np.transpose), ["rotary", "transposed"]),
    "padded": (export("embed", lambda w: np.pad(w, [(0, 28), (0, 0)])), ["padded"]),
    "plus one": (export("ln_", lambda w: w + 1), ["offset"]),
    "kernel": (export("conv", lambda w: w.transpose(2, 3, 1, 0)), ["transposed"]),
    "fused": (fused(), ["part", "rotary"]),
    "fused, transposed": (fused(1), ["part", "rotary", "transposed"]),
    "stacked": (stacked(), ["part", "reshaped", "transposed"]),
    "serial names": ({f"onnx::MatMul_{900 - 7 * i}": w.T for i, w in enumerate(MODEL.values())}, ["transposed"]),
    "tied": (export() | {"head": MODEL["embed.weight"].T}, ["transposed"]),
}


def by_values(a, b=MODEL, **flags):
    return tc.diff(a, b, match="values", **flags).to_dict()


def causes(report):
    return {each["name"]: each["cause"] for each in report["tensors"] if "cause" in each}


@pytest.mark.parametrize(("model", "layouts"), EXPORTS.values(), ids=EXPORTS)
def test_a_right_export_passes_either_way(model, layouts):
    quantized = model if "padded" in layouts or "all/q.bias" in model else noisy(model)
    for report in by_values(model), by_values(MODEL, model), by_values(quantized, max_rel_l2="15%"):
        assert (report["findings"], report["totals"]["share_compared"]) == ([], 1)
        assert sorted({step for each in report["tensors"] for step in each["matched"]["by"]}) == layouts


def test_a_new_model_whose_norms_and_biases_are_all_alike():
    model = {name: w if w.ndim > 1 else np.full_like(w, "ln" in name) for name, w in MODEL.items()}
    assert by_values({renamed(name): w for name, w in reversed(model.items())}, model)["status"] == "ok"
    assert (
        by_values({renamed(name): w for name, w in model.items() if "2.ln_2" not in name}, model)["status"] == "failed"
    )


def with_lines(w, index, values):
    w = w.copy()
    w[index] = values
    return w


Q, OUT, K, V = (f"layers.1.{name}.weight" for name in "qokv")
FAULTS = {
    "transposed": (OUT, np.transpose, "transposed", "it is transposed"),
    "transposed, in another shape": (K, np.transpose, "transposed", "it is transposed"),
    "rotary": (Q, rotary, "rotary", "in heads of 16"),
    "scaled": (Q, lambda w: 8 * w, "scaled", "times the reference"),
    "another tensor": (K, lambda w: MODEL[V], "other-tensor", f"holds the values of {V}"),
    "another layer": (K, lambda w: MODEL["layers.2.k.weight"], "other-tensor", "layers.2.k.weight"),
    "another norm": ("layers.1.ln_1.weight", lambda w: MODEL["layers.0.ln_1.weight"], "other-tensor", "layers.0.ln_1"),
    "plus one": ("layers.1.ln_1.weight", lambda w: w + 1, "offset", "stored plus one"),
    "zeroed": (Q, np.zeros_like, "zeroed", "all its values are zero"),
    "zeroed, with no family": ("embed.weight", np.zeros_like, "zeroed", "all its values are zero"),
    "zero rows": ("embed.weight", lambda w: with_lines(w, slice(97, None), 0), "wrong-rows", "rows 97 to 99 are zero"),
    "a wrong column": (Q, lambda w: with_lines(w, np.s_[:, 5], 2 * w[:, 5]), "wrong-rows", "column 5 is wrong"),
    "shuffled": (Q, lambda w: w[::-1], "shuffled", "in another order"),
}


@pytest.mark.parametrize(("name", "change", "cause", "said"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("way", ["exact", "quantized", "by values"])
def test_the_cause(name, change, cause, said, way):
    model = MODEL if way == "exact" else noisy(MODEL)
    model = model | {name: change(model[name])}
    if way == "by values":
        report, name = by_values({renamed(key): w for key, w in model.items()}, max_rel_l2=0.15), renamed(name)
    else:
        report = tc.diff(model, MODEL, max_rel_l2=0.15 if way == "quantized" else None).to_dict()
    assert report["status"] == "failed" and causes(report) == {name: cause}
    assert said in report["findings"][0]["message"]


def swapped(model, a, b):
    return model | {a: model[b], b: model[a]}


WRONG_EXPORTS = {
    "two layers swapped": swapped(export(), "h_0/o/weight", "h_2/o/weight"),
    "all layers shifted": {
        name.replace("h_2", "h_3").replace("h_1", "h_2").replace("h_0", "h_1"): w for name, w in export().items()
    },
    "two norms of a layer swapped": swapped(export(), "h_1/pre/weight", "h_1/post/weight"),
    "one layer not interleaved": with_rotary() | {"h_0/q/weight": MODEL["layers.0.q.weight"]},
    "one layer not transposed": export("k.weight", np.transpose) | {"h_2/k/weight": MODEL["layers.2.k.weight"]},
    "one layer fused in another order": fused() | {"h_1/qkv/weight": np.roll(fused()["h_1/qkv/weight"], 32, 0)},
    "a part zeroed": fused() | {"h_1/qkv/weight": with_lines(fused()["h_1/qkv/weight"], slice(96, None), 0)},
    "stacked in another order": stacked([0, 2, 1]),
    "padded with small values": export("embed", lambda w: np.pad(w, [(0, 2), (0, 0)], constant_values=1e-3)),
    "cut short": export("embed", lambda w: w[:-1]),
    "a layer too many": export() | {"h_3/o/weight": MODEL["layers.2.o.weight"]},
    "a tied copy zeroed": export() | {"head": np.zeros((48, 100), "f4")},
    "keys in the heads of the queries": with_rotary()
    | {f"h_{i}/k/weight": rotary(MODEL[f"layers.{i}.k.weight"], 8) for i in LAYERS},
    "biases not interleaved": with_rotary() | {f"h_{i}/q/bias": MODEL[f"layers.{i}.q.bias"] for i in LAYERS},
    "biases plus one": export("bias", lambda w: w + 1),
    "reshaped for a transpose": export("k.weight", lambda w: w.reshape(48, 32)),
    "one serial name not transposed": {
        f"m_{i}": w if name == OUT else w.T for i, (name, w) in enumerate(MODEL.items())
    },
    "a name on both sides": swapped(MODEL, K, V),
}


@pytest.mark.parametrize("model", WRONG_EXPORTS.values(), ids=WRONG_EXPORTS)
def test_a_wrong_export_fails_either_way(model):
    assert [by_values(*sides, max_rel_l2=0.15)["status"] for sides in [(model, MODEL), (MODEL, model)]] == [
        "failed"
    ] * 2


def test_experts_keep_their_numbers():
    model = {f"layers.{i}.experts.{j}.w": weights(16, 24) for i in range(2) for j in range(3)}
    for order, status in ((0, 1, 2), "ok"), ((0, 2, 1), "failed"):
        other = {f"blk.{i}.ffn.{j}.w": model[f"layers.{i}.experts.{order[j]}.w"] for i in range(2) for j in range(3)}
        assert by_values(other, model)["status"] == status


def test_a_tensor_of_many_blocks():
    w = weights(2200, 1024)
    report = by_values({"x": np.pad(rotary(w, 200), [(0, 8), (0, 0)]).T, "y": w[0]}, {"w": w, "z": w[0]})
    assert report["status"] == "ok" and report["totals"]["relative_l2"] == 0


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30, 1e200])
def test_the_gate_on_rows_at_any_scale(scale):
    kind = "f8" if scale > 1e38 else "f4"
    b = with_lines(weights(300, 64), 7, 1e-4)
    a = b + weights(300, 64) / 10
    for own, is_ok in (a, True), (with_lines(a, 77, 0), False):
        assert tc.diff(own.astype(kind) * scale, b.astype(kind) * scale, max_rel_l2=0.15).ok == is_ok


def test_coarse_codes_may_round_small_columns_to_zero():
    b = weights(200, 64) * np.where(np.arange(64) < 12, 50, 0.5).astype("f4")
    step = np.abs(b).max() / 40
    assert not np.round(b[:, 20] / step).any() and tc.diff(np.round(b / step) * step, b, max_rel_l2=0.15).ok


def test_one_row_in_a_stack_of_experts():
    b = weights(16, 40, 64)
    report = tc.diff(with_lines(b, (3, 9), 0), b, max_rel_l2=0.15)
    assert "row [3, 9] is zero" in report.to_dict()["findings"][0]["message"]


def test_the_limit(cli):
    np.save("a.npy", np.arange(1, 513)), np.save("b.npy", np.arange(512))
    np.save("c.npy", np.arange(512) * 1.1), np.save("d.npy", np.arange(512.0))
    assert cli("diff", "a.npy", "b.npy", "--max-rel-l2=15%").code == 1
    assert [cli("diff", "c.npy", "d.npy", f"--max-rel-l2={each}").code for each in ("15%", "9%", "15")] == [0, 1, 2]
    Path("tensorcheck.toml").write_text('[diff]\nmax-rel-l2 = "11%"\nmatch = "values"')
    assert cli("diff", "c.npy", "d.npy").report["tensors"][0]["matched"] == {"name": "c", "by": []}


def test_the_totals():
    a, b = {"w": np.float16([3, 4]), "u": np.float16([1] * 6)}, {"w": np.float32([3, 4]), "u": np.float32([2] * 6)}
    totals = tc.diff(a | {"x": np.ones(2)}, b | {"y": np.ones(9)}, common=True).to_dict()["totals"]
    assert (totals["share_compared"], totals["bits_per_weight"]) == (0.8, [16, 32])
    assert totals["relative_l2"] == pytest.approx(6**0.5 / 7)
    assert tc.diff(b | {"x": np.ones(9)}, b | {"y": np.ones(9)}, common=True).to_dict()["status"] == "error"


def test_the_report_suggests_the_flag():
    assert "--match values" in str(tc.diff(EXPORTS["serial names"][0], MODEL).to_dict()["notes"])


CONFIG = {"rope": {"theta": 1e4}, "eos_token_id": 2, "use_cache": True, "quantization_config": {"bits": 4}}


@pytest.mark.parametrize(
    ("change", "code", "rules"),
    [
        ({"rope": {"theta": 5e5}}, 1, ["setting"]),
        ({"rope": {"theta": 10000}, "more": 1, "quantization_config": {"bits": 8}}, 0, []),
        ({"eos_token_id": 3, "use_cache": False}, 0, ["other-setting"] * 2),
    ],
)
def test_settings(cli, change, code, rules):
    for folder, config in ("a", CONFIG | change), ("b", CONFIG):
        Path(folder).mkdir(), np.savez(f"{folder}/w.npz", w=np.ones(3))
        Path(folder, "config.json").write_text(json.dumps(config))
    outcome = cli("diff", "a", "b", "--max-rel-l2=15%", "--atol=1e9")
    assert (outcome.code, [each["rule"] for each in outcome.report["findings"]]) == (code, rules)
    assert (
        cli("diff", "a", "b", "--exclude=rope.*").code == cli("diff", "a", "b", "--exclude-file=config.json").code == 0
    )
    for text, codes in (
        ('{"eps": NaN}', [1, 1]),
        ('{"eps": {"__float__": "NaN"}}', [1, 1]),
        ('{"x": Infinity}', [0, 0]),
        ("{", [0, 2]),
    ):
        Path("a/config.json").write_text(text)
        assert [cli("scan", "a").code, cli("diff", "a", "b").code] == codes


def test_indices_that_are_off_by_one():
    assert by_values({"a": np.arange(1, 65)}, {"b": np.arange(64)})["status"] == "failed"


def test_layouts_that_the_names_put_in_doubt():
    only_queries = with_rotary() | {f"h_{i}/k/weight": MODEL[f"layers.{i}.k.weight"] for i in LAYERS}
    for model in only_queries, export("ln_1", lambda w: w + 1):
        assert [each["rule"] for each in by_values(model)["findings"]] == ["odd-layout"]


def test_a_sequential_counts_its_activations():
    layers = [weights(4, 4), weights(4, 4), weights(3, 4)]
    model = {f"{2 * i}.weight": w for i, w in enumerate(layers)}
    for order, status in ((0, 1, 2), "ok"), ((1, 0, 2), "failed"):
        assert by_values({f"Dense_{i}/kernel": layers[at].T for i, at in enumerate(order)}, model)["status"] == status


def test_many_harmless_settings_hide_no_other(cli):
    for folder, token, theta in ("a", 1, 1e4), ("b", 2, 5e5):
        Path(folder).mkdir(), np.savez(f"{folder}/w.npz", w=np.ones(3))
        Path(folder, "config.json").write_text(json.dumps({"suppress_tokens": [token] * 150, "rope_theta": theta}))
    outcome = cli("diff", "a", "b")
    assert (outcome.code, outcome.rules.count("setting")) == (1, 1)


def test_the_headline_names_the_layouts(text):
    np.savez("a.npz", **with_rotary()), np.savez("b.npz", **MODEL)
    assert text("diff", "a.npz", "b.npz", "--match=values").out.splitlines()[0].endswith("; layout: rotary")
