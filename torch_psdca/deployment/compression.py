"""A narrow network that gives what the model gives.

It fits the model's outputs and not the targets, so it serves every loss and keeps the model's
regularisation. Blends of training rows join them, or it could bend freely between the rows.
"""

import math

import torch
from torch import Tensor, nn

from torch_psdca.data.standard import Standard
from torch_psdca.network.model import built_in_layers, standard_outputs, stock_layers
from torch_psdca.network.neurons import BuiltIn, kind_of
from torch_psdca.training.run import Run

CANDIDATES = 2048  # Particles to choose from. More take time and memory with their square.
BLENDS = 3000  # More generalise better, in more time.
BLEND, BLEND_WEIGHT = 0.3, 0.3  # The way to another row, at most, and a blend's weight in the fit.
RIDGE = 1e-8  # It keeps output weights small enough for float32.
REFINING_STEPS = 100  # Of L-BFGS on the hidden layer. More gain little.


def compress(run: Run, width: int) -> nn.Sequential:
    model, generator = run.whole_model(), torch.Generator().manual_seed(0)
    if width > model.num_particles:
        raise ValueError(f"width={width} is more than the model's {model.num_particles} particles")
    heads, standard = built_in_layers(model)[0], Standard.of(model)
    neuron = kind_of(model.neuron).built_in("compress")
    rows = run.sample(run.source.held_out(standard))
    inputs = rows.inputs.whole().double()
    inputs, roots = _with_blends(inputs, rows.shares, generator)
    wanted = roots * standard_outputs(model, inputs.to(model.particles)).cpu().double()
    inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
    heads = heads[
        torch.randperm(len(heads), generator=generator, device="cpu")[: max(CANDIDATES, width)]
    ]
    heads = heads[_greedy(_units(neuron, heads, inputs, roots), wanted, width)]
    heads = _refined(neuron, heads, inputs, roots, wanted)
    last = _output_layer(_units(neuron, heads, inputs, roots), wanted)
    return stock_layers(model, heads, last.T)


def _with_blends(
    inputs: Tensor, shares: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The rows to fit on, and the roots of their weights, whose squares sum to 1."""
    first, second = torch.randint(len(inputs), (2, BLENDS), generator=generator, device="cpu")
    ways = BLEND * torch.rand(
        BLENDS, inputs.shape[1], generator=generator, dtype=inputs.dtype, device="cpu"
    )
    weights = torch.cat([shares / len(shares), BLEND_WEIGHT * shares[first] / BLENDS])
    blends = inputs[first].lerp(inputs[second], ways)
    return torch.cat([inputs, blends]), (weights / weights.sum()).sqrt()


def _units(neuron: BuiltIn, heads: Tensor, inputs: Tensor, roots: Tensor) -> Tensor:
    """The weighted activations, with the output's bias last."""
    return roots * nn.functional.pad(neuron.activate(inputs @ heads.T), (0, 1), value=1.0)


def _output_layer(units: Tensor, wanted: Tensor) -> Tensor:
    gram = units.T @ units
    gram.diagonal().add_(RIDGE)
    layer: Tensor = torch.linalg.solve(gram, units.T @ wanted)
    return layer


def _greedy(units: Tensor, wanted: Tensor, width: int) -> list[int]:
    """After the bias, add the unit that lowers the square error most, `width` times."""
    products, left = units.T @ wanted, units.square().sum(0) + RIDGE
    factor, chosen = units.new_zeros(width + 1, len(left)), [len(left) - 1]
    for rank in range(width):
        last = chosen[-1]
        row = (units[:, last] @ units - factor[:rank, last] @ factor[:rank]) / left[last].sqrt()
        products = products - row[:, None] * products[last] / left[last].sqrt()
        factor[rank], left = row, (left - row.square()).clamp(min=RIDGE)
        gains = products.square().sum(1) / left
        gains[chosen] = -math.inf
        chosen.append(int(gains.argmax()))
    return chosen[1:]


def _refined(
    neuron: BuiltIn, heads: Tensor, inputs: Tensor, roots: Tensor, wanted: Tensor
) -> Tensor:
    """The output layer is solved for at every step, so only the hidden one is searched."""
    leaf = heads.clone().requires_grad_()

    def error() -> Tensor:
        units = _units(neuron, leaf, inputs, roots)
        last = _output_layer(units.detach(), wanted)
        return (units @ last - wanted).square().sum() + RIDGE * last.square().sum()

    def closure() -> Tensor:
        leaf.grad = None
        (value := error() / first).backward()
        return value

    first = error().clamp(min=RIDGE**2)
    torch.optim.LBFGS(
        [leaf], max_iter=REFINING_STEPS, history_size=20, line_search_fn="strong_wolfe"
    ).step(closure)
    return leaf.detach() if error() < first else heads
