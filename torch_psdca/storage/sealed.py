"""A stored run as one entry of an optimizer's `state`, which is all that some tools keep.

`torch.distributed.checkpoint` takes only numbers and tensors there, and loads a tensor only into
one of its size. A run's tensors change their sizes, so it travels attached to a number.
"""

from typing import Any, Self

import torch
from torch.utils import _pytree

CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}


class Sealed(int):
    """It pickles as a set, which default `torch.load` opens and no tool looks into."""

    content: Any

    def __new__(cls, content: Any) -> Self:
        sealed = super().__new__(cls)
        sealed.content = content
        return sealed

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ([_hashable(self.content)],)


# With `full_state_dict`, that tool takes its device from a tensor in the state.
_pytree.register_pytree_node(
    Sealed, lambda sealed: ([torch.zeros(1, device="cpu")], sealed), lambda _, sealed: sealed
)


def opened(entry: Any) -> Any:
    """The content of a `Sealed`, which may have been pickled."""
    if isinstance(entry, Sealed):
        return entry.content
    (content,) = entry
    is_format_3 = isinstance(entry, tuple | list)  # It had the content as it is, in a tuple.
    return content if is_format_3 else _rebuilt(content)


def _hashable(value: Any) -> Any:
    """Each container becomes a tuple of its name and its items."""
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return name, *map(_hashable, value.items() if isinstance(value, dict) else value)
    return value


def _rebuilt(value: Any) -> Any:
    return CONTAINERS[value[0]](map(_rebuilt, value[1:])) if isinstance(value, tuple) else value
