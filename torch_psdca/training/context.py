"""What every entry point needs of the caller's PyTorch settings and of the model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torch_psdca.core.precision import exact_convolutions, full_precision
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import kind_of


@contextmanager
def plain_mode(model: MeanFieldNet) -> Iterator[None]:
    """Shut out the caller's grad mode, inference mode, autocast and lower precision."""
    device_type = model.particles.device.type
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device_type, enabled=False),
        full_precision(),
        nullcontext() if kind_of(model.neuron).closed_form else exact_convolutions(),
    ):
        yield


def require_full_precision(model: MeanFieldNet) -> None:
    if model.particles.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"PSDCA needs float32 or float64 particles, got {model.particles.dtype}: half "
            "precision is too coarse for its Metropolis test. Call model.float(), and use "
            "autocast for a fast forward pass"
        )


def require_unfrozen(model: MeanFieldNet, method: str) -> None:
    if not model.particles.requires_grad:
        raise ValueError(
            f"{method} cannot train a frozen model. Call model.requires_grad_(True) first"
        )


def trainable(model: Any, optimizer: str) -> MeanFieldNet:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if not isinstance(model, MeanFieldNet):
        raise TypeError(
            f"{optimizer} takes the MeanFieldNet itself, not its parameters or a wrapper such as "
            f"DistributedDataParallel. Got {type(model).__name__}"
        )
    require_full_precision(model)
    return model
