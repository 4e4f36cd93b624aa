"""A built-in network as stock layers."""

import copy
import warnings

import torch
from torch import Tensor, nn

from torch_psdca.network.standardisation import Standardisation

LARGEST_FOLDED = 30.0  # The standardised offset. Folding a larger one into the biases loses digits.
UNBOUNDED = 2.0**40  # The bound of a column that has none, in its spreads.
BLUR = 1e-3  # Of a column's spread: the rounding of its values that is worth a warning.


def sequential(
    heads: Tensor, activation: nn.Module, last: Tensor, maps: Standardisation | None, like: Tensor
) -> nn.Sequential:
    """From standardised float64 layers, `[width, d + 1]` and `[K, width + 1]`, with biases last."""
    weights, biases, layers = heads[:, :-1], heads[:, -1], list[nn.Module]([nn.Flatten()])
    if maps is not None:
        (coarse, fine), factor = maps.input_centre.to(heads), maps.input_factor.to(heads)
        weights, bound = weights * factor, maps.input_bound.to(heads)
        if maps.encoding is not None:
            layers.append(copy.deepcopy(maps.encoding))
        if (coarse * factor).norm() > LARGEST_FOLDED or bound.isfinite().any():
            # The coarse part is exact in float32, and so is a factor of 1.
            layers += _by_column(torch.ones_like(factor), -coarse, like)
            _warn_of_rounding(maps, like.dtype)
            coarse = torch.zeros_like(coarse)
        if bound.isfinite().any():
            bound = bound.where(bound.isfinite(), UNBOUNDED / factor.where(factor > 0, 1))
            layers += [*_by_column(1 / bound, -fine / bound, like), nn.Hardtanh()]
            weights, fine = weights * bound, torch.zeros_like(fine)
        biases = biases - weights @ (coarse + fine)
        last = maps.output_spread.to(last)[:, None] * last
        last[:, -1] += maps.output_centre.to(last)
    hidden = nn.Linear(weights.shape[1], len(weights), device="meta")
    output = nn.Linear(len(weights), len(last), device="meta")
    layers += [_filled(hidden, weights, biases, like), activation]
    return nn.Sequential(*layers, _filled(output, last[:, :-1], last[:, -1], like))


def _by_column(factors: Tensor, offsets: Tensor, like: Tensor) -> list[nn.Module]:
    count = len(factors)
    layer = nn.Conv1d(count, count, 1, groups=count, device="meta")
    return [
        nn.Unflatten(1, (count, 1)),
        _filled(layer, factors[:, None, None], offsets, like),
        nn.Flatten(),
    ]


def _filled(layer: nn.Module, weights: Tensor, biases: Tensor, like: Tensor) -> nn.Module:
    """A layer that was built on the meta device has drawn no random numbers."""
    layer.weight, layer.bias = (
        nn.Parameter(values.to(like.dtype, copy=True).contiguous().to(like.device))
        for values in (weights, biases)
    )
    return layer


def _warn_of_rounding(maps: Standardisation, dtype: torch.dtype) -> None:
    rounding = torch.finfo(dtype).eps * maps.input_centre[0].abs() * maps.input_factor
    if len(blurred := (rounding > BLUR * maps.input_spread).nonzero()):
        warnings.warn(
            f"column {int(blurred[0])} (counted from 0) has so large an offset that layers in "
            f"{dtype} lose its digits. Call .double() on them, and give them float64 inputs",
            stacklevel=2,
        )
