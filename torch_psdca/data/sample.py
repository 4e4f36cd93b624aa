"""A few of the training rows in memory, to choose settings and calibrate error bars on."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core import weighted
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sizes import Proportional, divided_up
from torch_psdca.core.sparse import Inputs, joined
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.copies import Distinct
from torch_psdca.data.memory import Budget
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import RowLoss
from torch_psdca.network.model import columns_of
from torch_psdca.tables.encoding import most_inputs

SAMPLED = Proportional(1, least=500, most=8000)  # Rows, by those that a memory limit has room for.
NEGLIGIBLE = 1e-3  # A share of the weight.


class _Part(NamedTuple):
    """One rank's sample. A user's loss need not pickle, so it is not sent."""

    inputs: Inputs
    targets: Tensor
    factors: Tensor | None
    shares: Tensor
    originals: Tensor | None
    groups: Tensor | None


def sample_of_all_ranks(rows: TrainingSet, budget: Budget, ranks: Ranks) -> TrainingSet:
    return of_all_ranks(part_of(rows, sampled(rows, most_rows(budget), ranks)), ranks)


def sampled(rows: TrainingSet, most: int, ranks: Ranks) -> Tensor:
    """A mask of this rank's share of up to so many rows. It depends on no seed."""
    total = sum(ranks.row_holders(len(rows)))
    count = divided_up(most * len(rows), total)
    return torch.randperm(len(rows), generator=fixed_stream(), device="cpu") < count


def of_all_ranks(rows: TrainingSet, ranks: Ranks) -> TrainingSet:
    """In memory."""
    own = _Part(
        inputs=rows.inputs.whole(),
        targets=rows.loss.targets,
        factors=rows.loss.factors,
        shares=rows.shares,
        originals=rows.originals,
        groups=rows.groups,
    )
    parts = ranks.row_holders(own)
    loss = RowLoss(
        rows.loss.base,
        targets=torch.cat([part.targets for part in parts]),
        factors=_of_all([part.factors for part in parts]),
    )
    return TrainingSet(
        inputs=Blocks.held([joined([part.inputs for part in parts])]),
        loss=loss,
        weights=torch.cat([part.shares for part in parts]),
        originals=_of_all([part.originals for part in parts]),
        groups=_of_all([part.groups for part in parts]),
    )


def with_copies_merged(rows: TrainingSet) -> TrainingSet:
    """With a row's copies or draws as its weight. They would pass for a lack of noise."""
    if rows.originals is None:
        return rows
    distinct = Distinct.among(rows.originals)
    firsts = distinct.firsts
    count = len(firsts)
    if count == len(rows):
        return rows

    def summed_over_copies(values: Tensor) -> Tensor:
        """In the order of the first copies, and with the same mean."""
        sums = values.new_zeros(count, values.shape[1]).index_add(0, distinct.numbers, values)
        return sums * (count / len(rows))

    factors = torch.ones_like(rows.shares) if rows.loss.factors is None else rows.loss.factors
    return TrainingSet(
        inputs=Blocks.held([rows.inputs.whole()[firsts]]),
        loss=replace(rows.loss[firsts], factors=summed_over_copies(factors)),
        weights=summed_over_copies(rows.shares),
        originals=rows.originals[firsts],
        groups=None if rows.groups is None else rows.groups[firsts],
    )


def without_negligible(rows: TrainingSet) -> TrainingSet:
    """Without the lightest, if they weigh next to nothing together and far less than the others."""
    shares = rows.shares[:, 0]
    is_light = shares < NEGLIGIBLE * weighted.mean(rows.shares, rows.shares)
    if not is_light.any() or shares[is_light].sum() > NEGLIGIBLE * len(rows):
        return rows
    return part_of(rows, ~is_light)


def twice(rows: TrainingSet) -> TrainingSet:
    """With a repeat of each that counts as a row of its own."""
    both = torch.arange(len(rows), device="cpu").repeat(2)
    inputs = Blocks.held([rows.inputs.whole()[both]])
    return TrainingSet(inputs=inputs, loss=rows.loss[both], weights=rows.shares[both])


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
        originals=None if sample.originals is None else sample.originals[taken],
        groups=None if sample.groups is None else sample.groups[taken],
    )


def most_rows(budget: Budget) -> int:
    if budget.limit is None:
        return int(SAMPLED.most)
    # A row's features under the trial's particles take as much as 128 more inputs.
    model = budget.model
    bytes_a_row = budget.working_bytes_an_input * (model.in_features + 128)
    bytes_a_row += budget.bytes_an_encoded_input * most_inputs(columns_of(model).kinds or ())
    return SAMPLED.count(budget.limit / bytes_a_row)


def _of_all(parts: list[Tensor | None]) -> Tensor | None:
    """All ranks have such a tensor, or none has."""
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
