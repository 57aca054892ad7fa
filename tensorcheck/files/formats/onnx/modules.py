"""Finds the PyTorch module in which a graph uses each weight. Exporters often give the weight itself only a number."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from tensorcheck.files.formats.common.graphs import Node, UseFinder

SCOPES_KEY = "pkg.torch.onnx.name_scopes"  # Of a node's metadata. Its value is a list's repr, from the model to the op.
_WEIGHTED_OP = re.compile("MatMul|Gemm|Conv")


def module_of_node(name: str, scopes: str) -> str:
    """The module's path, or "" if the node does not tell it.

    The TorchScript exporter writes it into the node's name, and repeats a container: /layers/layers.0/q/MatMul.
    """
    if scopes:
        return "".join(re.findall(r"'([^']*)'", scopes)[-2:-1])
    parts = pairwise(name.split("/")[1:] if name.startswith("/") else ())
    return ".".join(part for part, following in parts if not following.startswith(f"{part}."))


def modules_of_weights(names: Iterable[str], users: UseFinder) -> dict[str, str]:
    """Leaves out a weight that several modules use."""
    found = {name: {node.module() for node in _weighted_nodes(name, users)} for name in names}
    return {name: modules.pop() for name, modules in found.items() if len(modules) == 1 and "" not in modules}


def _weighted_nodes(name: str, users: UseFinder) -> Iterator[Node]:
    uses = [node for node, _ in users.nodes_using(name)]
    decoded = [output for node in uses if node.op == "DequantizeLinear" for output in node.outputs]
    uses += [node for output in decoded for node, _ in users.nodes_using(output)]
    return (node for node in uses if _WEIGHTED_OP.search(node.op))
