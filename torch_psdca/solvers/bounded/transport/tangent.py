"""The tangent kernel of a built-in neuron: how a kick to the particles moves the predictions."""

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once
from torch_psdca.solvers.bounded.feature_maps import ClosedForm


class TangentKernel:
    """K_ij = w_i·w_j·(the mean over `positions` of ∇h_i·diag(steps²)·∇h_j), never formed whole.

    It has a part through the heads (w, b) and a part through the tails. One K serves all outputs,
    so it is that of the combination of outputs that moves most.
    """

    def __init__(
        self, feature_map: ClosedForm, positions: Tensor, steps: Tensor, row_weights: Tensor
    ) -> None:
        neuron = feature_map.neuron
        count = len(positions)
        head_steps, tail_steps = steps.tensor_split([feature_map.inputs.shape[1]])
        features = feature_map.features(positions)
        activations = features.activations[:, :, 0]
        self._inputs = feature_map.inputs
        self._square_steps = head_steps.square()

        gate_sizes = features.gates.square().sum(1, keepdim=True)
        leading_share = torch.linalg.matrix_norm(features.gates, 2).square() / gate_sizes.sum()
        head_factors = (leading_share * gate_sizes / count).sqrt()
        self._by_heads = neuron.times_slopes(head_factors * row_weights, activations)

        self._by_tails = activations[:0]
        if feature_map.tail_width:
            gate_moves = neuron.gate_slopes(features.gates, feature_map.scale) * tail_steps
            tail_factors = (gate_moves.square().mean(1, keepdim=True) / count).sqrt()
            self._by_tails = activations.mul_(tail_factors).mul_(row_weights)

    def diagonal(self) -> Tensor:
        parts = self._inputs.split(at_once(self._inputs.shape[1]))
        input_norms = torch.cat([part.square() @ self._square_steps for part in parts])
        heads = torch.linalg.vecdot(self._by_heads, self._by_heads, dim=0)
        tails = torch.linalg.vecdot(self._by_tails, self._by_tails, dim=0)
        return torch.addcmul(tails, heads, input_norms)

    def rows(self, chosen: Tensor) -> Tensor:
        """K[chosen], `[len(chosen), n]`."""
        products = self._by_heads[:, chosen].T @ self._by_heads
        products *= (self._inputs[chosen] * self._square_steps) @ self._inputs.T
        return products.addmm_(self._by_tails[:, chosen].T, self._by_tails)
