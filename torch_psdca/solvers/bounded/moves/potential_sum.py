"""The potential U as a finite sum over the training rows."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_psdca.core.sizes import at_once
from torch_psdca.network.neurons import BuiltIn, Kind
from torch_psdca.samplers.finite_sum import Step
from torch_psdca.samplers.posterior import Posterior
from torch_psdca.solvers.bounded.feature_maps import Autograd, unchunked
from torch_psdca.solvers.bounded.potential import Potential


class PotentialSum:
    """Row i's own term is g_i·h_i(θ)/(nλ2). Work counts in proportion to the rows touched."""

    def __init__(self, potential: Potential) -> None:
        feature_map = unchunked(potential.feature_map)
        assert isinstance(feature_map, Autograd), "explicit samplers keep the user's coordinates"
        self._potential = potential
        self.size = len(feature_map.inputs)
        duals = feature_map.scale * potential.scaled_duals
        self._rows: _BuiltInRows | Posterior
        if isinstance(feature_map.neuron, BuiltIn):
            self._rows = _BuiltInRows(feature_map.neuron, feature_map.inputs, duals)
        else:
            self._rows = _rows_by_autograd(feature_map.neuron, feature_map.inputs, duals)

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


def _rows_by_autograd(neuron: Kind, inputs: Tensor, duals: Tensor) -> Posterior:
    def log_likelihood(particle: Tensor, row: Tensor, dual: Tensor) -> Tensor:
        features = neuron.factors(particle[None], row[None], len(dual))
        return -features.pair(dual[None])[0]

    def flat_prior(particle: Tensor) -> Tensor:
        return particle.new_zeros(())

    return Posterior(log_likelihood, flat_prior, (inputs, duals))


class _BuiltInRows:
    """A row's gradient by (w, b) is one number times (x, 1). So its code is that and the tails'."""

    def __init__(self, neuron: BuiltIn, inputs: Tensor, duals: Tensor) -> None:
        self._neuron = neuron
        self._inputs = inputs
        self._duals = duals

    def gradient(self, positions: Tensor, rows: Tensor) -> Tensor:
        total = self.total(self.row_gradients(positions, rows), rows)
        return total.mul_(len(self._inputs) / rows.shape[-1])

    def row_gradients(self, positions: Tensor, rows: Tensor) -> Tensor:
        neuron = self._neuron
        width = self._inputs.shape[1]
        weights, biases, tails = positions.tensor_split([width, width + 1], dim=1)
        duals = self._duals[rows]
        sums = self._products(weights, rows) + biases
        activations = neuron.activate_doubled_(2 * sums)[:, :, None]
        gates = neuron.gates(tails)[:, None]
        by_sums = neuron.times_slopes((duals * gates).sum(2, keepdim=True), activations)
        by_tails = duals * activations * neuron.gate_slopes(gates)
        return torch.cat([by_sums, by_tails], dim=2)

    def total(self, row_gradients: Tensor, rows: Tensor) -> Tensor:
        by_sums = row_gradients[:, :, 0]
        if rows.ndim == 1:
            by_weights = by_sums @ self._inputs[rows]
        else:
            by_weights = functional.embedding_bag(
                rows, self._inputs, mode="sum", per_sample_weights=by_sums.contiguous()
            )
        return torch.cat([by_weights, row_gradients.sum(1)], dim=1)

    def _products(self, weights: Tensor, rows: Tensor) -> Tensor:
        """w·x, `[M, b]`."""
        if rows.ndim == 1:
            return weights @ self._inputs[rows].T
        length = at_once(rows.shape[1] * weights.shape[1])
        products = []
        for own_weights, own_rows in zip(weights.split(length), rows.split(length), strict=True):
            inputs = functional.embedding(own_rows, self._inputs)
            products.append((own_weights[:, None] @ inputs.mT)[:, 0])
        return torch.cat(products)
