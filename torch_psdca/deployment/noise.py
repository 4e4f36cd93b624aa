"""How the noise varies from row to row: a ridge fit to the logarithm of the residuals' sizes."""

import torch
from torch import Tensor, nn

UNITS = 128  # Random ReLU features. More follow finer changes of the noise.
ROUNDS = 3  # Of Fisher scoring. More come nearer to the fit of the mean size.
FARTHEST = 3.0  # Times its expected size, a residual counts no more. More follows outliers.


class NoiseShape(nn.Module):
    """Maps standardised inputs and outputs, side by side, to a factor on the noise. It starts as 1.

    Attributes:
        hidden: `[width + 1, UNITS]` and `last`, `[UNITS + 1, K]`, each with its bias last.
        limits: `[2, K]`, the least and most logarithm that was seen. It does not extrapolate.
    """

    hidden: Tensor
    last: Tensor
    limits: Tensor

    def __init__(self, width: int, outputs: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("hidden", like.new_zeros(width + 1, UNITS))
        self.register_buffer("last", like.new_zeros(UNITS + 1, outputs))
        self.register_buffer("limits", like.new_zeros(2, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        logs = self._units(rows.to(self.hidden)) @ self.last[:-1] + self.last[-1]
        return logs.clamp(self.limits[0], self.limits[1]).exp()

    def fit(self, rows: Tensor, groups: Tensor, sizes: Tensor, trust: float) -> Tensor:
        """To the residuals' `sizes`. Returns each row's factor, had it been left out.

        All groups of columns count alike, since the noise may depend on one that the mean ignores.
        Residuals that the model has mostly fitted get less `trust` than 1, which evens the factors.
        """
        variance, centre = torch.var_mean(rows, 0, correction=0)
        totals = groups.bincount(variance)
        factors = (totals * totals.count_nonzero()).rsqrt().nan_to_num(0, 0)[groups]
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(self.hidden.shape, generator=generator, device="cpu").double()
        weights = factors[:, None] * draws[:-1]
        self.hidden.copy_(torch.vstack([weights, draws[-1] / 2 - centre @ weights]))
        units = self._units(rows.to(self.hidden)).cpu().double()
        left, values, right = torch.linalg.svd(units - units.mean(0), full_matrices=False)
        sizes = sizes + sizes.mean(0) / 100 + torch.finfo(self.hidden.dtype).tiny
        logs = sizes.log()
        for _ in range(ROUNDS + 1):
            mean = logs.mean(0)
            parts = left.T @ (logs - mean)
            shrunk = _shrinkage(values, parts, (logs - mean).square().sum(0), len(logs))
            fitted, working = mean + left @ (shrunk * parts), logs
            logs = fitted + (sizes / fitted.exp()).clamp(max=FARTHEST) - 1
        last = trust * right.T @ (shrunk * parts / values[:, None]).nan_to_num(0, 0, 0)
        self.last.copy_(torch.vstack([last, -units.mean(0) @ last]))
        self.limits.copy_(trust * torch.stack((fitted - mean).aminmax(dim=0)))
        leverage = left.square() @ shrunk
        without = fitted - mean - (working - fitted) * leverage / (1 - leverage)
        return torch.clamp(trust * without, *self.limits.cpu().double()).exp()

    def _units(self, rows: Tensor) -> Tensor:
        return (rows @ self.hidden[:-1] + self.hidden[-1]).relu()


def _shrinkage(values: Tensor, parts: Tensor, totals: Tensor, rows: int) -> Tensor:
    """Of each singular direction and output, at the ridge of the highest marginal likelihood."""
    ridges = rows * torch.logspace(6, -2, 17, dtype=values.dtype, device="cpu")[:, None]
    shrunk = values**2 / (values**2 + ridges)
    misfits = (totals - shrunk @ parts.square()).clamp(min=1e-300)
    surprises = (rows - 1) * misfits.log() - (-shrunk).log1p().sum(1, keepdim=True)
    # The noise is taken to be even unless the rows speak against it by more than a nat.
    surprises[0] -= 2
    return shrunk[surprises.argmin(0)].T
