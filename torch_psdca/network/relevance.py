"""How much each column matters to a model, from the model alone.

Two rows are drawn from the columns' own distributions, which the standardisation knows. A column's
share is the mean square change of the outputs when its cell moves from one row's to the other's.
That is near to what shuffling the column in real rows would show.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import Proportional
from torch_psdca.network.standardisation import Standardisation
from torch_psdca.tables.encoding import Encoding

# The rows that are drawn for a column, by its share of all columns. More are steadier.
DRAWN = Proportional(2**15, least=32, most=2048)


@torch.no_grad()
def relevance(network: Callable[[Tensor], Tensor], maps: Standardisation, columns: int) -> Tensor:
    """`network` maps standardised inputs to outputs."""
    generator = fixed_stream()
    rows = DRAWN.count(1 / columns)
    here = _drawn(maps, rows, generator)
    there = _drawn(maps, rows, generator)
    if maps.encoding is None:
        owners = torch.arange(columns, device=here.device)
    else:
        owners = maps.encoding.columns()
    outputs = network(here)
    changes = (network(there.where(owners == column, here)) - outputs for column in range(columns))
    shares = torch.stack([change.square().sum() for change in changes])
    shares = shares + torch.finfo(shares.dtype).tiny  # A constant model gives even shares.
    return shares / shares.sum()


def _drawn(maps: Standardisation, rows: int, generator: torch.Generator) -> Tensor:
    """Standardised inputs. Numbers are taken to be Gaussian."""
    factor = maps.input_factor
    normals = torch.randn(rows, len(factor), generator=generator, device="cpu").to(factor)
    as_numbers = normals * maps.input_spread
    if maps.encoding is None:
        return as_numbers
    # The centre of a ramp, a flag or a level is the share of the rows in which it is on.
    chances = maps.input_centre.sum(0)
    as_switches = (_is_on(maps.encoding, chances, normals).to(factor) - chances) * factor
    numbers = len(maps.encoding.factor)
    return torch.cat([as_numbers[:, :numbers], as_switches[:, numbers:]], 1)


def _is_on(encoding: Encoding, chances: Tensor, normals: Tensor) -> Tensor:
    """Each group has one uniform draw, and a number's ramps take that of the number."""
    groups = encoding.groups()
    first_ramp = len(encoding.factor)
    ramps = slice(first_ramp, first_ramp + len(encoding.ramp_number))
    by_group = normals[:, groups]
    by_group[:, ramps] = normals[:, encoding.ramp_number]
    uniforms: Tensor = torch.special.ndtr(by_group)
    is_on = uniforms > 1 - chances
    # A column's levels exclude one another, so they take stretches that lie side by side.
    before = chances.cumsum(0) - chances
    starts = before - before[torch.searchsorted(groups, groups)]
    in_stretch = (uniforms > starts) & (uniforms <= starts + chances)
    first_level = len(chances) - len(encoding.level_code)
    is_on[:, first_level:] = in_stretch[:, first_level:]
    return is_on
