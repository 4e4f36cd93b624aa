"""Computes a head's inputs, and leaves no trace on the layers that give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_psdca.core.precision import exact_convolutions
from torch_psdca.data.blocks import Blocks, rows_of
from torch_psdca.data.generators import generators_restored
from torch_psdca.data.loaders import BATCH, TARGETS
from torch_psdca.data.training_set import digest
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.tables.tensors import require_finite

PROBED = 16  # The outputs on so many rows are watched for a change.
UNCHANGED = 1e-3  # They may differ by this share, since a GPU's kernels need not repeat their bits.


class Fingerprint(NamedTuple):
    """A digest of a backbone's tensors, and a few outputs, which show a change of anything else."""

    digest: str | None
    outputs: Tensor | None = None

    @staticmethod
    def of(backbone: nn.Module | None, x: Blocks, model: MeanFieldNet) -> "Fingerprint":
        if backbone is None:
            return Fingerprint(digest=None)
        tensors = chain(backbone.parameters(), backbone.buffers())
        probed = Blocks.held([rows_of(next(iter(x)), slice(PROBED))])
        return Fingerprint(
            digest=digest(tensor.detach() for tensor in tensors),
            outputs=head_inputs(backbone, probed, model).whole(),
        )

    def matches(self, other: "Fingerprint") -> bool:
        if self.digest != other.digest:
            return False
        if self.outputs is None or other.outputs is None:
            return True
        return bool((self.outputs - other.outputs).norm() <= UNCHANGED * self.outputs.norm())


def head_inputs(backbone: nn.Module, x: Blocks, model: MeanFieldNet) -> Blocks:
    """`backbone(x)` in eval mode, `[n, d]`, on the CPU."""
    tensors = chain(backbone.parameters(), backbone.buffers(), [model.particles])
    like = next(tensor for tensor in tensors if tensor.is_floating_point())
    parts = []
    with _in_eval_mode(backbone), generators_restored(like.device), exact_convolutions():
        for block in x:
            batches = [block] if isinstance(block, dict) else block.split(BATCH)
            parts += [_checked(called(backbone, batch, like), model) for batch in batches]
    inputs = torch.cat(parts)
    require_finite(inputs, "the backbone's output", inputs.dtype)
    return Blocks.held([inputs])


@contextmanager
def _in_eval_mode(backbone: nn.Module) -> Iterator[None]:
    """Each layer gets its own mode back. `train` and `eval` would set all of them alike."""
    modes = {layer: layer.training for layer in backbone.modules()}
    try:
        for layer in modes:
            layer.training = False
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def called(backbone: nn.Module, x: Any, like: Tensor) -> Any:
    """On a copy, since a layer may work in place. A dict holds keyword arguments."""

    def placed(values: Tensor) -> Tensor:
        dtype = like.dtype if values.is_floating_point() else values.dtype
        return values.to(like.device, dtype, copy=True)

    if isinstance(x, Tensor):
        return backbone(placed(x))
    return backbone(**{name: placed(values) for name, values in x.items() if name not in TARGETS})


def _checked(outputs: Any, model: MeanFieldNet) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs[0].numel() != model.in_features:
        found = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise ValueError(
            f"the backbone must give in_features={model.in_features} numbers a row, but gave "
            f"{found}"
        )
    return outputs.reshape(len(outputs), -1).to("cpu", model.particles.dtype)
