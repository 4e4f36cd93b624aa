"""Calls a user's loss on the model's device, where any tensors that it holds are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Place = Callable[[], Tensor]


@dataclass(frozen=True)
class Placed:
    """`place` gives a tensor on that device. Results come back to that of the first argument."""

    function: Callable[..., Tensor]
    place: Place | None

    def __call__(self, first: Tensor, second: Any) -> Tensor:
        device = first.device if self.place is None else self.place().device
        second = second.to(device) if isinstance(second, Tensor) else second
        result = self.function(first.to(device), second)
        return result.to(first.device) if isinstance(result, Tensor) else result
