"""How the band widens past the last training date: as a level that wanders would have it."""

import math

import torch
from torch import Tensor, nn

from torch_psdca.evidence.backtest import Later

# A few stretches of time tell little about the next, so their excess counts so many times. It is
# the square of Student's 95% quantile for three that do not overlap, over the normal one.
CAUTION = 2.0
FARTHEST = 100.0  # In usual horizons. A date beyond that is an open end, such as 9999-12-31.


class Horizon(nn.Module):
    """Maps a table's cells to a further variance over σ², `[n, K]`. It is 0 up to the last dates.

    Attributes:
        column: The D columns of dates.
        last: Each one's last in training, in whole seconds.
        usual: Its median horizon in the backtest, in seconds.
        excess: `[D, K]`, the variance at that horizon. Half of it comes at once.
    """

    column: Tensor
    last: Tensor
    usual: Tensor
    excess: Tensor

    def __init__(self, columns: int, outputs: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("column", like.new_zeros(columns, dtype=torch.int64))
        self.register_buffer("last", like.new_zeros(columns, dtype=torch.int64))
        self.register_buffer("usual", like.new_ones(columns, dtype=torch.int64))
        self.register_buffer("excess", like.new_zeros(columns, outputs))

    def forward(self, cells: Tensor) -> Tensor:
        column, last, usual = torch.stack([self.column, self.last, self.usual]).to(cells.device)
        horizons: Tensor = ((cells[:, column] - last) / usual).to(self.excess)
        growth = (1 + horizons.clamp(max=FARTHEST)) / 2
        return growth.masked_fill(~(horizons > 0), 0) @ self.excess

    def fit(self, slot: int, column: int, last: float, cuts: list[Later], noise: Tensor) -> None:
        """`noise` is the variance of the band on the training dates, in the units of the `cuts`."""
        self.column[slot] = column
        if not cuts:
            return
        horizons, squares, usual = map(torch.cat, zip(*cuts, strict=True))
        excess = CAUTION * (squares - usual).mean(0).clamp(min=0)
        self.last[slot] = math.ceil(last)
        self.usual[slot] = int(horizons.median().ceil())
        self.excess[slot] = (excess / noise).nan_to_num(0, 0).to(self.excess)
