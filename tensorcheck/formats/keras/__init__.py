"""Keras's .keras: a zip archive around an HDF5 file of weights."""

from tensorcheck.formats.common.format import Format

WEIGHTS = "model.weights.h5"

FORMAT = Format(
    name="keras",
    package=__name__,
    extensions=(".keras",),
    is_file=lambda sample: sample.has_member(WEIGHTS),
    writable=True,
    lost_in_conversion="the model's configuration, and attributes",
)
