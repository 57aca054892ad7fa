"""The other files of a model's folder."""

import json
import os
import shutil
from collections.abc import Mapping
from typing import Any

from tensorcheck.core.dtypes import DType
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.formats.common.sinks import output_file
from tensorcheck.formats.common.writer import Edit
from tensorcheck.formats.discover import Found
from tensorcheck.storage.stores import Region, open_store

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # Those in which transformers can build a model.


def copy(source: str, destination: str) -> None:
    if os.path.isfile(source):
        shutil.copyfile(source, destination)
        return
    with output_file(destination) as file:
        file.append(Region.of(open_store(source)))


def rewritten(found: Found, edits: Mapping[TensorFile, Mapping[Tensor, Edit]]) -> dict[str, bytes]:
    """The new content of each shard index and config.json that a cast outdates."""
    casts = {file: {t: e.dtype for t, e in each.items() if e.dtype is not t.dtype} for file, each in edits.items()}
    growth = {
        os.path.normpath(file.path): sum(
            tensor.size * dtype.bits // 8 - tensor.nbytes for tensor, dtype in each.items()
        )
        for file, each in casts.items()
    }
    contents = {}
    for index in found.indexes:
        metadata = index.content.get("metadata")
        change = sum(growth.get(os.path.normpath(shard), 0) for shard in index.shards)
        if change and isinstance(metadata, dict) and isinstance(metadata.get("total_size"), int):
            new = metadata | {"total_size": metadata["total_size"] + change}
            contents[index.located.path] = index.content | {"metadata": new}
    for path in (located.path for located in found.others):
        if os.path.basename(path) == "config.json":
            beside = [file for file in casts if os.path.dirname(file.path) == os.path.dirname(path)]
            dtype = _model_dtype({tensor: casts[file].get(tensor) for file in beside for tensor in file.tensors})
            if dtype and (config := _with_dtype(path, dtype)):
                contents[path] = config
    return {path: (json.dumps(content, indent=2) + "\n").encode() for path, content in contents.items()}


def _model_dtype(casts: Mapping[Tensor, DType | None]) -> str | None:
    """A loader casts every weight to the configuration's type, which must not undo an --exclude."""
    tied = {tensor.tie for tensor, dtype in casts.items() if dtype and tensor.tie}
    weights = [t for t in casts if t.role == "data" and t.dtype.inexact and (casts[t] or t.tie not in tied)]
    names = {(casts[tensor] or tensor.dtype).name for tensor in weights}
    return name if any(casts.values()) and len(names) == 1 and (name := names.pop()) in _MODEL_DTYPES else None


def _with_dtype(path: str, name: str) -> Any:
    """The configuration with the new dtype, in its sub-models' too. None if it names none, or is not JSON."""

    def retype(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {key: name for key in ("dtype", "torch_dtype") if fields.get(key) in _MODEL_DTYPES}

    try:
        store = open_store(path)
        text = store.read(0, store.size)
        config = json.loads(text, object_hook=retype)
    except (OSError, ValueError):
        return None
    return config if config != json.loads(text) else None
