"""Which rows are not independent, and so must be held out together.

The copies of a row, and the draws of an augmented one, share their original. That is also their
origin, unless the user has put the rows in groups.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.data.copies import Distinct, original_keys, scrambled
from torch_psdca.data.training_set import TrainingSet


def with_origins(rows: TrainingSet, ranks: Ranks) -> TrainingSet:
    """Originals and groups are numbered from 0 over all ranks, since their rows may lie on any."""
    keys: Tensor | None
    if rows.originals is not None:  # They are draws, which each rank has numbered for itself.
        keys = rows.originals * ranks.size + _own_place(ranks)
    else:
        keys = original_keys(rows, ranks)
    if keys is None:
        before = sum(ranks.row_holders(len(rows))[: _own_place(ranks)])
        originals = before + torch.arange(len(rows), device="cpu")
    else:
        originals = _numbered(keys, ranks)
    if rows.groups is None:
        return replace(rows, originals=originals)
    rows = replace(rows, originals=originals, groups=_numbered(rows.groups, ranks))
    if count(rows.origins, ranks) < 2:
        raise ValueError(
            "groups has a single group with any weight, so nothing shows how a new one differs. "
            "Give at least two, or leave groups out"
        )
    return rows


def count(numbers: Tensor, ranks: Ranks) -> int:
    """Of the origins or the originals that have these `numbers`, on all ranks."""
    return 1 + max(ranks.row_holders(int(numbers.max())))


def held_out(origins: Tensor, count: int, share: float) -> Tensor:
    """A mask of the rows from this share of `count` origins, or from one. It depends on no seed."""
    every_lot = _lots(torch.arange(count, device="cpu"))
    return _lots(origins) <= every_lot.kthvalue(max(round(share * count), 1)).values


def folds(origins: Tensor, count: int) -> Tensor:
    """For each row one of so many. They do not follow which rows are held out."""
    # Each run of so many origins has one in every fold, so that even two lie in different ones.
    return (origins + (count * _lots(~(origins // count))).long()) % count


def _own_place(ranks: Ranks) -> int:
    return ranks.rank if ranks.share_rows else 0


def _numbered(keys: Tensor, ranks: Ranks) -> Tensor:
    by_rank = ranks.row_holders(keys)
    numbers = Distinct.among(torch.cat(by_rank)).numbers
    own: Tensor = numbers.split([len(part) for part in by_rank])[_own_place(ranks)]
    return own


def _lots(numbers: Tensor) -> Tensor:
    """For each number one that looks uniform, from 0 to under 1."""
    return (scrambled(numbers) & (2**52 - 1)).double() / 2**52
