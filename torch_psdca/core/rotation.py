"""The inputs in their principal directions, where each direction can have its own step."""

from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

# Directions in which the inputs' mean square is under this leave the computation. The bound is
# absolute, so that one huge column cannot push the ordinary ones out.
UNSEEN = 1e-9
FEWEST_LEADING, DROPPED = 256, 0.03  # Directions that are kept, and the share of the variance not.
ROTATED_AT_ONCE = 2**20  # Numbers of the inputs. Fewer take less memory, in more operations.


def rotated(inputs: Tensor, basis: Tensor) -> Tensor:
    """The inputs, with a column of ones, in this basis. Products are faster by columns."""
    result, precise = inputs.new_empty(basis.shape[1], len(inputs)).T, basis.double()
    for part, out in zip(_parts(inputs), result.split(_length(inputs)), strict=True):
        out.copy_(part @ precise)
    return result


def unrotated(weights: Tensor, basis: Tensor, std: float, generator: torch.Generator) -> Tensor:
    """The training rows say nothing about the other directions, so those are drawn with `std`."""
    if basis.shape[1] == len(basis) or not std:
        return weights @ basis.T
    draws = weights.new_empty(len(weights), len(basis)).normal_(generator=generator).mul_(std)
    return draws.addmm_(weights.addmm(draws, basis, alpha=-1), basis.T)


def principal_directions(inputs: Tensor) -> Tensor:
    """The float64 eigenvectors of XᵀX that the rows reach, where X has a column of ones."""
    # The cost is cubic in the columns, and images have many empty ones.
    used = torch.stack([part.any(0) for part in _parts(inputs)]).any(0)
    parts = (part[:, used] for part in _parts(inputs))
    if len(inputs) >= used.sum():
        directions = _leading_eigenvectors(parts, len(inputs))
    else:  # Working in the rows' span keeps the cost linear in the number of features.
        design = torch.cat(list(parts))
        span = torch.linalg.qr(design.T).Q
        directions = span @ _leading_eigenvectors([design @ span], len(inputs))
    basis = directions.new_zeros(len(used), directions.shape[1])
    basis[used] = directions
    return basis


def leading_directions(inputs: Tensor) -> Tensor:
    """The principal ones, without the least of many. Those cost time, and add little."""
    width = FEWEST_LEADING
    design, generator = functional.pad(inputs, (0, 1), value=1.0), torch.Generator().manual_seed(0)
    while 2 * (width := 3 * width // 2) < min(design.shape):  # A random sketch will do.
        span = torch.randn(len(design), width, generator=generator, device="cpu").to(design)
        span = torch.linalg.qr(design.T @ (design @ torch.linalg.qr(design.T @ span).Q)).Q
        if (sketch := design @ span).square().sum() > (1 - DROPPED) * design.square().sum():
            basis: Tensor = span.double() @ _leading_eigenvectors([sketch.double()], len(design))
            break
    else:
        basis = principal_directions(inputs)
    sizes = (design @ basis.to(design)).square().sum(0).flip(0)
    needed = 1 + int((sizes.cumsum(0) < (1 - DROPPED) * design.square().sum()).sum())
    return basis[:, -max(needed, FEWEST_LEADING) :]


def products(blocks: Iterable[Tensor]) -> Tensor:
    """XᵀX in float64, where X has a column of ones."""
    return reduce(torch.add, (part.T @ part for block in blocks for part in _parts(block)))


def eigenvectors(products: Tensor, everything: bool) -> Tensor:
    values, vectors = torch.linalg.eigh(products / products[-1, -1])
    kept: Tensor = vectors if everything else vectors[:, values > UNSEEN]
    return kept


def _leading_eigenvectors(parts: Iterable[Tensor], rows: int) -> Tensor:
    values, vectors = torch.linalg.eigh(reduce(torch.add, (part.T @ part for part in parts)) / rows)
    leading: Tensor = vectors[:, values > UNSEEN]
    return leading


def _parts(inputs: Tensor) -> Iterator[Tensor]:
    """X in float64, some rows at a time."""
    for part in inputs.split(_length(inputs)):
        yield functional.pad(part.double(), (0, 1), value=1.0)


def _length(inputs: Tensor) -> int:
    return max(1, ROTATED_AT_ONCE // inputs.shape[1])
