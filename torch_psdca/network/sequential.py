"""A built-in network as stock layers."""

import copy

import torch
from torch import Tensor, fx, nn

from torch_psdca.network.standardisation import Standardisation
from torch_psdca.tables.differences import with_differences

# An offset of up to so many spreads is folded into the biases. A larger one would lose digits.
LARGEST_FOLDED = 30.0
UNBOUNDED = 2.0**40  # A column with no bound is clipped at so many spreads, beside one that has.


def sequential(
    heads: Tensor, activation: nn.Module, last: Tensor, maps: Standardisation | None, like: Tensor
) -> nn.Sequential:
    """From standardised float64 layers, `[width, d + 1]` and `[K, width + 1]`, with biases last."""
    layers: list[nn.Module] = [nn.Flatten()]
    ending: list[nn.Module] = []
    if maps is not None:
        input_layers, heads = _on_raw_inputs(heads, maps, like)
        layers += input_layers
        last = maps.output_spread.to(last)[:, None] * last
        if maps.output_rest is None:
            last[:, -1] += maps.output_centre.to(last)
        else:
            ending.append(_traced(_Uncentring(maps)))
    return nn.Sequential(*layers, _linear(heads, like), activation, _linear(last, like), *ending)


def _on_raw_inputs(
    heads: Tensor, maps: Standardisation, like: Tensor
) -> tuple[list[nn.Module], Tensor]:
    """Layers for the parts of the standardisation that cannot be folded, and heads for the rest."""
    layers: list[nn.Module] = []
    coarse_centre, fine_centre = maps.input_centre.to(heads)
    factor = maps.input_factor.to(heads)
    bound = maps.input_bound.to(heads)
    weights = heads[:, :-1] * factor
    centre_left = coarse_centre + fine_centre
    has_bounds = bound.isfinite().any()
    if maps.encoding is not None:
        layers.append(copy.deepcopy(maps.encoding))
    if maps.encoding is None and _needs_digits(maps):
        layers.append(_traced(_Centring(maps)))
        centre_left = fine_centre
    elif has_bounds or (coarse_centre * factor).norm() > LARGEST_FOLDED:
        # The coarse part is exact in float32, and so is a factor of 1.
        layers += _by_column(torch.ones_like(factor), -coarse_centre, like)
        centre_left = fine_centre
    if has_bounds:
        bound = bound.where(bound.isfinite(), UNBOUNDED / factor.where(factor > 0, 1))
        layers += [*_by_column(1 / bound, -fine_centre / bound, like), nn.Hardtanh()]
        centre_left = torch.zeros_like(fine_centre)
        weights = weights * bound
    biases = heads[:, -1] - weights @ centre_left
    return layers, torch.cat([weights, biases[:, None]], 1)


def _needs_digits(maps: Standardisation) -> bool:
    """Whether float32 would lose some that count, before the inputs are centred."""
    return maps.differences is not None or bool(maps.blurred_columns(torch.float32))


def _linear(weights_and_biases: Tensor, like: Tensor) -> nn.Module:
    weights = weights_and_biases[:, :-1]
    layer = nn.Linear(weights.shape[1], len(weights), device="meta")
    return _filled(layer, weights, weights_and_biases[:, -1], like)


def _by_column(factors: Tensor, offsets: Tensor, like: Tensor) -> list[nn.Module]:
    """Layers that scale and shift each column."""
    count = len(factors)
    layer = nn.Conv1d(count, count, 1, groups=count, device="meta")
    return [
        nn.Unflatten(1, (count, 1)),
        _filled(layer, factors[:, None, None], offsets, like),
        nn.Flatten(),
    ]


def _filled(layer: nn.Module, weights: Tensor, biases: Tensor, like: Tensor) -> nn.Module:
    """A layer that was built on the meta device has drawn no random numbers."""

    def parameter(values: Tensor) -> nn.Parameter:
        return nn.Parameter(values.to(like.dtype, copy=True).contiguous().to(like.device))

    layer.weight = parameter(weights)
    layer.bias = parameter(biases)
    return layer


def _traced(layer: nn.Module) -> nn.Module:
    """No stock layer changes a dtype. Once one of ours is traced, it needs only PyTorch too."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # Or what is computed from them becomes a constant.
    return fx.GraphModule(layer, tracer.trace(layer))


class _Centring(nn.Module):
    """Takes inputs of any dtype, and rounds them only once their large parts are gone."""

    centre: Tensor
    differences: Tensor | None

    def __init__(self, maps: Standardisation) -> None:
        super().__init__()
        self.register_buffer("centre", maps.input_centre[0].clone())
        terms = maps.differences
        self.register_buffer("differences", None if terms is None else terms.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        exact = inputs.double()
        if self.differences is not None:
            exact = with_differences(exact, exact, self.differences)
        return (exact - self.centre).type_as(self.centre)


class _Uncentring(nn.Module):
    """Gives outputs in float64."""

    coarse: Tensor
    fine: Tensor

    def __init__(self, maps: Standardisation) -> None:
        super().__init__()
        assert maps.output_rest is not None, "any other centre is a bias"
        self.register_buffer("coarse", maps.output_centre.clone())
        self.register_buffer("fine", maps.output_rest.clone())

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.double() + self.fine + self.coarse
