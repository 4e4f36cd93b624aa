"""Walks through nested named tuples and dataclasses, by the names of their fields."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

from torch import Tensor

T = TypeVar("T")


def members(record: Any) -> dict[str, Any] | None:
    if is_dataclass(record):
        return {entry.name: getattr(record, entry.name) for entry in fields(record)}
    return record._asdict() if hasattr(record, "_asdict") else None


def mapped(record: T, function: Callable[[str, Tensor], Tensor], name: str = "") -> T:
    """With `function` applied to the name and value of each tensor in it, however deep."""
    if isinstance(record, Tensor):
        return cast(T, function(name, record))
    if (found := members(record)) is not None:
        return type(record)(**{key: mapped(value, function, key) for key, value in found.items()})
    if type(record) is tuple:
        return cast(T, tuple(mapped(value, function, name) for value in cast(Any, record)))
    return record
