"""Whether rows have moved away from the standardisation that a trained model has kept."""

from typing import NamedTuple

from torch import Tensor

from torch_psdca.core.sparse import Inputs, moments
from torch_psdca.data.standard import Standard


def targets_have_moved(kept: Standard, fresh: Standard, are_labels: bool) -> bool:
    """Whether their centre has moved by over a spread, or that by over a factor of two."""
    old = kept.maps
    new = fresh.maps
    if are_labels:
        return bool((old.output_centre != 0).any() or (old.output_spread != 1).any())
    shift = (old.exact_output_centre() - new.exact_output_centre()).abs()
    has_moved = shift > new.output_spread.maximum(old.output_spread)
    doublings = (old.output_spread / new.output_spread).nan_to_num(1).log2().abs()
    return bool(has_moved.any() or (doublings > 1).any())


class Extent(NamedTuple):
    """Of all the standardised inputs together, in units of the spread that was measured for them.

    Attributes:
        offset: Of their mean from 0. Sparse columns and outliers leave some from the start.
    """

    offset: Tensor
    spread: Tensor

    @staticmethod
    def of(standard: Standard, inputs: Inputs) -> "Extent":
        means, variances = moments(inputs)
        unit = standard.maps.input_spread.norm()
        return Extent(offset=means.norm().cpu() / unit, spread=variances.sum().sqrt().cpu() / unit)


def inputs_have_moved(kept: Extent, fresh: Extent) -> bool:
    """By the same measure as for targets."""
    shift = kept.offset - fresh.offset
    doublings = (kept.spread / fresh.spread).log2().abs()
    return bool(shift > 1 or doublings > 1)
