"""Codes are not values: what cannot be decoded for certain is scanned as stored, and no bound applies to it."""

import layouts
import ml_dtypes
import numpy as np
import pytest
from layouts import codes, quark_config, save, scales

FP8 = codes(-16, 17, (32, 128)).astype(ml_dtypes.float8_e4m3fn)
WORDS = codes(0, 2**31, (128, 128)).astype("i4")
POWERS = codes(118, 122, (32, 4)).astype("u1")
BYTES = codes(0, 256, (32, 128)).astype("u1")

# The names, types and shapes are those that each library writes for 128 inputs and 32 outputs.
UNDECODED = {
    "MLX": (
        {"weight": WORDS[:32, :16].astype("u4"), "scales": scales(32, 2), "biases": -scales(32, 2)},
        {"group_size": 64, "bits": 4},
    ),
    "MLX's MXFP4": (
        {"weight": WORDS[:32, :16].astype("u4"), "scales": POWERS},
        {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    ),
    "DeepSeek": ({"weight": FP8, "scale": scales(1, 1)}, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "3-bit GPTQ": (
        {"qweight": WORDS[:12, :32], "qzeros": WORDS[:1, :3], "scales": scales(1, 32)},
        {"quant_method": "gptq", "bits": 3},
    ),
    "AWQ GEMV": (
        {"qweight": WORDS[:32, :16], "qzeros": WORDS[:32, :1], "scales": scales(32, 8)},
        {"quant_method": "awq", "version": "gemv"},
    ),
    "MXFP6": ({"weight": BYTES[:, :96], "weight_scale": POWERS}, quark_config("fp6_e2m3", scale_format="e8m0")),
    "Quark's e5m3 scales": (
        {"weight": BYTES[:, :64], "weight_scale": POWERS // 2},
        quark_config("fp4", scale_format="e5m3"),
    ),
    "Quark's mx": ({"weight": BYTES[:, :64], "weight_scale": POWERS - 127}, quark_config("mx")),
    "Quark's signed AWQ": (
        {"qweight": WORDS[:, :4], "qzeros": 0 * WORDS[:1, :4], "scales": scales(1, 32)},
        {"quant_method": "awq", "version": "gemm", "zero_point": False, "pack_method": "reorder"},
    ),
}


def assert_not_understood(cli, parts, config):
    save("q", {name: np.ascontiguousarray(part) for name, part in parts.items()}, config)
    save("plain", {"weight": np.ones((32, 128), "f4")})
    scanned, name = cli("scan", "q", "--strict"), f"up.{next(iter(parts))}"
    assert (scanned.code, "decoded" in scanned.tensors[name]) == (0, False)
    assert any("measured as stored" in note and name in note for note in scanned.report["notes"])
    for line in [
        "scan q --assert absmax<1e30",
        "scan q --max-global-norm 1e30",
        "diff q q --atol 1",
        "diff q plain --max-rel-l2 100%",
    ]:
        assert cli(*line.split()).code == 2, line


@pytest.mark.parametrize("is_configured", [True, False])
@pytest.mark.parametrize("name", UNDECODED)
def test_a_layout_that_is_not_decoded(cli, name, is_configured):
    parts, config = UNDECODED[name]
    assert_not_understood(cli, parts, config if is_configured else None)


@pytest.mark.parametrize("layout", [layouts.gptqmodel_fp8, layouts.quark_int8, layouts.quark_int4])
def test_a_layout_that_only_its_configuration_tells_from_another(cli, layout):
    assert_not_understood(cli, layout()[0], None)


@pytest.mark.parametrize("layout", [layouts.fp8_rows, layouts.quark_mxfp4, layouts.awq])
def test_the_usual_layouts_under_those_names_need_no_configuration(cli, layout):
    parts, values, _ = layout()
    save("q", parts)
    assert cli("scan", "q").tensors[f"up.{next(iter(parts))}"]["max"] == values.max()


def test_scales_of_the_columns_are_not_taken_for_those_of_the_rows(cli):
    config = quark_config("fp8_e4m3", qscheme="per_channel", ch_axis=1)
    assert_not_understood(cli, {"weight": FP8[:, :32], "weight_scale": scales(32)}, config)


def test_signed_and_unsigned_codes_in_one_model(cli):
    parts, _, config = layouts.quark_int4()
    others = {"*down": quark_config("uint4")["global_quant_config"]}
    assert_not_understood(cli, parts, config | {"layer_quant_config": others})


def test_awq_in_another_order(cli):
    parts, _, config = layouts.awq()
    assert_not_understood(cli, parts, config | {"pack_method": "order"})


@pytest.mark.parametrize(("exponent", "is_decoded"), [(-31, False), (-30, True), (10, True), (11, False)])
def test_without_a_configuration_bytes_are_mx_scales_only_at_a_likely_size(cli, exponent, is_decoded):
    save("q", {"weight": BYTES[:, :64].copy(), "weight_scale": np.full((32, 4), 127 + exponent, "u1")})
    assert ("decoded" in cli("scan", "q").tensors["up.weight"]) == is_decoded


def test_a_part_that_is_read_whole_may_not_be_huge(cli):
    save("q", layouts.packed_int8()[0] | {"weight_g_idx": np.zeros(2**20 + 1, "u1")})
    assert "the size of up.weight_g_idx is 1,048,577, over the limit" in cli("scan", "q").said
