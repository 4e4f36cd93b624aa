"""What a Langevin sampler asks of its target, and the drawing of minibatches from it."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]


class FiniteSum(Protocol):
    """exp(−f) with f = (1/n) Σ f_i, where f_i is the prior's term plus n times row i's own.

    `positions` is `[chains, p]`. `rows` is `[chains, b]`, or `[b]` if the chains share them, or
    None for all n.
    """

    @property
    def size(self) -> int:
        """n."""

    def energy_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """f, `[chains]`, and ∇f."""

    def fused(self, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`step(*tensors, target=self)`, compiled as a whole where the target is compiled."""

    def gradient(self, positions: Tensor, rows: Tensor | None) -> Tensor:
        """The mean of ∇f_i over `rows`."""

    def prior_gradient(self, positions: Tensor) -> Tensor: ...

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        """The gradients of the rows' own terms, `[chains, b, s]`, in any linear code of width s."""

    def total(self, row_gradients: Tensor, rows: Tensor) -> Tensor:
        """Their sum over the rows, decoded to `[chains, p]`."""


def minibatches(
    size: int, batch_size: int, chains: tuple[int, ...], generator: torch.Generator
) -> Iterator[Tensor]:
    """Minibatches without end, each `[*chains, batch_size]` and uniform without replacement.

    Each is a window at its own random place on a shuffled ring of the rows. Every row is as likely
    to be in it whatever the shuffle, so the errors of different chains and steps are uncorrelated.
    A shuffle serves about `size` rows, which keeps the cost of a row constant.
    """
    device = generator.device
    steps = math.ceil(size / math.prod(chains, start=batch_size))
    while True:
        ring = torch.randperm(size, generator=generator, device=device)
        windows = torch.cat([ring, ring[: batch_size - 1]]).unfold(0, batch_size, 1)
        places = torch.randint(size, (steps, *chains), generator=generator, device=device)
        rows = windows[places]
        yield from (rows[step] for step in range(steps))
