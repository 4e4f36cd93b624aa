"""Finds the rows that are copies of one another, as a join leaves them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.ranks import Ranks
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.training_set import TrainingSet, row_hashes

FEWEST_DISTINCT = 50  # Fewer distinct rows may be all the cases there are, so repeats are real.
FEWEST_MEASURED = 10  # But not if there are so many, and a column of fractions differs in each.
MOST_CONFLICTS = 0.05  # Repeats are real too if over this share of the inputs have several targets.
GLANCE = 256  # So many first rows show which columns cannot be identifiers.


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


def original_keys(rows: TrainingSet, ranks: Ranks) -> Tensor | None:
    """Copies share one, whichever ranks hold them. None if there are none, but for chance."""
    identifiers = set.intersection(*ranks.row_holders(_identifiers(rows.inputs)))
    input_hashes = rows.inputs.map(lambda block: _hashes(block, sorted(identifiers))).whole()
    keys = scrambled(input_hashes) + row_hashes(rows.loss.targets, torch.float64)
    all_inputs, all_keys = torch.cat(ranks.row_holders(torch.stack([input_hashes, keys])), 1)
    inputs = len(all_inputs.unique())
    if inputs == len(all_inputs) or inputs < FEWEST_MEASURED:
        return None
    if inputs < FEWEST_DISTINCT and not _has_measurements(rows.inputs, input_hashes, ranks):
        return None
    distinct_rows = len(all_keys.unique())
    copies = len(all_keys) - distinct_rows
    # Inputs that repeat with other targets are real repeats, and show the noise.
    conflicts = distinct_rows - inputs
    return keys if 10 * conflicts < copies and conflicts < MOST_CONFLICTS * inputs else None


def scrambled(numbers: Tensor) -> Tensor:
    """Each bit of the result depends on all of a number's. The products wrap around."""
    for odd_factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        numbers = (numbers + 1) * odd_factor
        numbers = numbers ^ (numbers >> 32)
    return numbers


def _identifiers(inputs: Blocks) -> set[int]:
    """The columns of whole numbers or codes that never repeat. Copies may differ in those."""
    first = next(iter(inputs))
    if not isinstance(first, Tensor) or first.ndim != 2:
        return set()
    first = first[:GLANCE].double()
    whole = (first == first.round()).all(0).nonzero()[:, 0]
    candidates = whole[_never_repeat(first[:, whole])]
    if not len(candidates):
        return set()
    cells = inputs.map(lambda block: block[:, candidates].double()).whole()
    return set(candidates[_never_repeat(cells)].tolist())


def _has_measurements(inputs: Blocks, hashes: Tensor, ranks: Ranks) -> bool:
    """Whether a column of fractions tells all distinct rows apart. Chance does not repeat those."""
    is_first = torch.zeros_like(hashes, dtype=torch.bool)
    is_first[Distinct.among(hashes).firsts] = True
    own = inputs.where(is_first).whole()
    if not isinstance(own, Tensor):
        return False
    all_hashes = torch.cat(ranks.row_holders(hashes[is_first]))
    all_cells = torch.cat(ranks.row_holders(own.reshape(len(own), -1).double()))
    cells = all_cells[Distinct.among(all_hashes).firsts]
    has_fractions = (cells != cells.round()).any(0)
    return bool(_never_repeat(cells[:, has_fractions]).any())


def _never_repeat(columns: Tensor) -> Tensor:
    return (columns.T.sort().values.diff() > 0).all(1)


def _hashes(block: Any, without: list[int]) -> Tensor:
    if without:
        block = block.index_fill(1, torch.tensor(without, device="cpu"), 0)
    parts = block.values() if isinstance(block, dict) else [block]
    return torch.stack([row_hashes(part, torch.float64) for part in parts]).sum(0)
