"""Ways to run a function of tensors that a chain calls at every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_psdca.samplers.support import validation_kept


class Traced:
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

        with validation_kept():
            module = make_fx(function)(*tensors)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module.forward


class Compiled(Traced):
    """Fuses the recorded operations as well."""

    def _record(self, function: Callable[..., Any], tensors: tuple[Tensor, ...]) -> Any:
        with validation_kept():
            compiled = torch.compile(super()._record(function, tensors), dynamic=False)
            compiled(*tensors)
        return compiled
