import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

VALUES = np.array([[1, 0, 1, 1, 0]] * 3) * [[1], [1], [0]]
TYPES = [code for name, code in TensorProto.DataType.items() if code and name != "STRING"]


def save(nodes=(), initializers=(), *, path="m.onnx", sparse=(), functions=(), **options):
    graph = helper.make_graph(list(nodes), "g", [], [], list(initializers), sparse_initializer=list(sparse))
    onnx.save(helper.make_model(graph, functions=list(functions)), path, **options)


def constant(name, values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(values, "f4")))


def assert_equal(cli, path, tensors):
    wanted = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    np.savez("wanted.npz", **{name: each.astype("c16") for name, each in wanted.items()})
    outcome = cli("diff", path, "wanted.npz", "--common", "--atol", 0)
    assert (outcome.code, len(outcome.report["tensors"])) == (0, len(wanted))


@pytest.mark.parametrize("code", TYPES, ids=TensorProto.DataType.Name)
def test_every_type_raw_and_in_its_typed_field(cli, code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    values = (VALUES + (code == TensorProto.FLOAT8E8M0)) * (1 if dtype.name[0] in "ub" or "e8m0" in dtype.name else -1)
    tensors = [
        numpy_helper.from_array(values.astype(dtype), "raw"),
        helper.make_tensor("typed", code, values.shape, values.astype(dtype).ravel()),
    ]
    save(initializers=tensors)
    assert_equal(cli, "m.onnx", tensors)


def test_a_long_typed_field(cli):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, 100_000) >> np.arange(100_000) % 62
    save(initializers=[helper.make_tensor("w", TensorProto.INT64, values.shape, values)])
    np.savez("w.npz", w=values)
    assert cli("diff", "m.onnx", "w.npz").code == 0


def test_every_place_that_holds_numbers(cli):
    bad = [1, np.nan]
    body = helper.make_graph([constant("c", bad)], "g", [], [], [numpy_helper.from_array(np.float32(bad), "w")])
    values, indices = numpy_helper.from_array(np.float32(bad), "s"), numpy_helper.from_array(np.array([0, 5]))
    nodes = [
        constant("top", bad),
        helper.make_node("Constant", [], ["listed"], value_floats=bad),
        helper.make_node("Loop", [], ["y"], name="loop", body=body),
        helper.make_node("LinearRegressor", [], ["z"], name="fit", coefficients=bad),
        helper.make_node("LeakyRelu", [], ["r"], name="relu", alpha=np.nan),
    ]
    function = helper.make_function("own", "f", [], [], [constant("c", bad)], [])
    save(nodes, sparse=[helper.make_sparse_tensor(values, indices, [9])], functions=[function])
    found = {name for name, tensor in cli("scan", "m.onnx").tensors.items() if tensor["nan"]}
    assert found == {"top", "listed", "loop.body/c", "loop.body/w", "fit.coefficients", "relu.alpha", "s", "f/c"}


@pytest.mark.parametrize(
    ("op", "value", "code"),
    [
        ("Where", -np.inf, 0),
        ("Mul", -np.inf, 1),
        ("Where", np.nan, 1),
        ("Max", -np.inf, 0),
        ("Max", np.inf, 1),
        ("Clip", np.inf, 1),
    ],
)
def test_only_an_infinite_mask_is_excused(cli, op, value, code):
    save([constant("c", value), helper.make_node(op, ["x", "c"], ["y"])], [numpy_helper.from_array(VALUES, "w")])
    assert cli("scan", "m.onnx", "--strict").code == code


def test_external_data_stays_within_the_folder(cli, web):
    os.mkdir("m")
    tensor = numpy_helper.from_array(VALUES.astype("f4"), "w")
    save(initializers=[tensor], path="m/m.onnx", save_as_external_data=True, size_threshold=0, location="w.bin")
    for path in ("m", "m/m.onnx", f"{web.url}/m/m.onnx"):
        outcome = cli("scan", path, "--strict")
        assert (outcome.code, outcome.totals["elements"]) == (0, 15)
    os.rename("m/w.bin", "w.bin")
    assert "missing" in cli("scan", "m").said
    os.symlink("../w.bin", "m/w.bin")
    assert "outside the file's folder" in cli("scan", "m/m.onnx").said
    os.truncate("w.bin", 8)
    assert "truncated" in cli("scan", "m/m.onnx", "--follow-external").said


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_a_public_model(cli, name):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    assert cli("scan", path, "--strict").code == 0
    graph, found = onnx.load(path).graph, cli("scan", path, "--as-stored").tensors
    wanted = {tensor.name: tensor for tensor in graph.initializer}
    wanted |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    assert not opaque_in(cli("scan", path))
    for key, tensor in wanted.items():
        values = numpy_helper.to_array(tensor)
        assert (found[key]["dtype"], found[key]["shape"]) == (values.dtype.name, list(values.shape))
        assert found[key]["l2"] == pytest.approx(np.linalg.norm(values.astype("f8").ravel()), rel=1e-9)


