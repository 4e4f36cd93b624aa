"""Estimates v of ∇f, from Zou, Xu and Gu (UAI 2018). Each is called once a step."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once
from torch_psdca.samplers.finite_sum import FiniteSum

Estimator = Callable[[Tensor], Tensor]


class Minibatch:
    """The mean of ∇f_i over the next batch."""

    def __init__(self, target: FiniteSum, batches: Iterator[Tensor | None]) -> None:
        self._target = target
        self._batches = batches

    def __call__(self, positions: Tensor) -> Tensor:
        return self._target.gradient(positions, next(self._batches))


class Anchored:
    """A batch's gradient, less the same rows' at an anchor, plus `at_anchor`'s estimate there."""

    def __init__(
        self, target: FiniteSum, batches: Iterator[Tensor], at_anchor: Estimator, every: int
    ) -> None:
        self._target = target
        self._batches = batches
        self._at_anchor = at_anchor
        self._every = every
        self._steps = 0

    def __call__(self, positions: Tensor) -> Tensor:
        is_due = self._steps % self._every == 0
        self._steps += 1
        if is_due:  # At the anchor itself, the batch's two gradients would cancel.
            self._anchor = positions
            self._gradient = self._at_anchor(positions)
            return self._gradient
        rows = next(self._batches)
        # One call for both points costs little more than one for each.
        if rows.ndim == 2:  # Each chain has rows of its own.
            rows = rows.repeat(2, 1)
        here, there = self._target.gradient(torch.cat([positions, self._anchor]), rows).chunk(2)
        return here - there + self._gradient


class Stored:
    """A batch's gradient, less those rows' stored gradients, plus the mean of all stored ones.

    The table starts from `positions`. The prior's gradient is exact, so it is not stored.
    """

    def __init__(self, target: FiniteSum, batches: Iterator[Tensor], positions: Tensor) -> None:
        self._target = target
        self._batches = batches
        self._chains = torch.arange(len(positions), device=positions.device)[:, None]
        # In float64, because it is only ever updated by differences.
        self._total = torch.zeros_like(positions, dtype=torch.float64)
        everything = torch.arange(target.size, device=positions.device)
        for part, rows in enumerate(everything.split(at_once(len(positions)))):
            gradients = target.row_gradients(positions, rows)
            if part == 0:
                self._table = gradients.new_empty(len(positions), target.size, gradients.shape[2])
            self._table[:, rows] = gradients
            self._total += target.total(gradients, rows)

    def __call__(self, positions: Tensor) -> Tensor:
        target = self._target
        rows = next(self._batches)
        gradients = target.row_gradients(positions, rows)
        change = target.total(gradients - self._table[self._chains, rows], rows)
        estimate = target.prior_gradient(positions) + self._total.to(positions.dtype)
        self._table[self._chains, rows] = gradients
        self._total += change
        return estimate.add_(change, alpha=target.size / rows.shape[-1])
