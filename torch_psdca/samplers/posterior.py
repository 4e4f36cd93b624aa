"""A user's log-likelihood and log-prior as a finite sum, for many chains at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once
from torch_psdca.samplers.finite_sum import Step


def eager(function: Callable[..., Any], *tensors: Tensor, **constants: Any) -> Any:
    """The plainest way to run a function of tensors that a chain calls at every step."""
    return function(*tensors, **constants)


@dataclass(frozen=True, eq=False)
class Posterior:
    """f = −log prior(θ) − Σ_i log likelihood(θ, row i). Both functions take one flat θ, `[p]`.

    `run` calls the functions of tensors that a step needs, and may record or compile them.
    """

    log_likelihood: Callable[..., Tensor]
    log_prior: Callable[[Tensor], Tensor]
    data: tuple[Tensor, ...]
    run: Callable[..., Any] = eager

    @property
    def size(self) -> int:
        return len(self.data[0])

    def energy_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        length = at_once(len(positions))
        parts = zip(*(column.split(length) for column in self.data), strict=True)
        energy, gradient = self.run(self._terms, positions, *next(parts), with_prior=True)
        for part in parts:
            more_energy, more_gradient = self.run(self._terms, positions, *part, with_prior=False)
            energy = energy + more_energy
            gradient = gradient + more_gradient
        return energy, gradient

    def fused(self, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        chains = len(tensors[0])
        if self.size > at_once(chains):  # Its graph would repeat every part.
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
        self,
        positions: Tensor,
        *batch: Tensor,
        with_prior: bool,
        is_shared: bool = True,
        weight: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """f and ∇f from a batch with this `weight`. The chains share it, or each has its own."""
        over_rows = (None, *[0] * len(batch))
        over_chains = (0, *[None] * len(batch))
        if is_shared:  # With the rows outermost, their product with θ needs no transposed copy.
            likelihoods = torch.vmap(torch.vmap(self.log_likelihood, over_chains), over_rows)
        else:
            likelihoods = torch.vmap(torch.vmap(self.log_likelihood, over_rows))
        row_axis = 0 if is_shared else 1

        def log_density(leaf: Tensor) -> Tensor:
            value: Tensor = weight * likelihoods(leaf, *batch).sum(row_axis)
            return value + torch.vmap(self.log_prior)(leaf) if with_prior else value

        return _descend(log_density, positions)

    def _batch_gradient(self, positions: Tensor, rows: Tensor, *data: Tensor) -> Tensor:
        _, gradient = self._terms(
            positions,
            *_take(data, rows),
            with_prior=True,
            is_shared=rows.ndim == 1,
            weight=self.size / rows.shape[-1],
        )
        return gradient

    def _prior_gradient(self, positions: Tensor) -> Tensor:
        return _descend(torch.vmap(self.log_prior), positions)[1]

    def _row_gradients(self, positions: Tensor, rows: Tensor, *data: Tensor) -> Tensor:
        """Each row gets a copy of θ, so that one backward pass keeps their gradients apart."""
        chain_axis = None if rows.ndim == 1 else 0
        likelihoods = torch.vmap(torch.vmap(self.log_likelihood), (0, *[chain_axis] * len(data)))
        batch = _take(data, rows)
        copies = positions[:, None].expand(-1, rows.shape[-1], -1)
        return _descend(lambda leaf: likelihoods(leaf, *batch), copies)[1]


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
