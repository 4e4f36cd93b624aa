"""Turns the value checks of `torch.distributions` into a log-density of −∞ outside the support.

Such a check would raise at a proposal that MALA only has to reject, and cannot be recorded. Without
it, many distributions give a finite log-density anywhere.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Exponential
from torch.overrides import TorchFunctionMode

_RECORDING = threading.RLock()  # PyTorch's tracer is not safe in two threads at once.


class _Checks(TorchFunctionMode):
    """Collects each check's mask, and lets it pass. A mode holds in its own thread only."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ != "_is_all_true":
            return function(*args, **kwargs or {})
        self.masks.append(args[0].all())
        return True


def supported(log_density: Callable[..., Tensor], strict: bool = True) -> Callable[..., Tensor]:
    """Unless it is `strict`, a failed check is ignored."""

    def checked(*arguments: Tensor) -> Tensor:
        with _Checks() as checks:
            value = log_density(*arguments)
        if not (strict and checks.masks):
            return value
        is_supported = torch.stack(checks.masks).all()
        return value + torch.where(is_supported, 0, -torch.inf).to(value.dtype)

    return checked


@contextmanager
def validation_kept() -> Iterator[None]:
    """With the checks on, and afterwards as they were. `torch.compile` turns them off for good."""
    with _RECORDING:
        with _Checks() as checks:  # PyTorch has no public way to read the setting.
            Exponential(torch.ones((), device="cpu"))
        validating = bool(checks.masks)
        Distribution.set_default_validate_args(True)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(validating)
