"""Whether rows have moved away from the standardisation that a trained model has kept."""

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
