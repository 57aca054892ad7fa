"""ONNX: a graph in a protocol buffer, whose larger tensors may be stored in files beside it.

A model's tensors are its initializers and the attributes of its nodes, in subgraphs and functions too. The files that
hold sample inputs and outputs are read as well.
"""

import math
import re
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from tensorcheck.core import locations
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import DTYPES, FLOAT32, Array, DType
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import check_fits, checked_shape, dtype_numbered
from tensorcheck.files.formats.common.graphs import UNUSED, GraphTensors, Node, Use, UseFinder, Uses
from tensorcheck.files.formats.common.members import open_part, referenced_path
from tensorcheck.files.formats.common.protobuf import Message
from tensorcheck.files.formats.common.strided import Packed, contiguous_source
from tensorcheck.files.formats.onnx import markers, modules
from tensorcheck.files.formats.onnx.codes import QuantizedGraph, can_hold_codes, takes_codes
from tensorcheck.files.formats.signatures import FileHead, kind_of_onnx_data
from tensorcheck.files.storage import Bytes, Region

_TYPES = {
    1: "float32",
    11: "float64",
    10: "float16",
    16: "bfloat16",
    14: "complex64",
    15: "complex128",
    9: "bool",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    22: "int4",
    26: "int2",
    2: "uint8",
    4: "uint16",
    12: "uint32",
    13: "uint64",
    21: "uint4",
    25: "uint2",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
_TEXT = 8
_OUTPUT_OP = "an output"  # Stands in for an op, since being an output of the graph is a use too.
_INT64 = np.dtype("<i8")
_FILE_OFFSET = re.compile(r"[0-9]{1,19}")  # A number that fits 64 bits.


# The numbers of the fields, from onnx.proto.
class _Model:
    GRAPH, TRAINING, FUNCTIONS = 7, 20, 25
    INITIALIZATION, ALGORITHM = 1, 2  # Of the training.
    FUNCTION_NAME, FUNCTION_OUTPUTS, FUNCTION_NODES, FUNCTION_DEFAULTS = 1, 5, 7, 11


class _Graph:
    NODES, INITIALIZERS, OUTPUTS, SPARSE_INITIALIZERS = 1, 5, 12, 15
    OUTPUT_NAME = 1


class _Node:
    INPUTS, OUTPUTS, NAME, OP, ATTRIBUTES, DOMAIN, METADATA = 1, 2, 3, 4, 5, 7, 9


class _Attribute:
    NAME, FLOAT, INTEGER, FLOATS, INTEGERS = 1, 2, 3, 7, 8
    TENSORS, GRAPHS, SPARSE = (5, 10), (6, 11), (22, 23)  # One, or a list.


class _Tensor:
    SHAPE, TYPE, SEGMENT, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 3, 8, 9, 13, 14
    FLOATS, DOUBLES, INT32S, INT64S, UINT64S = 4, 10, 5, 7, 11
    VALUES, INDICES = 1, 2  # Of a sparse one.
    KEY, VALUE = 1, 2  # Of an entry of EXTERNAL, or of a node's METADATA.


class _Sequence:  # From onnx-data.proto. An optional has the same fields.
    NAME, MAP_VALUES = 1, 5
    ELEMENTS = ((3, "tensor"), (4, "sparse"), (5, "sequence"), (6, "map"), (7, "sequence"))


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    root, reader = Message.of(region), _Reader(file, options)
    if not (kind := kind_of_onnx_data(FileHead.of(region.store))):
        _read_model(root, reader)
        return
    reader.data(root, kind, root.text(_Tensor.NAME if kind == "tensor" else _Sequence.NAME) or file.stem)
    for tensor in file.tensors:
        if tensor.role == "constant":  # Sample data is never a program's constant, however small.
            tensor.role = "data"
    if not any(tensor.size for tensor in file.tensors):  # An empty sample is ordinary, such as a list of no axes.
        while file.tensors:
            file.skip(file.tensors.pop().name, "an empty tensor")


def _read_model(model: Message, reader: "_Reader") -> None:
    if _Model.GRAPH not in model:
        raise ReadError("truncated or corrupt: the model has no graph")
    for graph in model.messages(_Model.GRAPH):
        reader.graph(graph, "")
    for training in model.messages(_Model.TRAINING):
        reader.graph(training.message(_Model.INITIALIZATION), "initialization/")
        reader.graph(training.message(_Model.ALGORITHM), "algorithm/")
    for function in model.messages(_Model.FUNCTIONS):
        prefix = f"{function.text(_Model.FUNCTION_NAME)}/"
        users = UseFinder(
            partial(_all_nodes, function, _Model.FUNCTION_NODES, list(function.texts(_Model.FUNCTION_OUTPUTS)))
        )
        reader.nodes(function, _Model.FUNCTION_NODES, prefix, users)
        for default in function.messages(_Model.FUNCTION_DEFAULTS):
            reader.attribute(default, prefix + default.text(_Attribute.NAME), list, is_constant=False)


class _Reader:
    """Each method adds the tensors in one kind of message."""

    def __init__(self, file: TensorFile, options: ReadOptions) -> None:
        self.file, self.options, self.tensors = file, options, GraphTensors(file)
        self._parts: dict[str, Region] = {}

    def data(self, message: Message, kind: str, name: str) -> None:
        """Adds the tensors of a sample input or output."""
        if kind == "tensor":
            self.tensor(message, name, list)
        elif kind == "sparse":
            self.sparse(message, name)
        elif kind == "map":
            self.data(message.message(_Sequence.MAP_VALUES), "sequence", name)
        else:
            for field, inner_kind in _Sequence.ELEMENTS:
                for position, element in enumerate(message.messages(field)):
                    self.data(element, inner_kind, f"{name}/{position}")

    def graph(self, graph: Message, prefix: str) -> None:
        users = UseFinder(partial(_nodes_of_graph, graph))
        constants = {}
        for stored in graph.messages(_Graph.INITIALIZERS):
            name = stored.text(_Tensor.NAME)
            if tensor := self.tensor(stored, prefix + name, partial(users.of, name)):
                constants[name] = tensor
        for sparse in graph.messages(_Graph.SPARSE_INITIALIZERS):
            self.sparse(sparse, prefix + sparse.message(_Tensor.VALUES).text(_Tensor.NAME))
        constants |= self.nodes(graph, _Graph.NODES, prefix, users)
        if not prefix:
            self.file.modules = partial(modules.modules_of_weights, constants, users)
        if any(tensor.is_opaque for tensor in constants.values()):
            self.file.origin = [*(self.file.origin or ()), QuantizedGraph(constants, users)]

    def nodes(self, owner: Message, field: int, prefix: str, users: UseFinder) -> dict[str, Tensor]:
        """Returns the tensors of the Constant nodes, by their outputs."""
        constants: dict[str, Tensor] = {}
        for node in owner.messages(field):
            op, output = node.text(_Node.OP), next(node.texts(_Node.OUTPUTS), "")
            for attribute in node.messages(_Node.ATTRIBUTES):
                count_before = len(self.file.tensors)
                if op == "Constant":
                    self.attribute(
                        attribute, prefix + output, partial(_uses_of_constant, users, output), is_constant=True
                    )
                    constants.update(zip([output], self.file.tensors[count_before:], strict=False))
                else:
                    use = Use(op, attribute.text(_Attribute.NAME))
                    name = f"{prefix}{node.text(_Node.NAME) or output or op}.{use.place}"
                    self.attribute(attribute, name, partial(list, [use]), is_constant=False)
                    for tensor in self.file.tensors[count_before:]:
                        markers.excuse_markers(self.file, tensor, use, partial(self._node_modes, node))
        return constants

    def _node_modes(self, tree: Message) -> Array:
        """Returns the mode of each node of a TreeEnsemble.

        The older tree ops give [], as they have no mode for sets.
        """
        for attribute in tree.messages(_Node.ATTRIBUTES):
            for stored in _one_or_many(attribute, _Attribute.TENSORS):
                if attribute.text(_Attribute.NAME) == "nodes_modes":
                    region = self._bytes_of(stored, DTYPES["uint8"], _shape_of(stored))
                    return np.frombuffer(region.read(0, region.size), np.uint8)
        return np.empty(0, np.uint8)

    def attribute(self, attribute: Message, name: str, uses: Uses, *, is_constant: bool) -> None:
        """Adds an attribute's tensors.

        Its integers and finite single floats are only settings of the op, unless that is a Constant.
        """
        for tensor in _one_or_many(attribute, _Attribute.TENSORS):
            self.tensor(tensor, name, uses)
        for sparse in _one_or_many(attribute, _Attribute.SPARSE):
            self.sparse(sparse, name)
        for graph in _one_or_many(attribute, _Attribute.GRAPHS):
            self.graph(graph, f"{name}/")
        if _Attribute.FLOATS in attribute:
            floats = attribute.fixed(_Attribute.FLOATS)
            self.tensors.add(name, FLOAT32, contiguous_source(floats, (floats.size // 4,), FLOAT32), uses)
        if _Attribute.FLOAT in attribute:
            source = contiguous_source(single := attribute.fixed(_Attribute.FLOAT), (), FLOAT32)
            if is_constant or not np.isfinite(np.frombuffer(single.read(0, 4), "<f4")):
                self.tensors.add(name, FLOAT32, source, uses)
        for field in (_Attribute.INTEGER, _Attribute.INTEGERS):
            if is_constant and field in attribute:
                values = attribute.integers(field, _INT64)
                shape, dtype = values.shape if field == _Attribute.INTEGERS else (), DTYPES["int64"]
                self.tensors.add(name, dtype, contiguous_source(Region.of(Bytes(values.tobytes())), shape, dtype), uses)

    def sparse(self, sparse: Message, name: str) -> None:
        if values := self.tensor(sparse.message(_Tensor.VALUES), name, list):
            values.encoding = "sparse"
        if indices := self.tensor(sparse.message(_Tensor.INDICES), f"{name}.indices", list):
            indices.role = "index"

    def tensor(self, stored: Message, name: str, uses: Uses) -> Tensor | None:
        if (code := stored.integer(_Tensor.TYPE)) == _TEXT:
            self.file.skip(name, "text")
            return None
        try:
            dtype, shape = dtype_numbered(code, _TYPES), _shape_of(stored)
            # In the typed field, each 6-bit value has an entry of its own.
            is_packed = dtype.bits < 8 and not (dtype.bits == 6 and _Tensor.INT32S in stored)
            source = (_packed if is_packed else contiguous_source)(self._bytes_of(stored, dtype, shape), shape, dtype)
        except ReadError as error:  # One damaged tensor must not hide the others.
            self.file.fail(name, str(error))
            return None
        tensor = self.tensors.add(name, dtype, source, uses)
        if not self.options.as_stored and can_hold_codes(dtype) and any(map(takes_codes, uses())):
            tensor.mark_opaque()
        return tensor

    def _bytes_of(self, stored: Message, dtype: DType, shape: Shape) -> Region:
        """Returns a tensor's values as raw bytes, from whichever of ONNX's fields holds them."""
        if _Tensor.SEGMENT in stored:
            raise ReadError("the tensor is stored in segments, which are not read")
        if stored.integer(_Tensor.LOCATION):
            return self._external(stored, dtype.bytes_for(math.prod(shape)))
        if _Tensor.RAW in stored:
            return stored.region(_Tensor.RAW)
        if dtype.inexact and not dtype.narrow:
            return stored.fixed(_Tensor.FLOATS if dtype.part is FLOAT32 else _Tensor.DOUBLES)
        fields = {"int64": _Tensor.INT64S, "uint32": _Tensor.UINT64S, "uint64": _Tensor.UINT64S}
        patterns = stored.integers(fields.get(dtype.name, _Tensor.INT32S), np.dtype(f"<u{dtype.storage.itemsize}"))
        return Region.of(Bytes(patterns.tobytes()))

    def _external(self, stored: Message, needed: int) -> Region:
        entries = {each.text(_Tensor.KEY): each.text(_Tensor.VALUE) for each in stored.messages(_Tensor.EXTERNAL)}
        name, numbers = entries.get("location"), [entries.get("offset") or "0", entries.get("length") or str(needed)]
        if not name or not all(map(_FILE_OFFSET.fullmatch, numbers)):
            raise ReadError("corrupt: the location of the tensor's external data is not valid")
        if name not in self._parts:
            path = referenced_path(locations.parent(self.file.path), name, self.file.path, self.options)
            self._parts[name] = open_part(self.file, path)
        offset, length = map(int, numbers)
        check_fits(name, offset + length, self._parts[name].size)
        return self._parts[name].part(offset, length)


def _shape_of(stored: Message) -> Shape:
    return checked_shape(stored.integers(_Tensor.SHAPE, _INT64).tolist())


def _uses_of_constant(users: UseFinder, name: str) -> list[Use]:
    """Returns the uses of a Constant.

    A graph without outputs is only a container, so nothing in it counts as unused.
    """
    return list(users.of(name)) or ([UNUSED] if any(node.op == _OUTPUT_OP for node in users.nodes) else [])


def _nodes_of_graph(graph: Message) -> Iterator[Node]:
    return _all_nodes(graph, _Graph.NODES, [each.text(_Graph.OUTPUT_NAME) for each in graph.messages(_Graph.OUTPUTS)])


def _all_nodes(owner: Message, field: int, outputs: Collection[str]) -> Iterator[Node]:
    """Yields the nodes of a graph and of its subgraphs, which can use the values of the graphs around them."""
    yield from (Node(_OUTPUT_OP, [name], []) for name in outputs)
    for node in owner.messages(field):
        yield Node(
            node.text(_Node.OP),
            list(node.texts(_Node.INPUTS)),
            list(node.texts(_Node.OUTPUTS)),
            partial(_settings_of, node),
            partial(_module_of, node),
        )
        # These ops have no subgraphs, and a forest's attributes are slow to parse.
        if node.text(_Node.DOMAIN) == "ai.onnx.ml":
            continue
        for attribute in node.messages(_Node.ATTRIBUTES):
            for graph in _one_or_many(attribute, _Attribute.GRAPHS):
                yield from _nodes_of_graph(graph)


def _module_of(node: Message) -> str:
    metadata = {each.text(_Tensor.KEY): each for each in node.messages(_Node.METADATA)}
    scopes = metadata[modules.SCOPES_KEY].text(_Tensor.VALUE) if modules.SCOPES_KEY in metadata else ""
    return modules.module_of_node(node.text(_Node.NAME), scopes)


def _settings_of(node: Message) -> dict[str, float]:
    settings: dict[str, float] = {}
    for attribute in node.messages(_Node.ATTRIBUTES):
        if _Attribute.INTEGER in attribute:
            settings[attribute.text(_Attribute.NAME)] = int(attribute.integers(_Attribute.INTEGER, _INT64)[-1])
        elif _Attribute.FLOAT in attribute:
            value = attribute.fixed(_Attribute.FLOAT).read(0, 4)
            settings[attribute.text(_Attribute.NAME)] = float(np.frombuffer(value, "<f4")[0])
    return settings


def _one_or_many(attribute: Message, fields: tuple[int, int]) -> list[Message]:
    return [message for field in fields for message in attribute.messages(field)]


def _packed(values: Region, shape: Shape, dtype: DType) -> Source:
    contiguous_source(values, (dtype.bytes_for(math.prod(shape)),), DTYPES["uint8"])  # Only checks the size.
    return Packed(values.store, values.start, shape, dtype.bits)
