"""Computes a head's inputs, and leaves no trace on the layers that give them."""

from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_psdca.data.blocks import Blocks
from torch_psdca.data.loaders import TARGETS, generators_restored
from torch_psdca.data.training_set import digest
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.tables.tensors import require_finite

BATCH = 256  # Rows. Fewer take less memory, in more calls.
PROBED, ROUNDING = 16, 1e-3  # Rows whose outputs are watched, and the share that they may be off.


class Fingerprint(NamedTuple):
    """A digest of a backbone's tensors, and a few outputs, which show a change of anything else."""

    digest: str | None
    outputs: Tensor | None = None

    @staticmethod
    def of(backbone: nn.Module | None, x: Blocks, model: MeanFieldNet) -> "Fingerprint":
        if backbone is None:
            return Fingerprint(None)
        first = next(iter(x))
        few = (
            {k: v[:PROBED] for k, v in first.items()} if isinstance(first, dict) else first[:PROBED]
        )
        tensors = (t.detach() for t in chain(backbone.parameters(), backbone.buffers()))
        return Fingerprint(
            digest(tensors), head_inputs(backbone, Blocks.held([few]), model).whole()
        )

    def matches(self, other: "Fingerprint") -> bool:
        if self.outputs is None or other.outputs is None:
            return self.digest == other.digest
        apart = (self.outputs - other.outputs).norm()
        return self.digest == other.digest and bool(apart <= ROUNDING * self.outputs.norm())


def head_inputs(backbone: nn.Module, x: Blocks, model: MeanFieldNet) -> Blocks:
    """`backbone(x)` in eval mode, `[n, d]`, on the CPU."""
    tensors = chain(backbone.parameters(), backbone.buffers(), [model.particles])
    like = next(tensor for tensor in tensors if tensor.is_floating_point())
    modes, parts = {module: module.training for module in backbone.modules()}, []
    try:
        for module in modes:
            module.training = False
        with generators_restored(like.device):
            for block in x:
                for batch in [block] if isinstance(block, dict) else block.split(BATCH):
                    parts.append(_checked(called(backbone, batch, like), model))
    finally:
        for module, training in modes.items():
            module.training = training
    require_finite(inputs := torch.cat(parts), "the backbone's output", inputs.dtype)
    return Blocks.held([inputs])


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
