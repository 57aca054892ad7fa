"""The .pt2 archives of torch.export."""

from tensorcheck.formats.common.format import Format

FORMAT = Format(
    name="pt2",
    package=__name__,
    extensions=(".pt2",),
    is_file=lambda sample: sample.has_member("archive_format") or sample.has_member("serialized_exported_program.json"),
    lost_in_conversion="the program",
)
