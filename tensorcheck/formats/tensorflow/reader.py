"""Tells TensorFlow's files apart. Any one of a checkpoint stands for all."""

import os

from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats.tensorflow import SHARD, bundle, graph
from tensorcheck.storage.stores import Region


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    name = os.path.basename(file.path)
    if SHARD.search(name):
        file.siblings = [SHARD.sub(".index", name)]
    elif name.lower().endswith(".index"):
        bundle.read(file, region)
    else:
        graph.read(file, region)
