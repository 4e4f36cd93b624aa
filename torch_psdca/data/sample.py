"""A few of the training rows in memory, to choose settings and calibrate error bars on."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sizes import Proportional, divided_up
from torch_psdca.core.sparse import Inputs, joined
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.memory import Budget
from torch_psdca.data.origins import without_copies
from torch_psdca.data.training_set import TrainingSet, row_hashes
from torch_psdca.losses import RowLoss

SAMPLED = Proportional(1, least=500, most=8000)  # Rows, by those that a memory limit has room for.


class _Part(NamedTuple):
    """One rank's sample. A user's loss need not pickle, so it is not sent."""

    inputs: Inputs
    targets: Tensor
    factors: Tensor | None
    shares: Tensor
    origins: Tensor | None


def sample_of_all_ranks(rows: TrainingSet, budget: Budget, ranks: Ranks) -> TrainingSet:
    """Each rank gives in proportion to its `rows`. The sample depends on no seed."""
    total = sum(ranks.row_holders(len(rows)))
    count = divided_up(_most_rows(budget) * len(rows), total)
    parts = ranks.row_holders(_own_part(rows, count))
    loss = RowLoss(
        rows.loss.base,
        targets=torch.cat([part.targets for part in parts]),
        factors=_of_all([part.factors for part in parts]),
    )
    return TrainingSet(
        inputs=Blocks.held([joined([part.inputs for part in parts])]),
        loss=loss,
        weights=torch.cat([part.shares for part in parts]),
        origins=_of_all([part.origins for part in parts]),
    )


def with_copies_merged(rows: TrainingSet) -> TrainingSet:
    """With the copies of a row as its weight. They would pass for a lack of noise."""
    inputs = rows.inputs.whole()
    target_hashes = row_hashes(rows.loss.targets, torch.float64)
    distinct = without_copies(row_hashes(inputs, torch.float64), target_hashes)
    if distinct is None:
        return rows
    firsts = distinct.firsts
    count = len(firsts)

    def summed_over_copies(values: Tensor) -> Tensor:
        """In the order of the first copies, and with the same mean."""
        sums = values.new_zeros(count, values.shape[1]).index_add(0, distinct.numbers, values)
        return sums * (count / len(rows))

    factors = torch.ones_like(rows.shares) if rows.loss.factors is None else rows.loss.factors
    return TrainingSet(
        inputs=Blocks.held([inputs[firsts]]),
        loss=replace(rows.loss[firsts], factors=summed_over_copies(factors)),
        weights=summed_over_copies(rows.shares),
        origins=None if rows.origins is None else rows.origins[firsts],
    )


def evenly_spaced(rows: int, most: int) -> Tensor:
    """A mask of up to so many."""
    taken_before = torch.arange(rows + 1, device="cpu") * min(most, rows) // rows
    return taken_before.diff() > 0


def part_of(sample: TrainingSet, taken: Tensor) -> TrainingSet:
    """The rows in this mask."""
    shares = sample.shares[taken]
    return TrainingSet(
        inputs=sample.inputs.where(taken),
        loss=sample.loss[taken],
        weights=shares / shares.mean(),
        origins=None if sample.origins is None else sample.origins[taken],
    )


def _most_rows(budget: Budget) -> int:
    if budget.limit is None:
        return int(SAMPLED.most)
    # A row's features under the trial's particles take as much as 128 more inputs.
    bytes_a_row = budget.working_bytes_an_input * (budget.model.particles.shape[1] + 128)
    return SAMPLED.count(budget.limit / bytes_a_row)


def _own_part(rows: TrainingSet, count: int) -> _Part:
    taken = torch.randperm(len(rows), generator=fixed_stream(), device="cpu") < count
    part = part_of(rows, taken)
    return _Part(
        inputs=part.inputs.whole(),
        targets=part.loss.targets,
        factors=part.loss.factors,
        shares=part.shares,
        origins=part.origins,
    )


def _of_all(parts: list[Tensor | None]) -> Tensor | None:
    """All ranks have such a tensor, or none has."""
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
