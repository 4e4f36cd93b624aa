"""What each column adds to a row's outputs: integrated gradients, in closed form.

The path runs straight from the centre of the standardised inputs to the row's. Along it a neuron's
sum moves evenly, so its mean slope is its activation's secant (Sundararajan, Taly and Yan, 2017).
"""

import torch
from torch import Tensor

from torch_psdca.network.neurons import BuiltIn

SHORTEST = 1e-7  # A sum that moves less takes the tangent, which then rounds less than the secant.


def of_inputs(neuron: BuiltIn, heads: Tensor, gates: Tensor, inputs: Tensor) -> Tensor:
    """`[n, d, K]`, from w and b in `heads`, `[M, d + 1]`, and `gates`, `[M, K]`."""
    weights = heads[:, :-1]
    biases = heads[:, -1]
    moves = inputs @ weights.T
    activations = neuron.activate(biases + moves)
    secants = (activations - neuron.activate(biases)) / moves
    tangents = neuron.times_slopes(torch.ones_like(moves), activations)
    slopes = secants.where(moves.abs() > SHORTEST, tangents)
    return torch.stack([inputs * (slopes @ (weights * gate[:, None])) for gate in gates.T], 2)


def in_order(contributions: Tensor, baseline: Tensor, ranks: list[int]) -> Tensor:
    """Of quantiles that are sorted to these `ranks`, `[n, columns, K]`.

    Where two have crossed, their baselines differ, and the columns share that by their sizes.
    """
    sources = (baseline + contributions.sum(1)).argsort(1)[:, ranks]
    moved = contributions.gather(2, sources[:, None].expand_as(contributions))
    sizes = moved.abs()
    shares = (sizes / sizes.sum(1, keepdim=True)).nan_to_num(1 / contributions.shape[1])
    return moved + shares * (baseline[sources] - baseline.sort().values[ranks])[:, None]
