"""The particles' weights r_m."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import uniform
from torch_psdca.core.records import Float64

# Particles are selected once the effective sample size is under this share of them. A higher one
# keeps the weights more even, and makes more copies.
SELECT_BELOW = 0.7


class Tilts(NamedTuple):
    """For each of the `lengths`, what tilting the weights by that much of an energy would give."""

    lengths: Tensor
    effective_sizes: Tensor
    log_totals: Tensor


@dataclass(frozen=True)
class Weights:
    """Normalised float64 log-weights, `[M]`, or `[candidates, M]` for several weightings."""

    log: Float64

    # `tilts` tries so many lengths, each this share of the last. Finer ones waste less of a range.
    tilts_tried: ClassVar[int] = 64
    shortening: ClassVar[float] = 0.8

    @staticmethod
    def equal(count: int, device: torch.device) -> "Weights":
        return Weights(torch.full((count,), -math.log(count), dtype=torch.float64, device=device))

    def __len__(self) -> int:
        return self.log.shape[-1]

    @cached_property
    def values(self) -> Tensor:
        return self.log.exp()

    @cached_property
    def effective_size(self) -> Tensor:
        return 1 / self.values.square().sum(-1)

    def tilted(self, energy: Tensor) -> "Weights":
        """These weights times exp(−energy), normalised."""
        return Weights((self.log - energy).log_softmax(-1))

    def tilts(self, energy: Tensor) -> Tilts:
        """Try the whole of `energy`, and ever smaller shares of it."""
        powers = torch.arange(self.tilts_tried, dtype=energy.dtype, device=energy.device)
        lengths = self.shortening**powers
        leading = lengths.view(-1, *[1] * energy.ndim)
        exponents = self.log.addcmul(leading, energy, value=-1)
        peaks = exponents.amax(-1, keepdim=True)
        # Terms under exp(−100) change no sum, and would be slow to compute.
        terms = exponents.sub_(peaks).clamp_(min=-100).exp_()
        totals = terms.sum(-1)
        return Tilts(
            lengths=lengths,
            effective_sizes=(totals / torch.linalg.vector_norm(terms, dim=-1)).square(),
            log_totals=totals.log() + peaks[..., 0],
        )

    def select(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw `count` parents systematically: particle m has count·r_m copies, rounded."""
        cumulative = self.values.cumsum(-1)
        total = cumulative[..., -1:]
        offset = uniform(total.shape, total, generator)
        points = torch.arange(count, device=self.log.device) + offset
        # The last edge is left out, so a sum that rounds low cannot give an index past the end.
        edges = cumulative[..., :-1].contiguous()
        return torch.searchsorted(edges, points * (total / count), right=True)

    def resampled(self, count: int, generator: torch.Generator) -> tuple[Tensor, "Weights"]:
        """Parents and equal weights. While these weights are even enough, nothing changes."""
        parents = self.select(count, generator)
        equal = Weights.equal(count, self.log.device)
        if count != len(self):
            return parents, equal
        is_even = (self.effective_size >= SELECT_BELOW * count)[..., None]
        themselves = torch.arange(count, device=self.log.device)
        return themselves.where(is_even, parents), Weights(self.log.where(is_even, equal.log))

    def shared(self, count: int) -> Tensor:
        """The log-weights of `count` rows that repeat these particles in turn."""
        parents = torch.arange(count, device=self.log.device) % len(self)
        copies = (count - 1 - parents) // len(self) + 1
        return self.log[parents] - copies.double().log()
