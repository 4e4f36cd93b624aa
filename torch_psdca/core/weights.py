"""The particles' weights r_m."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_psdca.core.randomness import uniform

SELECT_BELOW = 0.7  # Of the particles. Higher keeps weights more even, and makes more copies.
SHORTENING, TRIALS = 0.8, 64  # Lengths of a tilt. Finer ones waste less of the allowed range.


@dataclass(frozen=True)
class Weights:
    """Normalised float64 log-weights, `[M]`, or `[candidates, M]` for several weightings."""

    log: Tensor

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

    def trials(self, energy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Lengths up to 1. For a tilt by each times `energy`, the effective size and log sum."""
        lengths = SHORTENING ** torch.arange(TRIALS, dtype=energy.dtype, device=energy.device)
        exponents = self.log.addcmul(lengths.view(-1, *[1] * energy.ndim), energy, value=-1)
        peaks = exponents.amax(-1, keepdim=True)
        # Terms this small change no sum, and would be slow to compute.
        terms = exponents.sub_(peaks).clamp_(min=-100).exp_()
        totals = terms.sum(-1)
        sizes = (totals / torch.linalg.vector_norm(terms, dim=-1)).square()
        return lengths, sizes, totals.log() + peaks[..., 0]

    def select(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw `count` parents systematically: particle m has count·r_m copies, rounded."""
        cumulative = self.values.cumsum(-1)
        total = cumulative[..., -1:]
        points = torch.arange(count, device=self.log.device) + uniform(
            total.shape, total, generator
        )
        # The last edge is left out, so a sum that rounds low cannot give an index past the end.
        edges = cumulative[..., :-1].contiguous()
        return torch.searchsorted(edges, points * (total / count), right=True)

    def resampled(self, count: int, generator: torch.Generator) -> tuple[Tensor, "Weights"]:
        """Parents and equal weights. While these weights are even enough, nothing changes."""
        parents, equal = self.select(count, generator), Weights.equal(count, self.log.device)
        if count != len(self):
            return parents, equal
        even = (self.effective_size >= SELECT_BELOW * count)[..., None]
        themselves = torch.arange(count, device=self.log.device)
        return themselves.where(even, parents), Weights(self.log.where(even, equal.log))

    def shared(self, count: int) -> Tensor:
        """The log-weights of `count` rows that repeat these particles in turn."""
        parents = torch.arange(count, device=self.log.device) % len(self)
        copies = (count - 1 - parents) // len(self) + 1
        return self.log[parents] - copies.double().log()
