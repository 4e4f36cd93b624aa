"""A narrow network that gives what the model gives.

It fits the model's outputs and not the targets, so it serves every loss and keeps the model's
regularisation. Blends of training rows join them, or it could bend freely between the rows.
"""

import math

import torch
from torch import Tensor, nn

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sparse import dense
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import (
    MeanFieldNet,
    built_in_layers,
    standard_outputs,
    stock_layers,
)
from torch_psdca.network.neurons import kind_of
from torch_psdca.training.run import Run

CANDIDATES = 2048  # The particles to choose from. More take time and memory with their square.


def compress(run: Run, width: int) -> nn.Sequential:
    model = run.whole_model()
    if width > model.num_particles:
        raise ValueError(f"width={width} is more than the model's {model.num_particles} particles")
    heads, _ = built_in_layers(model)
    generator = fixed_stream()
    imitation = _Imitation(model, run.sample(run.source.held_out(Standard.of(model))), generator)
    order = torch.randperm(len(heads), generator=generator, device="cpu")
    candidates = heads[order[: max(CANDIDATES, width)]]
    heads = imitation.refined(candidates[imitation.greedy_choice(candidates, width)])
    return stock_layers(model, heads, imitation.output_layer(imitation.units(heads)).T)


class _Imitation:
    """The weighted least-squares fit of a hidden layer to the model's outputs.

    A layer's `heads` are its weights and biases, `[width, d + 1]`.
    """

    blends = 3000  # More generalise better, in more time.
    farthest_blend = 0.3  # Each input goes up to this share of the way to another row's.
    blends_weight = 0.3  # That of all blends together, where the rows have 1.
    ridge = 1e-8  # It keeps the output weights small enough for float32.
    refining_steps = 100  # Of L-BFGS on the hidden layer. More gain little.

    def __init__(self, model: MeanFieldNet, rows: TrainingSet, generator: torch.Generator) -> None:
        self._neuron = kind_of(model.neuron).built_in("compress")
        inputs = dense(rows.inputs.whole()).double()
        inputs, weights = self._with_blends(inputs, rows.shares, generator)
        outputs = standard_outputs(model, inputs.to(model.particles)).cpu().double()
        self._root_weights = (weights / weights.sum()).sqrt()
        self._wanted = self._root_weights * outputs
        self._inputs = nn.functional.pad(inputs, (0, 1), value=1.0)

    def units(self, heads: Tensor) -> Tensor:
        """The weighted activations, with a last unit for the output's bias."""
        activations = self._neuron.activate(self._inputs @ heads.T)
        return self._root_weights * nn.functional.pad(activations, (0, 1), value=1.0)

    def output_layer(self, units: Tensor) -> Tensor:
        gram = units.T @ units
        gram.diagonal().add_(self.ridge)
        layer: Tensor = torch.linalg.solve(gram, units.T @ self._wanted)
        return layer

    def greedy_choice(self, heads: Tensor, width: int) -> list[int]:
        """After the bias, add the unit that lowers the square error most, `width` times.

        A Cholesky factor of the chosen units gives what they leave of each other unit.
        """
        units = self.units(heads)
        products = units.T @ self._wanted
        squares_left = units.square().sum(0) + self.ridge
        factor = units.new_zeros(width, len(squares_left))
        bias = len(heads)
        chosen = [bias]
        for rank in range(width):
            last = chosen[-1]
            norm = squares_left[last].sqrt()
            row = (units[:, last] @ units - factor[:rank, last] @ factor[:rank]) / norm
            factor[rank] = row
            products = products - row[:, None] * products[last] / norm
            squares_left = (squares_left - row.square()).clamp(min=self.ridge)
            gains = products.square().sum(1) / squares_left
            gains[chosen] = -math.inf
            chosen.append(int(gains.argmax()))
        return chosen[1:]

    def refined(self, heads: Tensor) -> Tensor:
        """The output layer is solved for at every step, so only the hidden one is searched."""
        leaf = heads.clone().requires_grad_()
        first_error = self._error(leaf).clamp(min=self.ridge**2)

        def closure() -> Tensor:
            leaf.grad = None
            relative_error = self._error(leaf) / first_error
            relative_error.backward()
            return relative_error

        optimizer = torch.optim.LBFGS(
            [leaf], max_iter=self.refining_steps, history_size=20, line_search_fn="strong_wolfe"
        )
        optimizer.step(closure)
        return leaf.detach() if self._error(leaf) < first_error else heads

    def _error(self, heads: Tensor) -> Tensor:
        units = self.units(heads)
        last = self.output_layer(units.detach())
        return (units @ last - self._wanted).square().sum() + self.ridge * last.square().sum()

    def _with_blends(
        self, inputs: Tensor, shares: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The rows to fit on, and their weights."""
        starts, ends = torch.randint(
            len(inputs), (2, self.blends), generator=generator, device="cpu"
        )
        shape = (self.blends, inputs.shape[1])
        ways = torch.rand(shape, generator=generator, dtype=inputs.dtype, device="cpu")
        blends = inputs[starts].lerp(inputs[ends], self.farthest_blend * ways)
        weights = [shares / len(shares), self.blends_weight * shares[starts] / self.blends]
        return torch.cat([inputs, blends]), torch.cat(weights)
