"""Sorts a row's quantiles, so that they cannot cross. That never adds to their pinball loss."""

from torch import Tensor, nn


def ranks_of(levels: tuple[float, ...]) -> list[int]:
    return [sorted(levels).index(level) for level in levels]


def in_order(outputs: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The k-th least of a row goes to the output with the k-th least level."""
    return outputs.sort(1).values[:, ranks_of(levels)] if len(levels) > 1 else outputs


class InOrder(nn.Module):
    """The same, as a layer."""

    def __init__(self, levels: tuple[float, ...]) -> None:
        super().__init__()
        self.ranks = ranks_of(levels)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.sort(1)[0][:, self.ranks]
