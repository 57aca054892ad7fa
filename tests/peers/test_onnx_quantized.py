"""Models that ONNX Runtime's quantizers wrote. A weight is what its kernels return for an identity matrix."""

import gguf
import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
from safetensors.numpy import load_file

RANDOM = np.random.default_rng(0)
ROWS, COLUMNS = 72, 40  # Neither is a multiple of a block.
WEIGHT = (RANDOM.normal(size=(ROWS, COLUMNS)) * RANDOM.uniform(0.5, 2, COLUMNS)).astype("f4")
INPUTS = {"MatMul": np.eye(ROWS, dtype="f4"), "Gather": np.arange(ROWS)}


def save(nodes, tensors, given=None, opset=21):
    inputs = (
        []
        if given is None
        else [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)]
    )
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    initializers = [numpy_helper.from_array(np.asarray(values), name) for name, values in tensors.items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), "plain.onnx")


def decoded(cli, path):
    assert cli("cast", path, "--decode", "--to", "fp32", "-o", "decoded.safetensors").code == 0
    return load_file("decoded.safetensors")


def result_of(path, **given):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, given)[0]


def blockwise(op, **settings):
    config = DefaultWeightOnlyQuantConfig(block_size=16, op_types_to_quantize=(op,), **settings)
    quantizer = MatMulNBitsQuantizer(onnx.load("plain.onnx"), bits=settings.get("bits", 4), algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file("m.onnx")


def dynamic(op, **settings):
    quantization.quantize_dynamic("plain.onnx", "m.onnx", **settings)


@pytest.mark.parametrize(
    ("op", "quantize", "settings"),
    [
        ("MatMul", dynamic, {"weight_type": QuantType.QInt8, "reduce_range": True}),
        ("MatMul", dynamic, {"weight_type": QuantType.QUInt8, "per_channel": True}),
        ("Gather", dynamic, {}),
        ("MatMul", blockwise, {"is_symmetric": True}),
        ("MatMul", blockwise, {"is_symmetric": False}),
        ("MatMul", blockwise, {"bits": 8}),
        ("MatMul", blockwise, {"quant_format": QuantFormat.QDQ}),
        ("Gather", blockwise, {"is_symmetric": False}),
    ],
)
def test_the_weight_is_what_the_runtime_computes_with(cli, op, quantize, settings):
    save([helper.make_node(op, ["x", "w"] if op == "MatMul" else ["w", "x"], ["y"], "node")], {"w": WEIGHT}, INPUTS[op])
    quantize(op, **settings)
    np.testing.assert_allclose(decoded(cli, "m.onnx")["w"], result_of("m.onnx", x=INPUTS[op]), rtol=1e-5, atol=1e-6)
    assert [cli("diff", "m.onnx", "plain.onnx", *flags).code for flags in ([], ["--max-rel-l2=15%"])] == [1, 0]


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("per_channel", [False, True])
def test_static_quantization(cli, form, per_channel):
    shapes = {"kernel": (8, 3, 3, 3), "bias": (8,), "w": (12, 32), "c": (12,), "v": (12, 9)}
    tensors, given = (
        {name: RANDOM.normal(size=shape).astype("f4") for name, shape in shapes.items()},
        np.ones((1, 3, 4, 4), "f4"),
    )
    nodes = [
        helper.make_node("Conv", ["x", "kernel", "bias"], ["a"], "conv"),
        helper.make_node("Flatten", ["a"], ["b"], "flatten"),
        helper.make_node("Gemm", ["b", "w", "c"], ["d"], "gemm", transB=1),
        helper.make_node("MatMul", ["d", "v"], ["y"], "product"),
    ]
    save(nodes, tensors, given)

    class Batches(list):
        def get_next(self):
            return self.pop() if self else None

    quantization.quantize_static("plain.onnx", "m.onnx", Batches([{"x": given}]), form, per_channel=per_channel)
    found = decoded(cli, "m.onnx")
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():  # Each is within half a step of 8-bit codes.
        np.testing.assert_allclose(found[name], values, rtol=0, atol=np.abs(values).max() / 250)


@pytest.mark.parametrize("kind", ["INT4", "UINT8", "INT16", "FLOAT8E4M3FN"])
@pytest.mark.parametrize(
    ("settings", "shape"),
    [({}, ()), ({"axis": 0}, (6,)), ({}, (10,)), ({"block_size": 4}, (6, 3)), ({"block_size": 4, "axis": 0}, (2, 10))],
)
def test_dequantize_linear(cli, kind, settings, shape):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    zero = RANDOM.integers(0, 1 if "FLOAT" in kind else 4, shape).astype(dtype)
    parts = {"w": RANDOM.integers(0, 8, (6, 10)).astype(dtype), "s": np.float32(RANDOM.uniform(1, 2, shape)), "z": zero}
    save([helper.make_node("DequantizeLinear", list(parts), ["y"], **settings)], parts)
    np.testing.assert_array_equal(
        decoded(cli, "plain.onnx")["w"], onnx.reference.ReferenceEvaluator("plain.onnx").run(None, {})[0]
    )


def test_a_public_export(cli):
    export = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    source = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    outcome = cli("diff", export, source, "--match=values", "--max-rel-l2=20%", "--exclude=pooler.*")
    assert (outcome.code, outcome.report["totals"]["share_compared"]) == (0, 1)


def test_settings_of_gguf_and_of_a_checkpoint(cli):
    for name, base in ("a", 5e5), ("b", 1e4), ("nan", np.nan):
        writer = gguf.GGUFWriter(f"{name}.gguf", "llama")
        writer.add_rope_freq_base(base), writer.add_file_type(len(name)), writer.add_tensor("w", WEIGHT)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        torch.save({"w": torch.ones(3), "args": {"base": base, "layers": int(base == 1e4)}}, f"{name}.pt")
    assert [each["tensor"] for each in cli("diff", "a.gguf", "b.gguf").report["findings"]] == ["llama.rope.freq_base"]
    assert [each["tensor"] for each in cli("diff", "a.pt", "b.pt").report["findings"]] == ["args.base", "args.layers"]
    assert (cli("scan", "nan.gguf").code, cli("diff", "a.pt", "b.pt", "--exclude=args.*").code) == (1, 0)
