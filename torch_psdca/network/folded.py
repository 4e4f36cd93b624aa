"""A table's network with its standardisation folded into lookups, to predict with no gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torch_psdca.core.sparse import Inputs, dense
from torch_psdca.network.neurons import BuiltIn
from torch_psdca.network.standardisation import Standardisation
from torch_psdca.tables.lookups import Located, Lookups

FEWEST_ROWS = 512  # From so many on, folding takes less time than it saves.
CELLS = 2**16  # Are encoded at once. More take fewer operations, and more memory.
# So many particles and activations are worked on at once, so that their tables stay in the cache.
PARTICLES = 256
ACTIVATIONS = 2**16


class _Part(NamedTuple):
    """That of some particles."""

    lookups: Lookups
    gates: Tensor


class Folded:
    """Maps cells to the standardised outputs, without the intercept.

    A row's lookups are summed in the order of its columns, whichever rows come with it. So tables
    in a narrower `table_dtype` than the weights' change every batch alike.
    """

    def __init__(
        self,
        maps: Standardisation,
        neuron: BuiltIn,
        heads: Tensor,
        gates: Tensor,
        table_dtype: torch.dtype,
    ) -> None:
        """`heads` are w and b, `[M, d + 1]`. `gates`, `[M, K]`, include the weights and R."""
        assert maps.encoding is not None, "only encoded inputs are lookups"
        self._encoding = maps.encoding
        self._neuron = neuron
        self._rows_encoded = max(CELLS // max(len(maps.encoding.factor), 1), FEWEST_ROWS)
        self._whole = _Part(maps.lookups(heads.T, table_dtype), gates)
        self._parts = [self._whole]
        if len(heads) > PARTICLES:
            pairs = zip(heads.split(PARTICLES), gates.split(PARTICLES), strict=True)
            self._parts = [_Part(maps.lookups(own.T, table_dtype), its) for own, its in pairs]

    def __call__(self, cells: Inputs) -> Tensor:
        if len(cells) > self._rows_encoded:
            return torch.cat([self(part) for part in cells.split(self._rows_encoded)])
        rows = self._whole.lookups.located(self._encoding.extended(dense(cells)))
        if len(cells) * len(self._whole.gates) <= ACTIVATIONS:
            return self._outputs(self._whole, rows)
        pieces = rows.split(ACTIVATIONS // PARTICLES)
        by_part = [
            torch.cat([self._outputs(part, piece) for piece in pieces]) for part in self._parts
        ]
        return torch.stack(by_part).sum(0)

    def _outputs(self, part: _Part, rows: Located) -> Tensor:
        return self._neuron.activate_(part.lookups.products(rows)) @ part.gates


# Beside the models, so that no copy or pickle of one holds them.
_KEPT: WeakKeyDictionary[nn.Module, tuple[list[object], Folded]] = WeakKeyDictionary()


def kept(
    model: nn.Module,
    tensors: Sequence[Tensor],
    others: Sequence[object],
    fold: Callable[[], Folded],
) -> Folded:
    """The model's last one, for as long as these `tensors` and `others` stay as they were."""
    if any(tensor.is_inference() for tensor in tensors):  # Those do not tell when they change.
        return fold()
    key = [*others, *((tensor.data_ptr(), tensor._version) for tensor in tensors)]
    last = _KEPT.get(model)
    if last is None or last[0] != key:
        last = _KEPT[model] = key, fold()
    return last[1]


def without_copies(heads: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """While fewer particles are active than a model holds, its rows repeat them in turn."""
    repeats = (heads == heads[0]).all(1).nonzero()[1:, 0].tolist()
    period = repeats[0] if repeats else len(heads)
    if not torch.equal(heads[period:], heads[: len(heads) - period]):
        return heads, gates
    places = torch.arange(len(heads), device=heads.device) % period
    return heads[:period], torch.zeros_like(gates[:period]).index_add_(0, places, gates)
