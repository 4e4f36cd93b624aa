"""Signs that a model is used in a way that its optimizer does not know of."""

from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

# For a model, a parameter before it that its optimizer does not know of, and that one's version.
_UNNAMED: WeakKeyDictionary[nn.Module, tuple[ref[Tensor], int]] = WeakKeyDictionary()


def parameter_behind(values: Tensor) -> Tensor | None:
    """One of a trainable layer, to which autograd would pass a gradient from these values."""
    waiting = [values.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        variable = getattr(node, "variable", None)
        if isinstance(variable, nn.Parameter):
            return variable
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return None


def watch(model: nn.Module, parameter: Tensor | None) -> None:
    """From now on this one lies before the model. With None, none does."""
    _UNNAMED.pop(model, None)
    if parameter is not None:
        _UNNAMED[model] = ref(parameter), parameter._version


def require_fixed_inputs(model: nn.Module) -> None:
    if model not in _UNNAMED:
        return
    reference, version = _UNNAMED[model]
    parameter = reference()
    if parameter is not None and parameter._version != version:
        raise RuntimeError(
            "the layers before this MeanFieldNet are being trained, so the inputs that PSDCA was "
            "given are out of date. Pass those layers as backbone, with the raw rows as data"
        )


def signature(particles: Tensor) -> Tensor:
    """It is not linear, so the mean of several signatures is not that of the mean particles."""
    norm: Tensor = torch.linalg.vector_norm(particles.detach()[:16])
    return norm


def differs_from_signature(particles: Tensor, written: Tensor) -> bool:
    """By more than a change of dtype explains. A signature of 0 is that of unknown particles."""
    before, now = torch.stack([written, signature(particles)]).tolist()
    rounding = 4 * max(torch.finfo(particles.dtype).eps, 1e-5)
    return bool(before and abs(now / before - 1) > rounding)