@pytest.mark.parametrize(("op", "code"), [("Where", 0), ("Mul", 1)])
def test_an_infinity_is_followed_through_casts_and_into_subgraphs(cli, op, code):
    branch = helper.make_graph([helper.make_node(op, ["x", "cast"], ["y"])], "g", [], [])
    uses = [helper.make_node("Cast", ["c"], ["cast"], to=1), helper.make_node("Less", ["x", "c"], ["less"])]
    nodes = [constant("c", np.inf), *uses, helper.make_node("If", ["less"], ["z"], then_branch=branch)]
    save(nodes, [numpy_helper.from_array(VALUES, "w")])
    assert cli("scan", "m.onnx").code == code


CODES = np.arange(-8, 8, dtype="i1").reshape(4, 4)
PARTS = {"w": CODES, "scale": np.float32(0.5), "zero": np.int8(1), "ids": np.int32([0, 3]), "bias": np.int32([5] * 4)}


def opaque_in(outcome):
    return {name for name, tensor in outcome.tensors.items() if "not understood" in tensor.get("encoding", "")}


@pytest.mark.parametrize(
    ("program", "codes"),
    [
        ("DequantizeLinear w x zero y", {"w"}),
        ("MatMulInteger x w zero zero y", {"w"}),
        ("ConvInteger x w y", {"w"}),
        ("QLinearConv x scale zero w x zero scale zero bias y", {"w", "bias"}),
        ("MatMulNBits x w scale zero ids y", {"w"}),
        ("GatherBlockQuantized w ids x y", {"w"}),
        ("Gather w ids a, Transpose a b, Concat x b c, DequantizeLinear c bias y", {"w"}),
        ("Gather w ids a, Add a bias y", set()),
    ],
)
def test_no_bound_applies_to_codes_that_are_not_decoded(cli, program, codes):
    steps = [step.split() for step in program.split(",")]
    nodes = [helper.make_node(op, inputs, [output]) for op, *inputs, output in steps]
    save(nodes, [numpy_helper.from_array(np.asarray(values), name) for name, values in PARTS.items()])
    outcome = cli("scan", "m.onnx", "--strict")
    assert (outcome.code, opaque_in(outcome), "measured as stored" in outcome.out) == (0, codes, bool(codes))
    for line in "scan m.onnx --assert max<99", "scan m.onnx --max-global-norm 99", "diff m.onnx m.onnx --atol 1":
        assert [cli(*line.split()).code, cli(*line.split(), "--as-stored").code] == [2 * bool(codes), 0]


def test_codes_in_a_graph_are_not_decoded_by_their_names(cli):
    """The scales are those of the columns, which the names do not say."""
    parts = {"fc.weight": CODES, "fc.weight_scale": np.float32([1, 2, 3, 4])}
    nodes = [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(parts[name])) for name in parts]
    save([*nodes, helper.make_node("DequantizeLinear", list(parts), ["y"], axis=1)])
    assert cli("scan", "m.onnx").tensors["fc.weight"]["l2"] == pytest.approx(np.linalg.norm(CODES * [1, 2, 3, 4]))


@pytest.mark.parametrize("flags", [[], ["--decode"]])
def test_a_cast_of_a_folder_copies_a_quantized_graph(cli, flags):
    os.mkdir("m")
    np.savez("m/w.npz", w=VALUES.astype("f4"))
    save([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], [numpy_helper.from_array(CODES, "w")], path="m/m.onnx")
    assert (cli("cast", "m", "--to", "fp16", "-o", "out", *flags).code, os.path.exists("out/m.onnx")) == (0, True)


NAN, INF = np.nan, np.inf


def tensor_of(values, dtype="f4"):
    return numpy_helper.from_array(np.array(values, dtype))


def tree(splits=(1, NAN), modes=(0, 6), leaves=(1, 2)):
    lists = {"nodes_splits": splits, "leaf_weights": leaves, "membership_values": [1.5, 7, NAN]}
    return {name: tensor_of(values) for name, values in lists.items()} | {"nodes_modes": tensor_of(modes, "u1")}


def save_classical(op, attributes, path="m.onnx"):
    save([helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)], [tensor_of([1, 2])], path=path)


