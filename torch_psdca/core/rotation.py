"""The inputs in their principal directions, where each direction can have its own step.

X is the inputs with a column of ones. A basis is `[d + 1, rank]`, with its least direction first.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import at_once

# Directions in which the inputs' mean square is under this leave the computation. The bound is
# absolute, so that one huge column cannot push the ordinary ones out.
UNSEEN = 1e-9
FEWEST_LEADING = 256  # `leading_directions` keeps at least so many.
DROPPED = 0.03  # It drops at most this share of the variance.


def rotated(inputs: Tensor, basis: Tensor) -> Tensor:
    """X in this basis. It is stored by columns, which makes the products faster."""
    result = inputs.new_empty(basis.shape[1], len(inputs)).T
    precise = basis.double()
    targets = result.split(at_once(inputs.shape[1]))
    for part, target in zip(_parts(inputs), targets, strict=True):
        target.copy_(part @ precise)
    return result


def unrotated(weights: Tensor, basis: Tensor, std: float, generator: torch.Generator) -> Tensor:
    """The training rows say nothing about the other directions, so those are drawn with `std`."""
    if basis.shape[1] == len(basis) or not std:
        return weights @ basis.T
    draws = weights.new_empty(len(weights), len(basis)).normal_(generator=generator).mul_(std)
    correction = weights.addmm(draws, basis, alpha=-1)
    return draws.addmm_(correction, basis.T)


def principal_directions(inputs: Tensor) -> Tensor:
    """The float64 eigenvectors of XᵀX that the rows reach."""
    # The cost is cubic in the columns, and images have many empty ones.
    used = torch.stack([part.any(0) for part in _parts(inputs)]).any(0)
    parts = (part[:, used] for part in _parts(inputs))
    if len(inputs) >= used.sum():
        directions = eigenvectors(_gram(parts) / len(inputs))
    else:  # Working in the rows' span keeps the cost linear in the number of features.
        design = torch.cat(list(parts))
        span = torch.linalg.qr(design.T).Q
        directions = span @ eigenvectors(_gram([design @ span]) / len(inputs))
    basis = directions.new_zeros(len(used), directions.shape[1])
    basis[used] = directions
    return basis


def leading_directions(inputs: Tensor) -> Tensor:
    """The principal ones, without the least of many. Those cost time, and add little."""
    if min(inputs.shape) < FEWEST_LEADING:
        return principal_directions(inputs)
    design = functional.pad(inputs, (0, 1), value=1.0)
    wanted_variance = (1 - DROPPED) * torch.linalg.vector_norm(design, dim=1).square().mean()
    span = _span(design, wanted_variance)
    reduced = design if span is None else design @ span
    # The directions that are kept lie far above the rounding of the inputs' own dtype.
    variances, basis = torch.linalg.eigh(reduced.T @ reduced / len(design))
    variances = variances.flip(0)
    needed = 1 + int((variances.cumsum(0) < wanted_variance).sum())
    seen = int((variances > UNSEEN + torch.finfo(design.dtype).eps * variances.sum()).sum())
    kept: Tensor = basis[:, -min(max(needed, FEWEST_LEADING), seen) :]
    if span is None and 2 * needed > seen:  # Where the least are hardly less, they matter as much.
        kept = basis[:, -seen:]
    return kept if span is None else span @ kept


def products(blocks: Iterable[Tensor]) -> Tensor:
    """XᵀX in float64. Its last entry is the number of rows."""
    return _gram(part for block in blocks for part in _parts(block))


def eigenvectors(mean_products: Tensor, least: float = UNSEEN) -> Tensor:
    """Those of XᵀX/n whose eigenvalues are above `least`."""
    values, vectors = torch.linalg.eigh(mean_products)
    kept: Tensor = vectors[:, values > least]
    return kept


def _span(design: Tensor, wanted_variance: Tensor) -> Tensor | None:
    """Fewer directions that hold this variance, or None if all of them cost as little.

    They come from ever wider random sketches, or else are the rows' own span.
    """
    generator = fixed_stream()
    width = 3 * FEWEST_LEADING // 2
    span: Tensor
    while 4 * width < min(design.shape):  # A sketch takes four products with the rows.
        draws = torch.randn(len(design), width, generator=generator, device="cpu").to(design)
        span = torch.linalg.qr(design.T @ draws).Q
        span = torch.linalg.qr(design.T @ (design @ span)).Q
        if (design @ span).square().sum() > len(design) * wanted_variance:
            return span
        width *= 2
    if len(design) >= design.shape[1]:
        return None
    span = torch.linalg.qr(design.T).Q
    return span


def _gram(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, (part.T @ part for part in parts))


def _parts(inputs: Tensor) -> Iterator[Tensor]:
    """X in float64, some rows at a time."""
    for part in inputs.split(at_once(inputs.shape[1])):
        yield functional.pad(part.double(), (0, 1), value=1.0)
