"""How much each column matters to a model, from the model alone.

Two rows are drawn from the columns' own distributions, which the standardisation knows. A column's
share is the mean square change of the outputs when its cell moves from one row's to the other's.
That is near to what shuffling the column in real rows would show.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_psdca.network.standardisation import Standardisation

EVALUATED, FEWEST_ROWS, MOST_ROWS = 2**15, 32, 2048  # In all, and for a column. More are steadier.


@torch.no_grad()
def relevance(network: Callable[[Tensor], Tensor], maps: Standardisation, columns: int) -> Tensor:
    """`network` maps standardised inputs to outputs."""
    generator, like = torch.Generator().manual_seed(0), maps.input_factor
    rows = min(max(EVALUATED // columns, FEWEST_ROWS), MOST_ROWS)
    here, there = (_drawn(maps, rows, generator) for _ in range(2))
    owners = maps.encoding.columns() if maps.encoding else torch.arange(columns, device=like.device)
    outputs = network(here)
    changes = (network(there.where(owners == column, here)) - outputs for column in range(columns))
    shares = torch.stack([change.square().sum() for change in changes])
    shares = shares + torch.finfo(shares.dtype).tiny
    return shares / shares.sum()


def _drawn(maps: Standardisation, rows: int, generator: torch.Generator) -> Tensor:
    like, encoding = maps.input_factor, maps.encoding
    draws = torch.randn(rows, len(like), generator=generator, device="cpu").to(like)
    if encoding is None:
        return draws * maps.input_spread
    # The centre of a ramp, a flag or a level is the share of the rows in which it is on.
    chances, groups, numbers = maps.input_centre.sum(0), encoding.groups(), len(encoding.factor)
    before = chances.cumsum(0) - chances
    starts = before - before[torch.searchsorted(groups, groups)]
    first_level = len(like) - len(encoding.level_code)
    ramps = slice(numbers, numbers + len(encoding.ramp_number))
    normals = draws[:, groups]
    normals[:, ramps] = draws[:, encoding.ramp_number]
    places = torch.special.ndtr(normals)
    on = places > 1 - chances
    on[:, first_level:] = ((places > starts) & (places <= starts + chances))[:, first_level:]
    inputs = (on.to(like) - chances) * like
    return torch.cat([(draws * maps.input_spread)[:, :numbers], inputs[:, numbers:]], 1)