@pytest.mark.parametrize(
    ("op", "attributes", "faulty"),
    [
        ("Imputer", {"replaced_value_float": NAN, "imputed_value_floats": [1.0, 2.0]}, None),
        ("Imputer", {"replaced_value_float": NAN, "imputed_value_floats": [1.0, NAN]}, "imputed_value_floats"),
        ("LabelEncoder", {"keys_floats": [0.5, NAN], "values_floats": [0.0, NAN], "default_float": NAN}, None),
        ("LabelEncoder", {"keys_tensor": tensor_of([1, NAN], "f8"), "default_tensor": tensor_of([NAN])}, None),
        ("LabelEncoder", {"keys_floats": [0.5, NAN], "values_floats": [0.37, NAN]}, "values_floats"),
        ("TreeEnsemble", tree(), None),
        ("TreeEnsemble", tree(splits=(INF, NAN)), None),
        ("TreeEnsemble", tree(splits=(NAN, NAN)), "nodes_splits"),
        ("TreeEnsemble", tree(leaves=(1, NAN)), "leaf_weights"),
        ("TreeEnsembleRegressor", {"nodes_values": [INF, 0.0], "target_weights": [1.0]}, None),
        ("TreeEnsembleRegressor", {"nodes_values": [INF, NAN], "target_weights": [1.0]}, "nodes_values"),
        ("TreeEnsembleRegressor", {"nodes_values": [INF, 0.0], "target_weights": [INF]}, "target_weights"),
    ],
)
def test_a_marker_is_no_fault(cli, op, attributes, faulty):
    save_classical(op, attributes)
    outcome = cli("scan", "m.onnx", "--strict")
    found = [finding["tensor"] for finding in outcome.report["findings"]]
    assert (outcome.code, found) == ((1, [f"y.{faulty}"]) if faulty else (0, []))


def test_the_numbers_among_markers_are_still_measured_and_compared(cli):
    save_classical("TreeEnsemble", tree())
    save_classical("TreeEnsemble", tree() | {"membership_values": tensor_of([1.5, 8, NAN])}, "other.onnx")
    entry = cli("scan", "m.onnx").tensors["y.membership_values"]
    assert (entry["min"], entry["max"], entry["missing"], entry["nan"]) == (1.5, 7, 1, 0)
    assert [cli("diff", "m.onnx", other, "--strict").code for other in ("m.onnx", "other.onnx")] == [0, 1]
    assert cli("cast", "m.onnx", "--to", "fp64", "-o", "out.npz").code == 0
    np.testing.assert_array_equal(np.load("out.npz")["y.membership_values"], [1.5, 7, NAN])


@pytest.mark.parametrize(("output", "code"), [("w", 0), ("c", 1), ("copy", 1)])
def test_a_constant_that_nothing_uses(cli, output, code):
    nodes = [constant("c", -np.inf), constant("w", [1, 2]), helper.make_node("Identity", ["c"], ["copy"])]
    graph = helper.make_graph(nodes, "g", [], [helper.make_empty_tensor_value_info(output)])
    onnx.save(helper.make_model(graph), "m.onnx")
    assert cli("scan", "m.onnx", "--strict").code == code


def test_six_bit_values_of_several_blocks(cli):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT6E3M2)
    tensor = numpy_helper.from_array(np.random.default_rng(0).integers(0, 64, (1501, 1499), "u1").view(dtype), "w")
    save(initializers=[tensor])
    np.savez("w.npz", w=numpy_helper.to_array(tensor).astype("f4").T.copy().T)
    assert cli("diff", "m.onnx", "w.npz", "--atol", 0).code == 0


GOOD, BAD = np.float32([[1, 2]]), np.float32([[1, np.nan]])


@pytest.mark.parametrize(
    ("message", "nans"),
    [
        (numpy_helper.from_array(BAD, "x"), {"x": 1}),
        (numpy_helper.from_array(GOOD), {"input_0": 0}),
        (helper.make_tensor("x", TensorProto.DOUBLE, [], [np.nan]), {"x": 1}),
        (helper.make_tensor("x", TensorProto.INT8, [], [3]), {"x": 0}),
        (numpy_helper.from_list([GOOD, BAD], "x"), {"x/0": 0, "x/1": 1}),
        (numpy_helper.from_list([[GOOD], [BAD]]), {"input_0/0/0": 0, "input_0/1/0": 1}),
        (numpy_helper.from_optional(BAD, "x"), {"x/0": 1}),
        (numpy_helper.from_optional([BAD], "x"), {"x/0/0": 1}),
        (numpy_helper.from_dict({4: GOOD, 7: BAD}, "x"), {"x/0": 0, "x/1": 1}),
        (numpy_helper.from_optional(None, "x"), {}),
        (numpy_helper.from_array(GOOD[:0], "x"), {}),
        (numpy_helper.from_array(np.array(["text"], object), "x"), {}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_sample_inputs_beside_a_model(cli, message, nans):
    save(initializers=[numpy_helper.from_array(GOOD, "w")])
    os.mkdir("test_data_set_0")
    Path("test_data_set_0/input_0.pb").write_bytes(message.SerializeToString())
    outcome = cli("scan", ".", "--strict")
    assert {name: tensor["nan"] for name, tensor in outcome.tensors.items()} == nans | {"w": 0}
    assert outcome.code == any(nans.values())


def test_a_sample_that_is_cut_short_is_never_passed(cli):
    save(initializers=[numpy_helper.from_array(GOOD, "w")])
    whole = numpy_helper.from_array(GOOD, "x").SerializeToString()
    for size in range(len(whole)):
        Path("input_0.pb").write_bytes(whole[:size])
        assert cli("scan", ".").code == 2
