"""Ways to run a function of tensors that a chain calls at every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution


class Eager:
    def __call__(self, function: Callable[..., Any], *tensors: Tensor, **constants: Any) -> Any:
        return function(*tensors, **constants)


class Traced(Eager):
    """Records the operations once for each shape, and replays them.

    On a minibatch, `vmap` and autograd take longer than the operations that they arrange.
    """

    def __init__(self) -> None:
        self._graphs: dict[object, Callable[..., Any]] = {}

    def __call__(self, function: Callable[..., Any], *tensors: Tensor, **constants: Any) -> Any:
        key = (function, *(tensor.shape for tensor in tensors), *constants.values())
        if key not in self._graphs:
            self._graphs[key] = self._record(lambda *own: function(*own, **constants), tensors)
        return self._graphs[key](*tensors)

    def _record(self, function: Callable[..., Any], tensors: tuple[Tensor, ...]) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

        # A check of values cannot be recorded, and would stop MALA at a proposal that it rejects.
        validating = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            module = make_fx(function, _error_on_data_dependent_ops=False)(*tensors)
        finally:
            Distribution.set_default_validate_args(validating)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module.forward


class Compiled(Traced):
    """Fuses the recorded operations as well."""

    def _record(self, function: Callable[..., Any], tensors: tuple[Tensor, ...]) -> Any:
        return torch.compile(super()._record(function, tensors), dynamic=False)
