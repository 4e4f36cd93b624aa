"""How much rounding to allow for, where less precision may be used, and guards against it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

ROUNDING = 1e-6  # The relative error that a few operations in float32 can leave.
LOSS_ROUNDING = 10 * ROUNDING  # The relative error of a loss that computes in float32.
NARROWEST = 24  # With fewer directions, the casts to bfloat16 take what the products save.
FULL = ("ieee", "none")  # Of a backend's `fp32_precision`.
HALVES = (torch.float16, torch.bfloat16)


class Precise(nn.Module):
    """A module that stays in float32 when the model around it is cast to half precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def precisely(values: Tensor) -> Tensor:
            result = fn(values)
            return values.to(result.device) if result.dtype in HALVES else result

        return super()._apply(precisely, recurse)  # type: ignore[no-untyped-call, no-any-return]


def at_least_float32(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALVES else values


def with_float64(device: torch.device) -> torch.device:
    """This device, or the CPU in place of Apple's MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def bfloat16_pays(inputs: Tensor) -> bool:
    """By what the hardware has and never by a timing, so that a seed fixes the bits."""
    if inputs.dtype != torch.float32 or inputs.shape[1] < NARROWEST:
        return False
    if inputs.device.type == "cuda":
        return torch.cuda.get_device_capability(inputs.device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return inputs.device.type == "cpu" and bool(has_instructions)


class _Guard:
    """A context in which `change` has set some of PyTorch's settings.

    They are the whole process's, so only the last thread to leave puts them back.
    """

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._change(self._restore)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._restore.close()


def _exact_products(restore: ExitStack) -> None:
    """Undo any lower precision that the user has allowed."""
    cuda = torch.backends.cuda.matmul
    backends: list[Any] = [cuda, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    _set(restore, cuda, "allow_bf16_reduced_precision_reduction", False)
    if any(backend.fp32_precision not in FULL for backend in backends):
        for backend in backends:
            restore.callback(_put_back, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # PyTorch has no answer once the newer API was used.
            overall = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, overall)
        torch.set_float32_matmul_precision("highest")  # It keeps both APIs readable.


def _exact_convolutions(restore: ExitStack) -> None:
    """cuDNN has TF32 on by default, for recurrent layers too."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    _set(restore, cudnn, "deterministic", True)
    _set(restore, cudnn, "benchmark", False)
    backends = [cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn]
    lowered = [backend for backend in backends if backend.fp32_precision not in FULL]
    for backend in lowered:
        restore.callback(_put_back_if_changed, backend, backend.fp32_precision)
    with suppress(RuntimeError):  # As for products.
        _set(restore, cudnn, "allow_tf32", False)
    for backend in lowered:
        backend.fp32_precision = "ieee"


def _set(restore: ExitStack, backend: Any, name: str, value: bool) -> None:
    before = getattr(backend, name)
    if before != value:
        restore.callback(setattr, backend, name, before)
        setattr(backend, name, value)


def _put_back_if_changed(backend: Any, setting: str) -> None:
    if backend.fp32_precision != setting:
        _put_back(backend, setting)


def _put_back(backend: Any, setting: str) -> None:
    """A setting that the backend inherited from `torch.backends` stays inherited."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != setting:
        backend.fp32_precision = setting


full_precision = _Guard(_exact_products)
exact_convolutions = _Guard(_exact_convolutions)  # Only a user's neuron or backbone has any.
