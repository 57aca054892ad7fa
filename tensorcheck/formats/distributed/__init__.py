"""PyTorch's distributed checkpoints: a pickle of metadata, and files of pieces that are each a small checkpoint."""

import re

from tensorcheck.formats.common.format import Format


def is_metadata(name: str) -> bool:
    """Ranks that do not coordinate each write their own."""
    return bool(re.fullmatch(r"(__\d+)?\.metadata", name))


FORMAT = Format(
    name="pytorch-distributed",
    package=__name__,
    is_folder=lambda names: any(name.endswith(".distcp") for name in names),
    owns=lambda name: name.endswith(".distcp") or is_metadata(name),
    lost_in_conversion="the sharding, and every value that is not a tensor",
)
