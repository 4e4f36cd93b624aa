"""Conjugate gradients, for a system that is known only by its products."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def conjugate_gradients(
    system: Callable[[Tensor], Tensor], right_side: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield ever better z for `system(z)` = `right_side`, each with its squared residual.

    The system is symmetric, and at least the identity.
    """
    solution, residual, direction = torch.zeros_like(right_side), right_side, right_side
    norm = residual.square().sum()
    tiny = torch.finfo(residual.dtype).tiny
    while True:
        image = system(direction)
        # The true denominator is at least `norm`. The bound guards against rounding, and 0/0.
        length = norm / torch.maximum((direction * image).sum(), norm + tiny)
        solution = solution.addcmul(length, direction)
        residual = residual.addcmul(length, image, value=-1)
        previous, norm = norm, residual.square().sum()
        yield solution, norm
        direction = residual.addcmul(norm / (previous + tiny), direction)
