import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

VALUES = np.random.default_rng(0).standard_normal((600, 512), np.float32)


def write(data, kind):
    writer = gguf.GGUFWriter("a.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_1", "TQ2_0"])
def test_values_equal_the_packages(cli, name):
    kind = gguf.GGMLQuantizationType[name]
    write(stored := gguf.quants.quantize(VALUES, kind), kind)
    assert cli("cast", "a.gguf", "--to", "fp64", "-o", "b.safetensors").code == 0
    np.testing.assert_array_equal(load_file("b.safetensors")["w"], gguf.quants.dequantize(stored, kind))
    assert "only read" in cli("clip", "a.gguf", "--norm", 1, "--in-place").said


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_our_decoder_equals_the_packages_on_any_bytes(kernel, name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    stored, out = np.random.default_rng(0).integers(0, 256, 2000 * size, np.uint8), np.empty(2000 * values, "f4")
    kernel.ggml(stored, out, size)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, gguf.quants.dequantize(stored, kind))


def test_a_nan_scale_is_found(cli):
    stored = gguf.quants.quantize(VALUES, gguf.GGMLQuantizationType.Q8_0)
    stored[599, 34:36] = np.float16([np.nan]).view(np.uint8)
    write(stored, gguf.GGMLQuantizationType.Q8_0)
    outcome = cli("scan", "a.gguf")
    assert outcome.tensors["w"]["stored_as"] == "Q8_0"
    assert "in all of [599, 32:64]" in outcome.said
