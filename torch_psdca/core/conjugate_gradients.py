"""Conjugate gradients, for a symmetric positive system that is known only by its products."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Iterate(NamedTuple):
    """`squared_residual` is in the norm that the preconditioner gives."""

    solution: Tensor
    squared_residual: Tensor


def conjugate_gradients(
    system: Callable[[Tensor], Tensor],
    residual: Tensor,
    *,
    start: Tensor | None = None,
    precondition: Callable[[Tensor], Tensor] = lambda residual: residual,
    axes: tuple[int, ...] | None = None,
    least_eigenvalue: float = 0.0,
) -> Iterator[Iterate]:
    """Yield ever better z for `system(z)` = b, without end. It never waits for a GPU.

    Args:
        residual: b − `system(start)`. The `start` is 0 by default.
        precondition: An approximate inverse of the system.
        axes: Those that one system spans. Along the others lie separate systems, each with its own
            steps. By default there is one system.
        least_eigenvalue: A lower bound for the preconditioned system. It limits the steps, where
            rounding in the products would make them too long.
    """
    solution = torch.zeros_like(residual) if start is None else start
    direction = precondition(residual)
    norm = (residual * direction).sum(axes)
    while True:
        image = system(direction)
        curvature = (direction * image).sum(axes).maximum(least_eigenvalue * norm)
        length = _ratio(norm, curvature)
        solution = solution + length * direction
        residual = residual - length * image
        improved = precondition(residual)
        previous_norm = norm
        norm = (residual * improved).sum(axes)
        yield Iterate(solution, norm.sum())
        direction = improved + _ratio(norm, previous_norm) * direction


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """A system that is solved exactly gives 0/0, and stays where it is."""
    return (above / below).nan_to_num(0, 0, 0)
