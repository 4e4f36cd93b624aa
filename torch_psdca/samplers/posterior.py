"""A user's log-likelihood and log-prior as a finite sum, for many chains at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from torch_psdca.samplers.finite_sum import Step

EVALUATED_AT_ONCE = 2**19  # Chains times rows. Fewer take less memory, in more operations.


def eager(function: Callable[..., Any], *tensors: Tensor, **constants: Any) -> Any:
    """The plainest way to run a function of tensors that a chain calls at every step."""
    return function(*tensors, **constants)


@dataclass(frozen=True, eq=False)
class Posterior:
    """f = −log prior(θ) − Σ_i log likelihood(θ, row i). Both functions take one flat θ, `[p]`."""

    log_likelihood: Callable[..., Tensor]
    log_prior: Callable[[Tensor], Tensor]
    data: tuple[Tensor, ...]
    run: Callable[..., Any] = eager

    @property
    def size(self) -> int:
        return len(self.data[0])

    def energy_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        length = max(1, EVALUATED_AT_ONCE // len(positions))
        terms = (
            self.run(self._terms, positions, *part, shared=True, weight=1.0, prior=i == 0)
            for i, part in enumerate(zip(*(c.split(length) for c in self.data), strict=True))
        )
        energy, gradient = reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), terms)
        return energy, gradient

    def fused(self, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        if len(tensors[0]) * self.size > EVALUATED_AT_ONCE:  # Its graph would repeat every part.
            return step(*tensors, target=self)
        results: tuple[Tensor, ...] = self.run(step, *tensors, target=self._eager)
        return results

    def gradient(self, positions: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return self.energy_and_gradient(positions)[1]
        gradient: Tensor = self.run(self._batch_gradient, positions, rows, *self.data)
        return gradient

    def prior_gradient(self, positions: Tensor) -> Tensor:
        gradient: Tensor = self.run(self._prior_gradient, positions)
        return gradient

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        gradients: Tensor = self.run(self._row_gradients, positions, rows, *self.data)
        return gradients

    def total(self, row_gradients: Tensor, rows: Tensor) -> Tensor:
        return row_gradients.sum(1)

    @cached_property
    def _eager(self) -> "Posterior":
        return replace(self, run=eager)

    def _terms(
        self, positions: Tensor, *batch: Tensor, shared: bool, weight: float, prior: bool
    ) -> tuple[Tensor, Tensor]:
        rows, chains = (None, *[0] * len(batch)), (0, *[None] * len(batch))
        if shared:  # With the rows outermost, their product with θ needs no transposed copy.
            each = torch.vmap(torch.vmap(self.log_likelihood, chains), rows)
        else:
            each = torch.vmap(torch.vmap(self.log_likelihood, rows))

        def log_density(leaf: Tensor) -> Tensor:
            value: Tensor = weight * each(leaf, *batch).sum(0 if shared else 1)
            return value + torch.vmap(self.log_prior)(leaf) if prior else value

        return _descend(log_density, positions)

    def _batch_gradient(self, positions: Tensor, rows: Tensor, *data: Tensor) -> Tensor:
        batch, weight = _take(data, rows), self.size / rows.shape[-1]
        return self._terms(positions, *batch, shared=rows.ndim == 1, weight=weight, prior=True)[1]

    def _prior_gradient(self, positions: Tensor) -> Tensor:
        return _descend(torch.vmap(self.log_prior), positions)[1]

    def _row_gradients(self, positions: Tensor, rows: Tensor, *data: Tensor) -> Tensor:
        axes = (0, *[None if rows.ndim == 1 else 0] * len(data))
        each, batch = torch.vmap(torch.vmap(self.log_likelihood), axes), _take(data, rows)
        copies = positions[:, None].expand(-1, rows.shape[-1], -1)
        return _descend(lambda leaf: each(leaf, *batch), copies)[1]


def _take(data: tuple[Tensor, ...], rows: Tensor) -> list[Tensor]:
    return [column.index_select(0, rows.flatten()).unflatten(0, rows.shape) for column in data]


def _descend(log_density: Callable[[Tensor], Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    """−log_density, and its gradient."""
    with torch.enable_grad():
        leaf = positions.detach().requires_grad_()
        energy = -log_density(leaf)
        if not energy.requires_grad:  # A flat prior.
            return energy, torch.zeros_like(positions)
        (gradient,) = torch.autograd.grad(energy.sum(), leaf, materialize_grads=True)
    return energy.detach(), gradient
