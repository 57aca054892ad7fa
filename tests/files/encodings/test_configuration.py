"""A config.json that cannot be read may have said anything, so it is not the same as none."""

import os
from pathlib import Path

import layouts
import numpy as np
import pytest
from layouts import NORM, save
from safetensors.numpy import save_file

MODEL, CONFIG = "q/model.safetensors", Path("q/config.json")
HARMS = {
    "cut short": lambda: CONFIG.write_text('{"quantization_config": {'),
    "no object": lambda: CONFIG.write_text("[]"),
    "a dangling link": lambda: CONFIG.symlink_to("gone"),
    "not a file": CONFIG.mkdir,
    "the quantizer's own file": lambda: Path("q/quantize_config.json").write_text(""),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("layout", [layouts.fp8_rows, layouts.gptq])
def test_a_weight_that_depends_on_it_is_not_checked(cli, layout, harm):
    parts, _, _ = layout()
    save("q", parts)
    os.remove(CONFIG)
    assert cli("scan", MODEL).code == 0
    HARMS[harm]()
    outcome, name = cli("scan", MODEL), f"up.{next(iter(parts))}"
    assert (outcome.code, [error["tensor"] for error in outcome.report["errors"]]) == (2, [name])
    assert "config.json beside it" in outcome.said
    assert cli("scan", MODEL, "--exclude", name).code == 0


def test_a_plain_model_does_not_depend_on_it(cli):
    save("q", {"weight": np.ones((4, 1), "f4"), "layer_scale": NORM, "k_scale": NORM[:1], "ids": np.arange(4)})
    HARMS["cut short"]()
    outcome = cli("scan", "q", "--strict")
    assert (outcome.code, outcome.tensors["up.k_scale"]["role"]) == (0, "data")


def test_a_layout_that_describes_itself_needs_it_only_for_gpt2_or_to_be_written(cli):
    parts, values, _ = layouts.bitsandbytes_int8()
    save("q", parts)
    HARMS["cut short"]()
    assert cli("scan", "q").tensors["up.weight"]["max"] == values.max()
    assert "config.json" in cli("cast", "q", "--decode", "--to", "fp32", "-o", "out").said
    save_file({f"h.c_fc.{name}": part for name, part in parts.items()}, MODEL)
    assert cli("scan", "q").code == 2


def test_a_diff_that_must_know_whether_the_head_is_tied(cli):
    save("q", {"wte.weight": NORM})
    save("both", {"wte.weight": NORM, "lm_head.weight": NORM})
    assert cli("diff", "q", "both").code == 0
    HARMS["cut short"]()
    outcome = cli("diff", "q", "both")
    assert (outcome.code, "is tied" in outcome.said, cli("diff", "q", "q", "--exclude-file=config.json").code) == (
        2,
        True,
        0,
    )
