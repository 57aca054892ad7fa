"""Descriptions of tensors and of the files that hold them. They hold no values."""

import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tensorcheck.core import locations
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.findings import Fate, Finding, Item, Rule, failed
from tensorcheck.core.source import Source, Store

if TYPE_CHECKING:
    from tensorcheck.core.checksums import Checksum
    from tensorcheck.core.clock import Clock
    from tensorcheck.core.packing import Packing
Role = Literal["data", "optimizer", "counter", "index", "coordinate", "encoding", "constant", "gradient", "date"]

NOT_UNDERSTOOD = "quantized in a way that is not understood"


class Gaps(NamedTuple):
    """The elements that a file does not store, such as absent chunks. A source's blocks leave them out."""

    size: int
    fill: Array  # The value that a reader gets in their place, as a 0-d array.
    first: Shape  # The index of the first of them.
    are_values: bool = False  # True if they are real values equal to the fill, and False if they were never written.
    may_be_values: bool = False  # True if the format cannot tell which. They are then not counted, but may be copied.

    @property
    def is_loss(self) -> bool:
        """Whether the elements were certainly never written."""
        return not (self.are_values or self.may_be_values)


class Encoded(NamedTuple):
    """How a decoded tensor's values are computed from the stored codes."""

    stored: "Tensor"
    name: str  # The decoded tensor's name, such as `up.weight` for the codes `up.qweight`.
    label: str  # The encoding in words, such as "GPTQ int4".
    parts: frozenset[str] = frozenset()  # The names of its scales, zero points and other stored parts.
    scales: Sequence["Tensor"] = ()  # The parts that multiply the codes, each with the dtype that its bits mean.
    packing: "Packing | None" = None  # Set for CF variables, which can be packed again, and None for quantized weights.


class Labels(NamedTuple):
    """The attributes and dimension names of an array or a group, which a diff compares."""

    units: str | None = None
    dimensions: tuple[str, ...] = ()
    numbers: Mapping[str, Array] = {}  # Its numeric attributes.
    calendar: str | None = None
    texts: Mapping[str, str] = {}  # Its text attributes.


class SparseIndex(NamedTuple):
    """The tensors that say where a sparse tensor's values belong."""

    coordinates: Sequence["Tensor"]  # Each tensor has one coordinate per value, or one such row for each axis.
    row_starts: "Tensor | None" = None  # In a compressed layout, the position of each row's first value.


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """What a file says of one tensor, and the source of its values."""

    name: str
    dtype: DType
    source: Source
    role: Role = "data"
    tie: Hashable = None  # A key that tied tensors share, as they are names of the same stored values.
    missing: Array | None = None  # Values that mean "no measurement".
    nan_is_fill: bool = False  # Whether the file declares NaN as its fill value.
    gaps: Gaps | None = None
    stored_as: str | None = None  # The name of a block-quantized type such as Q4_K, which is read as floats.
    quantized_bytes: int = 0  # The size in the file of a tensor of such a type.
    encoding: str | None = None  # In words, an encoding that was not applied to the values.
    sparse_index: "SparseIndex | None" = None  # Set for a sparse tensor's values, if an index may occur twice.
    origin: Any = None  # What the format's writer needs to know.
    encoded: Encoded | None = None
    is_scale: bool = False
    scaled_codes: "Tensor | None" = None  # For a scale of a decoded tensor: the stored codes that it multiplies.
    is_opaque: bool = False  # Whether it looks quantized, but in a layout that we cannot decode.
    attributes: Mapping[str, Any] | None = None  # The attributes that have a meaning in the CF conventions.
    dimensions: tuple[str, ...] = ()  # The full path of each axis's dimension.
    time_axis: int | None = None  # The time axis, or else an unlimited one.
    has_true_time_axis: bool = False  # Whether `time_axis` is known to be time, and the data is not from stations.
    is_at_stations: bool = False  # Whether `time_axis` is known to be time, and the data is from stations.
    times: "Tensor | None" = None  # The coordinate along `time_axis`.
    clock: "Clock | None" = None  # Set if its numbers are dates or time spans.
    declares_fill: bool = False  # Whether it has a CF `_FillValue` or `missing_value`.
    valid_range: tuple[float, float] | None = None  # Declared for stored floats. A side with no limit is infinite.
    default_fill: Any = None  # netCDF's default fill value, if it applies although the file does not declare it.
    initial_fill: float | None = None  # HDF5's own `fillvalue`. It marks unwritten elements, not declared gaps.
    row_lengths: int | None = None  # For ragged data, a digest of the lengths of its rows.
    aliases: tuple[str, ...] = ()  # Other names that a glob may match.
    key: str | None = None  # The key under which its framework restores it, if that is not its name.
    shape: Shape = field(init=False)
    size: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.shape = self.source.shape
        self.size = math.prod(self.shape)
        self.nbytes = self.dtype.bytes_for(self.size)

    def mark_opaque(self) -> None:
        self.is_opaque, self.encoding = True, NOT_UNDERSTOOD

    @property
    def stored(self) -> "Tensor":
        """The tensor as the file holds it, before any decoding."""
        return self.encoded.stored if self.encoded else self

    @property
    def stored_bytes(self) -> int:
        """The size in the file, before any compression. `nbytes` is the size of the decoded values."""
        return self.quantized_bytes if self.stored_as else self.stored.nbytes

    @property
    def unwritten(self) -> Gaps | None:
        """The gaps, unless they are known to be real values."""
        return self.gaps if self.gaps and not self.gaps.are_values else None

    @property
    def may_have_gaps(self) -> bool:
        """Whether its file's conventions give it a way to mark a value as missing."""
        return self.attributes is not None and (self.nan_is_fill or self.missing is not None)

    @property
    def gap_axis(self) -> int | None:
        """The axis along which its gaps are followed. The times themselves should have none."""
        is_time = self.has_true_time_axis or self.is_at_stations
        return self.time_axis if is_time and self.may_have_gaps and not self.clock else None

    @property
    def decoded_name(self) -> str:
        return self.encoded.name if self.encoded else self.name

    @property
    def packing(self) -> "Packing | None":
        return self.encoded.packing if self.encoded else None

    @property
    def is_quantized(self) -> bool:
        return self.encoded is not None and self.encoded.packing is None


