"""A dictionary for a program's objects, which keeps none of them alive."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ByIdentity(Generic[Value]):
    """It never hashes or compares a key: arrays cannot be hashed, and torchmetrics' modules compute with `==`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        keys = [reference() for reference, _ in list(self._entries.values())]
        return (key for key in keys if key is not None)

    def get(self, key: Any) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def __getitem__(self, key: Any) -> Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Any, value: Value) -> None:
        entries, address = self._entries, id(key)
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value
