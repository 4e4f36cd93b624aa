"""How much each column matters to a model, from the model alone.

A column's share is the mean square change of the outputs when its cells are shuffled among rows
like the training rows. Where the model holds no such rows, it draws the columns apart.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_psdca.core.precision import with_float64
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sizes import Proportional
from torch_psdca.core.sparse import dense
from torch_psdca.network.neurons import BuiltIn
from torch_psdca.network.standardisation import Standardisation
from torch_psdca.tables.encoding import Encoding

# The rows that are drawn for a column, by its share of all columns. More are steadier.
DRAWN = Proportional(2**15, least=32, most=2048)

# From two sets of standardised inputs and each column's places among them, to how the first's
# outputs change as each column in turn takes the second's cells.
Changes = Callable[[Tensor, Tensor, list[Tensor]], Iterator[Tensor]]


@torch.no_grad()
def relevance(changes: Changes, maps: Standardisation, columns: int) -> Tensor:
    generator = fixed_stream()
    if maps.typical is None:
        here = _drawn(maps, DRAWN.count(1 / columns), generator)
        there = _drawn(maps, len(here), generator)
    else:
        cells = maps.typical.to(with_float64(maps.typical.device)).view(torch.float64)
        here = dense(maps.inputs(cells)).to(maps.input_factor)
        there = here[torch.randperm(len(here), generator=generator, device="cpu")]
    owners = maps.owners()
    places = owners.argsort().split(owners.bincount(minlength=columns).tolist())
    shares = torch.stack([change.square().sum() for change in changes(here, there, list(places))])
    shares = shares + torch.finfo(shares.dtype).tiny  # A constant model gives even shares.
    return shares / shares.sum()


def of_any_network(
    network: Callable[[Tensor], Tensor], here: Tensor, there: Tensor, places: list[Tensor]
) -> Iterator[Tensor]:
    outputs = network(here)
    for own in places:
        yield network(here.index_copy(1, own, there[:, own])) - outputs


def of_built_in(
    neuron: BuiltIn, heads: Tensor, gates: Tensor, here: Tensor, there: Tensor, places: list[Tensor]
) -> Iterator[Tensor]:
    """A column changes only its own terms of each w·x, so the others add nothing to its cost."""
    weights = heads[:, :-1].T.contiguous()
    sums = torch.addmm(heads[:, -1], here, weights)
    outputs = neuron.activate(sums) @ gates
    moves = (there - here).T.contiguous()
    for own in places:
        yield neuron.activate_(sums.addmm(moves[own].T, weights[own])) @ gates - outputs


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
