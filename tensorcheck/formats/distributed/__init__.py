"""PyTorch's distributed checkpoints: a pickle of metadata, and files of pieces that are each a small checkpoint."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="pytorch-distributed",
    package=__name__,
    is_folder=lambda names: any(name.endswith(".distcp") for name in names),
    owns=lambda name: name.endswith(".distcp") or name == ".metadata",
    lost_in_conversion="the sharding, and every value that is not a tensor",
)
