"""Which rows are not independent, and so must be held out together.

Each row has an origin, which is a number. The draws of an augmented row share theirs, and so do the
copies of a row, as a join leaves them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.data.training_set import TrainingSet, row_hashes

FEWEST_DISTINCT = 50  # Among fewer distinct rows, repeats are taken for real.
MOST_CONFLICTS = 0.05  # So are they if over this share of the inputs come with several targets.


class Distinct(NamedTuple):
    """Where each distinct value first stands, and every value's number among those."""

    firsts: Tensor
    numbers: Tensor

    @staticmethod
    def among(values: Tensor) -> "Distinct":
        distinct, groups = values.unique(return_inverse=True)
        places = torch.arange(len(values), device="cpu")
        firsts = torch.full_like(distinct, len(values)).scatter_reduce(0, groups, places, "amin")
        firsts, order = firsts.sort()
        return Distinct(firsts=firsts, numbers=order.argsort()[groups])


def without_copies(input_hashes: Tensor, target_hashes: Tensor) -> Distinct | None:
    """The distinct rows. None if there are no copies, or if the rows repeat by chance."""
    inputs = len(input_hashes.unique())
    if inputs == len(input_hashes) or inputs < FEWEST_DISTINCT:
        return None
    rows = Distinct.among(_scrambled(input_hashes) + target_hashes)
    copies = len(input_hashes) - len(rows.firsts)
    # Inputs that repeat with other targets are real repeats, and show the noise.
    conflicts = len(rows.firsts) - inputs
    return rows if 10 * conflicts < copies and conflicts < MOST_CONFLICTS * inputs else None


def with_origins(rows: TrainingSet, ranks: Ranks) -> TrainingSet:
    """They are numbered over all ranks, since a row's copies may lie on any."""
    own_rank = ranks.rank if ranks.share_rows else 0
    if rows.origins is not None:  # They are draws.
        return replace(rows, origins=rows.origins * ranks.size + own_rank)
    own_inputs = rows.inputs.map(_block_hashes).whole()
    own_hashes = torch.stack([own_inputs, row_hashes(rows.loss.targets)])
    by_rank = ranks.row_holders(own_hashes)
    input_hashes, target_hashes = torch.cat(by_rank, 1)
    if without_copies(input_hashes, target_hashes) is None:
        origins = torch.arange(len(input_hashes), device="cpu")
    else:
        origins = Distinct.among(input_hashes).numbers
    lengths = [hashes.shape[1] for hashes in by_rank]
    return replace(rows, origins=origins.split(lengths)[own_rank])


def count(rows: TrainingSet, ranks: Ranks) -> int:
    """Of the origins on all ranks. They are numbered from 0, with few gaps."""
    if rows.origins is None:
        return sum(ranks.row_holders(len(rows)))
    return 1 + max(ranks.row_holders(int(rows.origins.max())))


def held_out(rows: TrainingSet, share: float) -> Tensor:
    """A mask of about this share of the rows. It depends on no seed."""
    return _lots(_origins(rows)) < share


def folds(rows: TrainingSet, count: int) -> Tensor:
    """For each row one of so many. They do not follow which rows are held out."""
    return (count * _lots(~_origins(rows))).long()


def _block_hashes(block: Any) -> Tensor:
    parts = block.values() if isinstance(block, dict) else [block]
    return torch.stack([row_hashes(part) for part in parts]).sum(0)


def _origins(rows: TrainingSet) -> Tensor:
    return torch.arange(len(rows), device="cpu") if rows.origins is None else rows.origins


def _lots(numbers: Tensor) -> Tensor:
    """For each number one that looks uniform, from 0 to under 1."""
    return (_scrambled(numbers) & (2**52 - 1)).double() / 2**52


def _scrambled(numbers: Tensor) -> Tensor:
    """Each bit of the result depends on all of a number's. The products wrap around."""
    for odd_factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        numbers = (numbers + 1) * odd_factor
        numbers = numbers ^ (numbers >> 32)
    return numbers
