"""Walks through nested named tuples and dataclasses, by the names of their fields."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Flag, auto
from typing import Annotated, Any, TypeVar, cast

from torch import Tensor

T = TypeVar("T")


class Role(Flag):
    FLOAT64 = auto()  # It stays in float64.
    WORKING = auto()  # It has the dtype of the model's particles.
    BY_PARTICLE = auto()  # Its first axis runs over this rank's particles.
    BY_ROW = auto()  # One of its axes runs over this rank's training rows.


Float64 = Annotated[Tensor, Role.FLOAT64]
Working = Annotated[Tensor, Role.WORKING]
ByParticle = Annotated[Tensor, Role.WORKING | Role.BY_PARTICLE]
ByRow = Annotated[Tensor, Role.FLOAT64 | Role.BY_ROW]
WorkingByRow = Annotated[Tensor, Role.WORKING | Role.BY_ROW]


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
