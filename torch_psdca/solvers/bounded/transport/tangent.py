"""The tangent kernel of a built-in neuron: how a kick to the particles moves the predictions."""

import torch
from torch import Tensor

from torch_psdca.solvers.bounded.feature_maps.closed_form import ClosedForm


class TangentKernel:
    """K_ij = w_i·w_j·(the mean over `positions` of ∇h_i·diag(steps²)·∇h_j), never formed whole.

    One K serves all outputs, so it is that of the combination of outputs that moves most.
    """

    def __init__(
        self, feature_map: ClosedForm, positions: Tensor, steps: Tensor, row_weights: Tensor
    ) -> None:
        neuron, rank, count = feature_map.neuron, feature_map.inputs.shape[1], len(positions)
        activations, gates = feature_map.features(positions)
        values, squares = activations[:, :, 0], gates.square().sum(1, keepdim=True)
        largest = torch.linalg.matrix_norm(gates, 2).square() / squares.sum()
        self._inputs, self._steps = feature_map.inputs, steps[:rank].square()
        self._slopes = neuron.times_slopes((largest * squares / count).sqrt() * row_weights, values)
        tails = neuron.gate_slopes(gates, feature_map.scale) * steps[rank:]
        by_tails = (tails.square().mean(1, keepdim=True) / count).sqrt()
        self._values = values.mul_(by_tails).mul_(row_weights) if tails.shape[1] else values[:0]

    def diagonal(self) -> Tensor:
        norms = torch.cat([part.square() @ self._steps for part in self._inputs.split(4096)])
        slopes, values = (torch.linalg.vecdot(m, m, dim=0) for m in (self._slopes, self._values))
        return torch.addcmul(values, slopes, norms)

    def rows(self, chosen: Tensor) -> Tensor:
        """K[chosen], `[len(chosen), n]`."""
        products = self._slopes[:, chosen].T @ self._slopes
        products *= (self._inputs[chosen] * self._steps) @ self._inputs.T
        return products.addmm_(self._values[:, chosen].T, self._values)
