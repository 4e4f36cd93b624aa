"""Records are nested dataclasses and named tuples. Each tensor's annotation says what it is.

That is how a run's state is shared out among ranks, cast and stored. A tensor that is annotated as
a plain `Tensor` has no role, and walking through its record raises an error.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from enum import Flag, auto
from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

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
    """A record's fields by name, or None for anything else."""
    if is_dataclass(record):
        return {entry.name: getattr(record, entry.name) for entry in fields(record)}
    if hasattr(record, "_asdict"):
        return dict(record._asdict())
    return None


def mapped(record: T, function: Callable[[Role, Tensor], Tensor]) -> T:
    """A copy, with `function` applied to the role and the value of each tensor, however deep."""
    found = members(record)
    if found is None:
        return record
    kind: type = type(record)
    for name, value in found.items():
        if isinstance(value, Tensor):
            found[name] = function(_role(kind, name), value)
        else:
            found[name] = mapped(value, function)
    return cast(T, kind(**found))


def tensors(record: Any, wanted: Callable[[Role], bool]) -> list[Tensor]:
    """Those with a `wanted` role, in the order of the fields."""
    found = []

    def collect(role: Role, values: Tensor) -> Tensor:
        if wanted(role):
            found.append(values)
        return values

    mapped(record, collect)
    return found


def with_tensors(record: T, wanted: Callable[[Role], bool], new: Iterable[Tensor]) -> T:
    """A copy, with these in place of what `tensors` gives."""
    remaining = iter(new)
    return mapped(record, lambda role, values: next(remaining) if wanted(role) else values)


@cache
def _role(kind: type, name: str) -> Role:
    annotation = get_type_hints(kind, include_extras=True)[name]
    for alternative in (annotation, *get_args(annotation)):  # The field may be optional.
        for mark in get_args(alternative):
            if isinstance(mark, Role):
                return mark
    raise TypeError(f"{kind.__name__}.{name} holds a tensor, but its annotation gives no role")
