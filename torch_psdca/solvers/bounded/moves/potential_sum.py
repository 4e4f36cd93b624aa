"""The potential U as a finite sum over the training rows."""

import torch
from torch import Tensor

from torch_psdca.network.neurons import BuiltIn
from torch_psdca.samplers.finite_sum import Step
from torch_psdca.samplers.posterior import Posterior
from torch_psdca.solvers.bounded.feature_maps import Autograd
from torch_psdca.solvers.bounded.feature_maps.chunked import unchunked
from torch_psdca.solvers.bounded.potential import Potential

GATHERED_AT_ONCE = 2**20  # Numbers of the particles' own rows. Fewer stay cached, in more calls.


class PotentialSum:
    """Row i's own term is g_i·h_i(θ)/(nλ2). Work counts in proportion to the rows touched."""

    def __init__(self, potential: Potential) -> None:
        feature_map = unchunked(potential.feature_map)
        assert isinstance(feature_map, Autograd), "explicit samplers keep the user's coordinates"
        self._potential, self.size = potential, len(feature_map.inputs)
        neuron, inputs = feature_map.neuron, feature_map.inputs
        duals = feature_map.scale * potential.scaled_duals
        self._rows: _BuiltInRows | Posterior
        if isinstance(neuron, BuiltIn):
            self._rows = _BuiltInRows(neuron, inputs, duals)
        else:
            self._rows = Posterior(
                lambda theta, x, g: -neuron.factors(theta[None], x[None], len(g)).pair(g[None])[0],
                lambda theta: theta.new_zeros(()),
                (inputs, duals),
            )

    def energy_and_gradient(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cloud, gradient = self._potential.gradient(positions)
        return self._potential.energy(cloud), gradient

    def fused(self, step: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        return step(*tensors, target=self)

    def gradient(self, positions: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return self._potential.gradient(positions)[1]
        self._count(positions, rows)
        return self._rows.gradient(positions, rows) + self.prior_gradient(positions)

    def prior_gradient(self, positions: Tensor) -> Tensor:
        return positions / self._potential.prior_std**2

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        self._count(positions, rows)
        return self._rows.row_gradients(positions, rows)

    def total(self, row_gradients: Tensor, rows: Tensor) -> Tensor:
        return self._rows.total(row_gradients, rows)

    def _count(self, positions: Tensor, rows: Tensor) -> None:
        self._potential.work += len(positions) * rows.shape[-1] / self.size


class _BuiltInRows:
    """A row's gradient by (w, b) is a number times (x, 1), so that number and the gates' do."""

    def __init__(self, neuron: BuiltIn, inputs: Tensor, duals: Tensor) -> None:
        self._neuron, self._inputs, self._duals = neuron, inputs, duals

    def gradient(self, positions: Tensor, rows: Tensor) -> Tensor:
        total = self.total(self.row_gradients(positions, rows), rows)
        return total.mul_(len(self._inputs) / rows.shape[-1])

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        width = self._inputs.shape[1]
        weights, biases, tails = positions.tensor_split([width, width + 1], dim=1)
        neuron, duals = self._neuron, self._duals[rows]
        activations = neuron.activate_doubled_(2 * (self._products(weights, rows) + biases))[
            :, :, None
        ]
        gates = neuron.gates(tails)[:, None]
        by_sums = neuron.times_slopes((duals * gates).sum(2, keepdim=True), activations)
        return torch.cat([by_sums, duals * activations * neuron.gate_slopes(gates)], dim=2)

    def total(self, row_gradients: Tensor, rows: Tensor) -> Tensor:
        by_sums = row_gradients[:, :, 0]
        if rows.ndim == 1:
            by_weights = by_sums @ self._inputs[rows]
        else:
            by_weights = torch.nn.functional.embedding_bag(
                rows, self._inputs, mode="sum", per_sample_weights=by_sums.contiguous()
            )
        return torch.cat([by_weights, row_gradients.sum(1)], dim=1)

    def _products(self, weights: Tensor, rows: Tensor) -> Tensor:
        """w·x, `[M, b]`."""
        if rows.ndim == 1:
            return weights @ self._inputs[rows].T
        length = max(1, GATHERED_AT_ONCE // (rows.shape[1] * weights.shape[1]))
        parts = zip(weights.split(length), rows.split(length), strict=True)
        gather = torch.nn.functional.embedding
        return torch.cat([(w[:, None] @ gather(own, self._inputs).mT)[:, 0] for w, own in parts])