class Part(Protocol):
    """A further file or folder that holds some of a TensorFile's values."""

    path: str

    def check_unchanged(self) -> None: ...


@dataclass(eq=False, repr=False)
class TensorFile:
    """What a reader found in a file's header."""

    path: str
    format: str
    store: Store | None = None
    parts: list[Part] = field(default_factory=list)  # The other files that its values lie in.
    tensors: list[Tensor] = field(default_factory=list)
    siblings: list[str] = field(default_factory=list)  # The names of the files beside it that it needs.
    others: list[Item] = field(default_factory=list)  # The members that are not among the tensors.
    findings: list[Finding] = field(default_factory=list)  # What the header alone shows.
    # By member, the checksums that are always verified. Any other member is verified when its values are read.
    checksums: dict[str, "Checksum"] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # For each optimizer, by the prefix of its tensors' names: its parameter groups. A group maps each parameter's
    # number to its name, or to None if no name was saved.
    optimizers: dict[str, list[dict[int, str | None]]] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)  # Python numbers that may be metrics, such as a loss.
    settings: dict[str, float] = field(default_factory=dict)  # All its plain numbers, if the options keep them.
    # Python numbers that are Inf, or are a NaN attribute of an object. Healthy checkpoints have these.
    tolerated_numbers: dict[str, float] = field(default_factory=dict)
    origin: Any = None  # What the format's writer or decoder needs to know.
    is_netcdf: bool = False
    has_conventions_applied: bool = False
    feature_type: str = ""  # The CF attribute `featureType`.
    is_picture: bool = False  # Then it is checked only if the user names it.
    subclasses: dict[str, str] = field(default_factory=dict)  # By name, the class of each PyTorch tensor subclass.
    ties: dict[str, str] = field(default_factory=dict)  # Maps each tied name that was not saved to the name that was.
    labels: Callable[[], Mapping[str, Labels]] = dict  # Reads the Labels of every array and group, by name.
    modules: Callable[[], Mapping[str, str]] = dict  # Reads in which module a graph uses each stored weight.
    is_outdated: bool = False  # Whether `tensors` no longer matches the file, as after --decode.

    @property
    def stem(self) -> str:
        """The file's name without folder or extension. A tensor that has no name of its own gets this one."""
        return locations.unquoted(self.path, os.path.splitext(os.path.basename(self.path))[0])

    def coordinate(self, dimension: str) -> Tensor | None:
        """The vector that has a dimension's name. In memory, a dot stands between a group and its members."""
        names = dimension, dimension.replace("/", ".")
        return next((each for each in self.tensors if each.name in names and len(each.shape) == 1), None)

    @property
    def problems(self) -> list[Item]:
        return [item for item in self.others if item.fate is Fate.FAILED]

    @property
    def skipped(self) -> list[Item]:
        return [item for item in self.others if item.fate is Fate.NO_NUMBERS and item.message]

    def skip(self, name: str, what: str = "") -> None:
        """Records a member that holds no numbers. The report lists it only if `what` describes it."""
        self.others.append(Item(Fate.NO_NUMBERS, self.path, name, what))

    def not_read(self, name: str | None, why: str) -> None:
        """Records a member that holds numbers in a form that cannot be read."""
        self.others.append(Item(Fate.NOT_READ, self.path, name, why))

    def unknown(self, name: str | None, what: str) -> None:
        """Records a member that may or may not hold numbers."""
        self.others.append(Item(Fate.UNKNOWN, self.path, name, what))

    def fail(self, name: str | None, message: str) -> None:
        """Records a member that is damaged or absent."""
        self.others.append(failed(self.path, name, message))

    def report(self, rule: Rule, name: str | None, message: str, **details: Any) -> None:
        self.findings.append(rule.finding(self.path, name, message, **details))


class ReadOptions(NamedTuple):
    assume_dtype: DType | None = None  # The dtype of raw bytes, where the file does not record one.
    follow_external: bool = False  # Whether references may leave the file's folder tree.
    as_stored: bool = False  # Whether packed and quantized tensors are left undecoded.
    reads_dates: bool = False  # Whether arrays of dates are tensors. A clip or a cast only copies them.
    keeps_settings: bool = False  # Whether all numbers outside of tensors are kept, for a diff.
