"""Signs that a model is used in a way that its optimizer does not know of."""

import torch
from torch import Tensor, nn


def comes_from_parameters(values: Tensor) -> bool:
    """Whether autograd would pass a gradient from these values on to a trainable layer."""
    waiting = [values.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            return True
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return False


def signature(particles: Tensor) -> Tensor:
    """It is not linear, so the mean of several signatures is not that of the mean particles."""
    norm: Tensor = torch.linalg.vector_norm(particles.detach()[:16])
    return norm


def differs_from_signature(particles: Tensor, written: Tensor) -> bool:
    """By more than a change of dtype explains. A signature of 0 is that of unknown particles."""
    before, now = torch.stack([written, signature(particles)]).tolist()
    rounding = 4 * max(torch.finfo(particles.dtype).eps, 1e-5)
    return bool(before and abs(now / before - 1) > rounding)
