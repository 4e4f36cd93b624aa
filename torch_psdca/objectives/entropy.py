"""The Kozachenko–Leonenko nearest-neighbour entropy, for weighted particles."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.sizes import at_once

# A particle's own weight overstates the density around it, and its neighbour's understates it.
# With this share of the first, noise in the weights cancels to first order.
OWN_SHARE = 1 - 0.5**0.5
# At least this share of the particles must be distinct, as it is after any selection. The spacing
# of a few clusters would pass for a large entropy, where the truth is −∞.
LEAST_DISTINCT = 0.25


def entropy(particles: Tensor, weights: Tensor) -> float:
    """−E[log q] for the density q that `particles`, `[M, p]`, stand for with these `weights`.

    Copies of a particle, up to rounding, count as one, with their weights summed.
    """
    kept = weights > 0
    points = particles[kept].double()
    distinct, parents = _first_copies(points).unique(return_inverse=True)
    points = points[distinct]
    count, width = points.shape
    if count < max(2, LEAST_DISTINCT * len(parents)):
        raise ValueError(
            f"only {count} of {len(parents)} particles are distinct. The nearest-neighbour entropy "
            f"needs at least two distinct particles, and {LEAST_DISTINCT:.0%} of all"
        )
    masses = points.new_zeros(count).index_add_(0, parents, weights[kept].double())
    masses /= masses.sum()

    neighbours = _nearest_neighbours(points - points.mean(0))
    radii = (points - points[neighbours]).norm(dim=1)
    log_ball = width / 2 * math.log(math.pi) - math.lgamma(width / 2 + 1)
    local_mass = masses[neighbours].lerp(masses, OWN_SHARE) * count / (count - 1)
    log_density = local_mass.log() - log_ball - width * radii.log() - np.euler_gamma
    return -float(masses @ log_density)


def _first_copies(points: Tensor) -> Tensor:
    """Copies differ by rounding, once a float32 product has rotated them."""
    found = []
    for chunk in points.split(at_once(len(points))):
        same = torch.cdist(chunk, points) <= ROUNDING * chunk.norm(dim=1, keepdim=True)
        found.append(same.byte().argmax(1))
    return torch.cat(found)


def _nearest_neighbours(points: Tensor) -> Tensor:
    found = []
    length = at_once(len(points))
    for start in range(0, len(points), length):
        distances = torch.cdist(points[start : start + length], points)
        distances.diagonal(start).fill_(math.inf)
        found.append(distances.argmin(1))
    return torch.cat(found)
