"""How much rounding to allow for, where bfloat16 may be used, and a guard against it elsewhere."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

ROUNDING = 1e-6  # The relative error that a few operations in float32 can leave.
LOSS_ROUNDING = 10 * ROUNDING  # The relative error of a loss that computes in float32.
NARROWEST = 24  # With fewer directions, the casts to bfloat16 take what the products save.


def bfloat16_pays(inputs: Tensor) -> bool:
    """By what the hardware has and never by a timing, so that a seed fixes the bits."""
    if inputs.dtype != torch.float32 or inputs.shape[1] < NARROWEST:
        return False
    if inputs.device.type == "cuda":
        return torch.cuda.get_device_capability(inputs.device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return inputs.device.type == "cpu" and bool(has_instructions)


@contextmanager
def full_precision() -> Iterator[None]:
    """Undo any lower precision that the user has allowed in products, for a while."""
    cuda = torch.backends.cuda.matmul
    backends: list[Any] = [cuda, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        if cuda.allow_bf16_reduced_precision_reduction:
            restore.callback(setattr, cuda, "allow_bf16_reduced_precision_reduction", True)
            cuda.allow_bf16_reduced_precision_reduction = False
        if any(backend.fp32_precision not in ("ieee", "none") for backend in backends):
            for backend in backends:
                restore.callback(_put_back, backend, backend.fp32_precision)
            with suppress(RuntimeError):  # PyTorch has no answer once the newer API was used.
                overall = torch.get_float32_matmul_precision()
                restore.callback(torch.set_float32_matmul_precision, overall)
            torch.set_float32_matmul_precision("highest")  # It keeps both APIs readable.
        yield


def _put_back(backend: Any, setting: str) -> None:
    """A setting that the backend inherited from `torch.backends` stays inherited."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != setting:
        backend.fp32_precision = setting
