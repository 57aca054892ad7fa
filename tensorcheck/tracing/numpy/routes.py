"""Works out which operands of a call a result's values come from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.tracing.host import routes
from tensorcheck.tracing.host.arrays import Held, arrays_in, is_pandas, package_of, table_behind
from tensorcheck.tracing.host.routes import Route
from tensorcheck.tracing.numpy.library import TABLES, Function, Shape


def operands_in(given: Sequence[Any], column: Any) -> Iterator[Held]:
    """The arrays and numbers among arguments. Of a table that has the result's column, only that column."""
    for value in given:
        is_number = isinstance(value, int | float | complex | np.number) and not isinstance(value, bool)
        if is_number or (type(value) is np.ndarray and value.dtype.kind in "biu"):
            yield Held(value)
        else:
            found = list(arrays_in(value))
            yield from [each for each in found if column is not None and each.column == column] or found


def route_of_call(
    function: Function,
    call: Any,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    operands: Sequence[Held],
    result: Any,
) -> Route:
    given = [function.owner, *arguments, *keywords.values()]
    if any(package_of(each) in TABLES for each in given):
        return route_in_tables(given, result, is_pointwise=function.shape is Shape.POINTWISE)
    if function.shape is Shape.POINTWISE:
        return routes.pointwise
    if function.shape is Shape.REDUCED:
        position = 0 if isinstance(function.owner, np.ndarray) else 1
        is_positional = len(arguments) > position and function.name != "norm"
        return routes.reduced(arguments[position] if is_positional else keywords.get("axis"))
    if function.shape is not Shape.MOVED:
        return routes.anywhere

    def move(ranks: Sequence[Array]) -> Any:
        by_identity = {_identity(held.holder): own for held, own in zip(operands, ranks, strict=True)}
        owner = _with_ranks(function.owner, by_identity)
        method = call if function.owner is None else getattr(owner, function.name)
        others = {key: _with_ranks(value, by_identity) for key, value in keywords.items() if key != "out"}
        return method(*_with_ranks(arguments, by_identity), **others)

    return routes.moved(move)


def _identity(holder: Any) -> Any:
    """A subclass of ndarray is held as a plain view of it."""
    return (
        (holder.__array_interface__["data"][0], holder.shape, holder.strides)
        if isinstance(holder, np.ndarray)
        else id(holder)
    )


def _with_ranks(value: Any, ranks: Mapping[Any, Array]) -> Any:
    """Arguments, with the ranks in the place of each array of floats. Indices, masks and shapes stay as they are."""
    if type(value) in (list, tuple):
        return type(value)(_with_ranks(each, ranks) for each in value)
    if next(arrays_in(value), None) is None:
        return 0.0 if isinstance(value, float | np.floating) else value
    return ranks[_identity(value)].astype(np.float32)


def are_aligned(given: Sequence[Any]) -> bool:
    """Whether tables have the same labels, so that combining them leaves no gaps."""
    tables = [each for each in given if is_pandas(each)]
    widest = max(tables, key=lambda each: each.ndim, default=None)
    return widest is None or all(_has_labels_of(each, widest) for each in tables)


def _has_labels_of(table: Any, widest: Any) -> bool:
    if table.ndim < widest.ndim:
        return any(table.index.equals(axis) for axis in widest.axes)
    return all(own.equals(other) for own, other in zip(table.axes, widest.axes, strict=True))


def route_in_tables(given: Sequence[Any], result: Any, *, is_pointwise: bool) -> Route:
    tables = [table_behind(each) for each in given if package_of(each) in TABLES]
    have_one_layout = len({getattr(each, "dims", None) for each in tables if not isinstance(each, Mapping)}) < 2
    if is_pointwise and have_one_layout and are_aligned(given):
        return routes.pointwise
    rows = _rows_taken(tables[0], result) if tables else None

    def route(ranks: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """A table has gaps for many reasons. So a value whose place says nothing gets the mildest cause."""
        mildest = np.asarray(min(each[each > 0].min() for each in ranks if each.any()))
        if rows is not None:
            ranks = [each[rows] if each.shape == tables[0].shape[:1] else each for each in ranks]
        aligned = [each for each in ranks if each.shape == shape]
        in_place = np.maximum.reduce(aligned) if aligned else np.zeros((), np.uint8)
        return np.where(in_place > 0, in_place, mildest)

    return route


def _rows_taken(table: Any, result: Any) -> Array | None:
    """The position in a pandas table of each row of a result, if it has only rows of that table."""
    if not all(is_pandas(each) for each in (table, result)):
        return None
    if not table.index.is_unique or table.index.nlevels != result.index.nlevels:
        return None
    rows = np.asarray(table.index.get_indexer(result.index))
    return rows if (rows >= 0).all() else None
