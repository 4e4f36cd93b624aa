"""A rank's rows, split into those that are held out and those that come in random batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.sizes import divided_up
from torch_psdca.core.sparse import Inputs, SparseRows, joined
from torch_psdca.data.sample import evenly_spaced
from torch_psdca.losses import RowLoss
from torch_psdca.solvers.solved.hidden import Hidden

PROBED = 2000  # So many training rows measure an epoch's loss and gap. More make them steadier.
# Rows that are not kept in memory serve so many times each time that they are read. More wait less
# for the disk, and repeat more.
USES = 2


class Rows(NamedTuple):
    """Some rows in memory, with their inputs in the form that `Hidden` takes."""

    inputs: Inputs
    loss: RowLoss


class Batch(NamedTuple):
    """`places` are its rows' numbers among this rank's."""

    inputs: Inputs
    places: Tensor

    def of(self, rows: Tensor) -> "Batch":
        return Batch(self.inputs.index_select(0, rows), self.places.index_select(0, rows))


@dataclass(frozen=True, kw_only=True)
class Split:
    """Nothing is read until it is needed.

    Attributes:
        is_held_out: A mask of the rank's rows, on the CPU.
        validation: Reads the user's own held-out rows. With them, the mask is empty.
    """

    hidden: Hidden
    loss: RowLoss
    is_held_out: Tensor
    validation: Callable[[], Rows] | None = None

    @staticmethod
    def without_held_out(hidden: Hidden, loss: RowLoss) -> "Split":
        nothing = torch.zeros(len(loss), dtype=torch.bool, device="cpu")
        return Split(hidden=hidden, loss=loss, is_held_out=nothing)

    def holding_out(self, mask: Tensor) -> "Split":
        """A rank that would be left with no training rows holds out none."""
        return self if mask.all() else replace(self, is_held_out=mask)

    def with_validation(self, read: Callable[[], Rows]) -> "Split":
        return replace(self, is_held_out=torch.zeros_like(self.is_held_out), validation=read)

    @cached_property
    def held_out(self) -> Rows:
        return self._gathered[0] if self.validation is None else self.validation()

    @property
    def probe(self) -> Rows:
        """Evenly spaced training rows."""
        return self._gathered[1]

    def batches(
        self, length: int, count: int, directions: int, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Without end, in shuffled passes, within which the batches' errors cancel.

        `count` is how many will be taken, with so many leading `directions`. The `generator` is on
        the CPU.
        """
        device = self.hidden.like.device
        for inputs, places in self._windows(length * count // USES, generator):
            training = (~self.is_held_out[places]).nonzero()[:, 0].to(device)
            if isinstance(inputs, Tensor) and self.hidden.basis is not None:
                inputs = inputs[:, -directions:]
            if len(training):
                window = Batch(inputs, places.to(device))
                passes = _recurring if isinstance(inputs, SparseRows) else _reshuffled
                yield from passes(window, training, length, generator)

    def _windows(self, rows: int, generator: torch.Generator) -> Iterator[Batch]:
        """Blocks that fit in memory together. They are evenly spaced, as rows may be sorted."""
        parts = self.hidden.parts
        room = min(rows, self.hidden.kept_size // (2 * self.hidden.like.shape[1]))
        windows = divided_up(len(parts.lengths), max(room // max(parts.lengths), 1))
        places = torch.arange(len(parts), device="cpu").split(list(parts.lengths))
        while True:
            for first in torch.randperm(windows, generator=generator, device="cpu").tolist():
                blocks = range(first, len(places), windows)
                inputs = joined([parts.read(block) for block in blocks])
                yield Batch(inputs, joined([places[block] for block in blocks]))

    @cached_property
    def _gathered(self) -> tuple[Rows, Rows]:
        """The held-out rows and the probe, in one pass."""
        is_probed = ~self.is_held_out
        is_probed[~self.is_held_out] = evenly_spaced(int(is_probed.sum()), PROBED)
        is_wanted = self.is_held_out | is_probed
        device = self.hidden.like.device
        inputs = self.hidden.parts.where(is_wanted).whole()

        def among_wanted(mask: Tensor) -> Rows:
            return Rows(inputs[mask[is_wanted].to(device)], self.loss[mask.to(device)])

        return among_wanted(self.is_held_out), among_wanted(is_probed)


def _reshuffled(
    window: Batch, training: Tensor, length: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Batches of one length, from the window's `training` rows."""
    whole_batches = max(len(training) // length, 1)
    for _ in range(USES):
        for rows in _shuffled(training, generator).split(length)[:whole_batches]:
            yield window.of(rows)


def _recurring(
    window: Batch, training: Tensor, length: int, generator: torch.Generator
) -> Iterator[Batch]:
    """The same batches again and again. Transposing sparse rows takes longer than a step."""
    parts = _shuffled(training, generator).tensor_split(divided_up(len(training), length))
    return cycle([window.of(rows) for rows in parts])


def _shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator, device="cpu").to(rows.device)]
