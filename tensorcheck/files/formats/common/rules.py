"""The rules that readers and writers apply themselves, since a file's header is enough to judge them."""

from tensorcheck.core.findings import Kind, Rule

NONFINITE = Rule(
    "nonfinite",
    Kind.FACT,
    "A tensor holds NaN or Inf. In a diff, only one side has it. `nan`, `inf`, `+inf` and `-inf` accept one kind",
)
PYTHON_FLOAT = Rule(
    "python-float",
    Kind.FACT,
    "A Python number in a checkpoint's dicts or lists is NaN, or a setting in config.json or GGUF's metadata is",
)
SUSPECT_NUMBER = Rule(
    "suspect-number",
    Kind.GUESS,
    "A Python number named like a loss is Inf, or is NaN as an object's attribute. A `.pt2` program has a literal NaN. "
    "In a run, a Python number becomes Inf",
)
NO_DATA = Rule("no-data", Kind.FACT, "A meta or lazy tensor has no values, or a file has no tensor that is not empty")
UNWRITTEN = Rule(
    "unwritten",
    Kind.FACT,
    "Values were never written: HDF5 chunks, or whole rows or the end of a variable that hold the initial fill. "
    "Under a CF `_FillValue` or `missing_value` they are gaps instead",
)
STOPS_EARLY = Rule("stops-early", Kind.FACT, "A variable ends before its time axis does")
MISSING_TAIL = Rule(
    "missing-tail", Kind.GUESS, "A variable ends early along an unlimited dimension that is not time, or at stations"
)
INCOMPLETE = Rule("incomplete", Kind.FACT, "A quantized weight lacks a part, or has one that does not fit")
ATTRIBUTES = Rule(
    "attributes",
    Kind.FACT,
    "In a diff, the units or calendars differ, or the same dimensions come in another order. In any file, "
    "`scale_factor` or `add_offset` is not a number",
)
OTHER_ATTRIBUTES = Rule(
    "other-attributes",
    Kind.GUESS,
    "In a diff, dimensions are renamed, numeric attributes differ, or only one side has units. In any file, "
    "`valid_range` is reversed",
)
DANGLING_LINK = Rule("dangling-link", Kind.GUESS, "A soft link inside an HDF5 file leads nowhere")

DROPPED = Rule(
    "dropped", Kind.GUESS, "The output's format cannot hold a member without numbers, or writes missing values as NaN"
)
DTYPE_LOST = Rule("dtype-lost", Kind.GUESS, "The output's format cannot name the type, so reading it needs a flag")
FILTER = Rule("filter", Kind.GUESS, "A lossy HDF5 filter is dropped, as it would round the new values again")


UNKNOWN_DATA = Rule("unknown-data", Kind.GUESS, "Binary data of an unknown format, which may or may not hold numbers")
