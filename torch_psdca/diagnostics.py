"""Measures of feature learning. Both respect the weights, so copies of a particle count as one."""

from typing import Any

import torch
from torch import Tensor

from torch_psdca.data.arrays import checked_inputs, checked_labels
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.standard import Standard
from torch_psdca.network.model import MeanFieldNet, built_in_layers, columns_of
from torch_psdca.network.neurons import kind_of
from torch_psdca.tables.tensors import as_tensor, require_aligned
from torch_psdca.training.context import plain_mode

__all__ = ["kernel_alignment", "singular_values"]


def singular_values(model: MeanFieldNet) -> Tensor:
    """Those of the first layer, largest first. Its row m is √r_m·w_m, without the bias.

    Their squares are the eigenvalues of E[wwᵀ], so they do not grow with the particle count.
    """
    kind_of(model.neuron).built_in("singular_values")
    with plain_mode(model):
        heads, _ = built_in_layers(model)
        layer = _root_weights(model)[:, None] * heads[:, :-1].to(model.particles)
        values: Tensor = torch.linalg.svdvals(layer)
        return values


def kernel_alignment(model: MeanFieldNet, x: Any, y: Any) -> float:
    """⟨K, yyᵀ⟩/(‖K‖·‖yyᵀ‖), from 0 to 1, for the kernel K(x, x′) = Σ_m r_m·h_m(x)·h_m(x′).

    `y` is `[n]` or `[n, columns]`. One column of 0/1 or bool labels counts as −1/+1.
    """
    with plain_mode(model):
        inputs = checked_inputs(Blocks.held([columns_of(model).codes(x, "x")]), model).whole()
        targets = as_tensor(y, "y")
        targets = checked_labels(targets, len(inputs), model.particles.dtype)
        require_aligned(x=x, y=y)
        standard = Standard.of(model)
        if standard is not None:
            inputs = standard.maps.inputs(inputs)
        if targets.shape[1] == 1 and ((targets == 0) | (targets == 1)).all():
            targets = 2 * targets - 1
        if not targets.any():
            raise ValueError("y is zero in every row, so nothing can align with it")
        targets = (targets / targets.abs().max()).to(model.particles)
        factor = _kernel_factor(model, inputs.to(model.particles))
        # FᵀF is K. FFᵀ has the same norm, and may be smaller.
        wide = factor if len(factor) < len(inputs) else factor.T
        kernel_norm = float((wide @ wide.T).norm())
        target_norm = float((targets.T @ targets).norm())
        product = float((factor @ targets).cpu().double().square().sum())
        return product / (kernel_norm * target_norm) if kernel_norm else 0.0


def _root_weights(model: MeanFieldNet) -> Tensor:
    return model.log_weights.softmax(0).sqrt()


def _kernel_factor(model: MeanFieldNet, inputs: Tensor) -> Tensor:
    """F, `[M, n]` or `[M·K, n]`, such that FᵀF is the kernel, summed over the outputs."""
    activations, gates = kind_of(model.neuron).factors(model.particles, inputs, model.out_features)
    if activations.shape[2] == 1:
        gates = gates.norm(dim=1, keepdim=True)
    scaled = activations * (_root_weights(model)[:, None] * gates)[:, None]
    return scaled.mT.flatten(0, 1)
