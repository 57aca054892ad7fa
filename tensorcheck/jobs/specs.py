"""Turns NAME=SPEC into arrays: a tensor of a file, a literal, or seeded random values."""

import ast
import math
import os
import re
from collections.abc import Sequence

import numpy as np

from tensorcheck import encodings
from tensorcheck.checks.policy import Policy
from tensorcheck.core import locations, syntax, words
from tensorcheck.core.dtypes import FLOAT64, Array, DType, from_numpy
from tensorcheck.core.errors import ReadError, UsageError
from tensorcheck.core.tensor import ReadOptions, Tensor
from tensorcheck.formats.common.sinks import ArraySink
from tensorcheck.formats.table import folder_format, open_file
from tensorcheck.jobs.inputs import Inputs
from tensorcheck.jobs.pipeline.readings import Readings
from tensorcheck.measure.engine import Engine
from tensorcheck.numerics.cast import cast
from tensorcheck.numerics.decode import is_missing
from tensorcheck.storage.stores import open_handles

MOST_VALUES = 1 << 30


def read_inputs(specs: Sequence[str], dtype: DType | None, seed: int, options: ReadOptions) -> dict[str, Array]:
    """Without `dtype`, a file's tensor keeps its type, and all else is float64."""
    inputs: dict[str, Array] = {}
    for position, text in enumerate(specs):
        name, _, spec = text.partition("=")
        if not name.isidentifier() or not spec:
            raise UsageError(f"'{text}' is not NAME=SPEC, as in x=a.npy, x=[1,0] or x=random:2x3")
        if name in inputs:
            raise UsageError(f"the input {name} is given twice")
        if spec.startswith("random:"):
            values = _random(spec, np.random.default_rng([seed, position]), dtype or FLOAT64)
        else:
            values = _literal(spec) if _is_literal(spec) else _from_file(spec, options)
        inputs[name] = _converted(name, values, dtype) if dtype else values
    return inputs


def _converted(name: str, values: Array, target: DType) -> Array:
    source = from_numpy(values.dtype)
    if source is None or not source.inexact:
        return values
    converted = cast(values.view(source.storage), source, target, "error")
    if converted.beyond is not None or converted.imaginary is not None:
        raise UsageError(f"the input {name} does not fit {target}")
    return converted.block.view(target.to_numpy())


def _random(spec: str, random: np.random.Generator, dtype: DType) -> Array:
    if not re.fullmatch(r"random:(\d{1,10}(x\d{1,10}){0,31})?", spec):
        raise UsageError(f"'{spec}' is not a shape, as in random:2x4x3")
    shape = tuple(map(int, re.findall(r"\d+", spec)))
    _check_size(spec, math.prod(length or 1 for length in shape))
    # Kept from 0 and 1 by enough that rounding does not reach them.
    parts = random.uniform(dtype.epsilon, 1 - dtype.epsilon, (1 + (dtype.kind == "complex"), *shape))
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "complex" else parts[0])


def _check_size(spec: str, size: int) -> None:
    if size > MOST_VALUES:
        raise UsageError(f"{spec} has {size:,} values. Expressions run in memory, on at most {MOST_VALUES:,}")


def _is_literal(spec: str) -> bool:
    return not os.path.exists(spec) and bool(re.fullmatch(r"([-+\d.,eEj\s\[\]()]|nan|inf|true|false)+", spec, re.I))


def _literal(spec: str) -> Array:
    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            word = node.id.lower()
            return ast.Constant(word == "true" if word in ("true", "false") else float(word))

    try:
        values = np.asarray(ast.literal_eval(Words().visit(syntax.parse(spec.strip()))))
        return values if values.dtype.kind in "bc" else values.astype(float)
    except (ValueError, TypeError, OverflowError):
        raise UsageError(f"'{spec}' is neither a file nor a rectangular array of numbers") from None


def _from_file(spec: str, options: ReadOptions) -> Array:
    # Both a path and a tensor's name may hold colons.
    skip = len(host[0]) if (host := re.match(r"\w+://[^/]*", spec)) else 0
    cuts = [len(spec), *(at for at, char in enumerate(spec) if char == ":" and at >= skip)]
    cut = next((cut for cut in cuts if os.path.exists(spec[:cut])), cuts[1] if cuts[1:] else cuts[0])
    path, name = locations.location(spec[:cut]), spec[cut + 1 :]
    with open_handles():
        file = open_file(path, options, folder_format(os.listdir(path)) if os.path.isdir(path) else None)
        encodings.decode([file], as_stored=options.as_stored)
        tensors = {tensor.name: tensor for tensor in file.tensors}
        for problem in file.problems:
            if problem.tensor is None or not name or problem.tensor == name:
                raise ReadError(f"{file.path}: {problem.message}")
        if not name and len(tensors) == 1:
            (name,) = tensors
        if name not in tensors and name.lstrip("/") not in tensors:
            hint = words.suggestion(name, tensors) or f". It has {words.listing(list(tensors)) or 'none'}"
            raise UsageError(
                f"{file.path} has no tensor '{name}'{hint}" if name else f"name a tensor, as in FILE:TENSOR{hint}"
            )
        engine = Engine()
        values = _load(f"{path}:{name}", tensors.get(name) or tensors[name.lstrip("/")], engine)
        for problem in Inputs.of(file).audit(engine):
            raise ReadError(f"{file.path}: {problem.message}")
        return values


def _load(spec: str, tensor: Tensor, engine: Engine) -> Array:
    _check_size(spec, tensor.size)
    if tensor.gaps and tensor.gaps.is_loss:
        raise ReadError(f"{spec} is only partly written")
    values = np.empty(tensor.shape, tensor.dtype.storage)
    Readings(Policy(), engine).write([], {tensor: ArraySink(values)}, [], "Reading")
    if tensor.missing is not None and is_missing(values, tensor.missing).any():
        raise ReadError(f"{spec} has missing values, whose fill value an expression would take for data")
    return values.view(tensor.dtype.to_numpy())
