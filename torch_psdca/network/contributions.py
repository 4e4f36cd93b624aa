"""What each column adds to a row's outputs: integrated gradients, in closed form.

The path runs straight from the centre of the standardised inputs to the row's. Along it a neuron's
sum moves evenly, so its mean slope is its activation's secant (Sundararajan, Taly and Yan, 2017).
"""

import torch
from torch import Tensor

from torch_psdca.core.sizes import at_once
from torch_psdca.core.sparse import Inputs, dense
from torch_psdca.network.neurons import BuiltIn
from torch_psdca.network.order import ranks_of
from torch_psdca.network.standardisation import Standardisation

SHORTEST = 1e-7  # A sum that moves less takes the tangent, which then rounds less than the secant.


def of_columns(
    neuron: BuiltIn,
    heads: Tensor,
    gates: Tensor,
    maps: Standardisation,
    rows: Inputs,
    levels: tuple[float, ...],
) -> Tensor:
    """`[n, columns, K]` in float64, for raw `rows`. The outputs are quantiles at any `levels`."""
    heads = heads.double()
    gates = gates.double()
    outputs = gates.shape[1]
    parts = []
    for part in rows.split(at_once(max(heads.shape) * outputs)):
        by_input = _of_inputs(neuron, heads, gates, dense(maps.inputs(part)).double())
        by_column = by_input.new_zeros(len(part), rows.shape[1], outputs)
        parts.append(by_column.index_add_(1, maps.owners(), by_input))
    found = torch.cat(parts)
    if len(levels) > 1:
        baseline = neuron.activate(heads[:, -1]) @ gates + maps.intercept
        found = _in_order(found, baseline, ranks_of(levels))
    return found * maps.output_spread


def _of_inputs(neuron: BuiltIn, heads: Tensor, gates: Tensor, inputs: Tensor) -> Tensor:
    """`[n, d, K]`, from w and b in `heads`, `[M, d + 1]`, and `gates`, `[M, K]`."""
    weights = heads[:, :-1]
    biases = heads[:, -1]
    moves = inputs @ weights.T
    activations = neuron.activate(biases + moves)
    secants = (activations - neuron.activate(biases)) / moves
    tangents = neuron.times_slopes(torch.ones_like(moves), activations)
    slopes = secants.where(moves.abs() > SHORTEST, tangents)
    return torch.stack([inputs * (slopes @ (weights * gate[:, None])) for gate in gates.T], 2)


def _in_order(contributions: Tensor, baseline: Tensor, ranks: list[int]) -> Tensor:
    """Of quantiles that are sorted to these `ranks`, `[n, columns, K]`.

    Where two have crossed, their baselines differ, and the columns share that by their sizes.
    """
    sources = (baseline + contributions.sum(1)).argsort(1)[:, ranks]
    moved = contributions.gather(2, sources[:, None].expand_as(contributions))
    sizes = moved.abs()
    shares = (sizes / sizes.sum(1, keepdim=True)).nan_to_num(1 / contributions.shape[1])
    return moved + shares * (baseline[sources] - baseline.sort().values[ranks])[:, None]
