"""The rows with something that a sample has missed, and that its settings would ignore."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_psdca.data.blocks import Blocks
from torch_psdca.data.census import Census
from torch_psdca.data.training_set import TrainingSet

EXAMPLES = 2  # The rows that are added for each rarity. More skew the sample more.


def with_rarities(rows: TrainingSet, taken: Tensor, levels: Census) -> Tensor:
    """The mask of `taken` rows, and a few more: with another value in a column or target that they
    show as constant, with a gap in one that they show as complete, or with a level that they lack.
    """
    if taken.all():
        return taken
    targets = Blocks.held([rows.loss.targets.reshape(len(rows), -1)])
    taken = taken | _examples(targets, _is_unseen(targets.where(taken).whole()))
    if rows.inputs.is_sparse:
        return taken
    sample = rows.inputs.where(taken).whole()
    taken = taken | _examples(rows.inputs, _is_unseen(sample))
    is_lacking = ~_has_levels(levels.columns, levels.codes, sample).any(0)
    if not is_lacking.any():
        return taken
    has_lacking = partial(_has_levels, levels.columns[is_lacking], levels.codes[is_lacking])
    return taken | _examples(rows.inputs, has_lacking)


def _is_unseen(sample: Tensor) -> Callable[[Tensor], Tensor]:
    """Maps rows to a flag for each rarity that they could have."""
    is_gap = sample.isnan()
    lowest = sample.masked_fill(is_gap, torch.inf).amin(0)
    highest = sample.masked_fill(is_gap, -torch.inf).amax(0)
    constant = (lowest >= highest).nonzero()[:, 0]
    is_complete = ~is_gap.any(0)

    def flags(cells: Tensor) -> Tensor:
        values = cells[:, constant]
        differs = (values < lowest[constant]) | (values > highest[constant])
        may_have_gaps = is_complete & cells.sum(0).isnan()
        return torch.cat([differs, cells[:, may_have_gaps].isnan()], 1)

    return flags


def _has_levels(columns: Tensor, codes: Tensor, cells: Tensor) -> Tensor:
    return cells[:, columns] == codes


def _examples(blocks: Blocks, flags: Callable[[Tensor], Tensor]) -> Tensor:
    """A mask of the first few rows of each block that have each flag."""

    def firsts(cells: Tensor) -> Tensor:
        found = flags(cells)
        found = found[:, found.any(0)]
        return (found & (found.cumsum(0) <= EXAMPLES)).any(1)

    mask: Tensor = blocks.map(firsts).whole()
    return mask
