"""Weights that the libraries quantize, against their own decoding."""

import bitsandbytes.functional as bnb
import pytest
import torch
import torchao.quantization as torchao
from compressed_tensors import quantization as compressed
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.ModuleDict({"up": torch.nn.Linear(256, 48, bias=False)})


def assert_decodes_to(cli, path, weight, rtol=1e-6):
    save_file({"up.weight": weight.detach().float().contiguous()}, "wanted.safetensors")
    assert cli("scan", path, "--strict").code == 0
    outcome = cli("diff", path, "wanted.safetensors", "--rtol", rtol, "--strict")
    assert outcome.code == 0, outcome.said


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_compressed_tensors(cli, model, preset):
    scheme, layer = compressed.preset_name_to_scheme(preset, ["Linear"]), model["up"]
    compressed.apply_quantization_config(model, compressed.QuantizationConfig(config_groups={"all": scheme}))
    groups, overall = layer.weight.data.reshape(48, layer.weight_scale.shape[1], -1), None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data.copy_(generate_gparam(groups.min(), groups.max()))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
    layer.weight_scale.data.copy_(scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: part.contiguous() for name, part in model.state_dict().items()}, "model.safetensors")
    compressor.decompress_model(model)
    is_rounded = layer.weight.dtype == torch.bfloat16  # As the library gives fp4.
    assert_decodes_to(cli, "model.safetensors", layer.weight, 2**-6 if is_rounded else 1e-6)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("nested", "storage"), [(False, torch.uint8), (True, torch.bfloat16)])
def test_bitsandbytes_4bit(cli, model, kind, nested, storage):
    weight = model["up"].weight.data
    codes, state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    parts = {f"up.weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    save_file({"up.weight": codes} | parts, "model.safetensors")
    assert_decodes_to(cli, "model.safetensors", bnb.dequantize_4bit(codes, state))


def test_bitsandbytes_int8(cli, model):
    codes, scale, _ = bnb.int8_vectorwise_quant(model["up"].weight.data.half())
    save_file({"up.weight": codes, "up.SCB": scale}, "model.safetensors")
    assert_decodes_to(cli, "model.safetensors", bnb.int8_vectorwise_dequant(codes, scale))


@pytest.mark.parametrize("config", [torchao.Int8WeightOnlyConfig, torchao.Float8WeightOnlyConfig])
def test_torchao(cli, model, config):
    torchao.quantize_(model, config())
    torch.save(model.state_dict(), "model.pt")
    assert_decodes_to(cli, "model.pt", model["up"].weight.dequantize())
