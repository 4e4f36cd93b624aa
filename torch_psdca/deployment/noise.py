"""How the noise varies from row to row: a ridge fit to the logarithm of the residuals' sizes."""

import torch
from torch import Tensor, nn

from torch_psdca.core import weighted
from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.sparse import Inputs, moments


class NoiseShape(nn.Module):
    """Maps standardised inputs and outputs, side by side, to a factor on the noise. It starts as 1.

    Attributes:
        hidden: `[width + 1, units]` and `last`, `[units + 1, K]`, each with its bias last.
        limits: `[2, K]`, the least and most logarithm that was seen. It does not extrapolate.
    """

    hidden: Tensor
    last: Tensor
    limits: Tensor

    units = 128  # Random ReLU features. More follow finer changes of the noise.
    rounds = 3  # Of Fisher scoring, after a first fit. More come nearer to a fit of the mean size.
    farthest = 3.0  # A residual counts as at most so many expected sizes. More follows outliers.

    def __init__(self, width: int, outputs: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("hidden", like.new_zeros(width + 1, self.units))
        self.register_buffer("last", like.new_zeros(self.units + 1, outputs))
        self.register_buffer("limits", like.new_zeros(2, outputs))

    def forward(self, rows: Inputs) -> Tensor:
        logs = self._activations(rows) @ self.last[:-1] + self.last[-1]
        return logs.clamp(self.limits[0], self.limits[1]).exp()

    def fit(
        self,
        rows: Inputs,
        columns: Tensor,
        sizes: Tensor,
        weights: Tensor,
        trust: float,
        groups: Tensor | None,
    ) -> Tensor:
        """To the residuals' `sizes`. Returns each row's factor, had it been left out.

        Residuals that the model has mostly fitted get less `trust` than 1, which evens the factors.
        """
        self._draw_hidden(rows, columns)
        activations = self._activations(rows).cpu().double()
        centre = weighted.mean(activations, weights)
        activations = activations - centre
        roots = weights.sqrt()
        left, values, right = torch.linalg.svd(roots * activations, full_matrices=False)
        # A residual that happens to be 0 would have a logarithm of −∞.
        sizes = sizes + weighted.mean(sizes, weights) / 100 + torch.finfo(self.hidden.dtype).tiny
        next_targets = sizes.log()
        independent = weighted.effective_rows(weights)
        if groups is not None:
            independent /= _design_effect(next_targets, weights, groups)
        for _ in range(1 + self.rounds):
            targets = next_targets
            mean = weighted.mean(targets, weights)
            components = left.T @ (roots * (targets - mean))
            totals = (weights * (targets - mean).square()).sum(0)
            kept = _kept_shares(values, components, totals, len(rows), independent)
            slopes = right.T @ (kept * components / values[:, None]).nan_to_num(0, 0, 0)
            fitted = mean + activations @ slopes
            next_targets = fitted + (sizes / fitted.exp()).clamp(max=self.farthest) - 1

        self.last.copy_(trust * torch.vstack([slopes, -centre @ slopes]))
        self.limits.copy_(trust * torch.stack((fitted - mean).aminmax(dim=0)))
        leverage = left.square() @ kept
        left_out = fitted - mean - (targets - fitted) * leverage / (1 - leverage)
        least, most = self.limits.cpu().double()
        return torch.clamp(trust * left_out, least, most).exp()

    def _draw_hidden(self, rows: Inputs, columns: Tensor) -> None:
        """All the table's `columns` count alike. The noise may follow one that the mean ignores."""
        centre, variance = moments(rows)
        by_column = columns.bincount(variance)
        factors = (by_column * by_column.count_nonzero()).rsqrt().nan_to_num(0, 0)[columns]
        draws = torch.randn(self.hidden.shape, generator=fixed_stream(), device="cpu").double()
        weights = factors[:, None] * draws[:-1]
        biases = draws[-1] / 2 - centre @ weights
        self.hidden.copy_(torch.vstack([weights, biases]))

    def _activations(self, rows: Inputs) -> Tensor:
        return (rows.to(self.hidden) @ self.hidden[:-1] + self.hidden[-1]).relu()


def _design_effect(values: Tensor, weights: Tensor, groups: Tensor) -> float:
    """So many rows tell as much about their mean as one. The fit would else learn each group's."""
    deviations = weights * (values - weighted.mean(values, weights))
    distinct, places = groups.unique(return_inverse=True)
    sums = deviations.new_zeros(len(distinct), values.shape[1]).index_add(0, places, deviations)
    return float((sums.square().sum() / deviations.square().sum()).nan_to_num(1).clamp(min=1))


def _kept_shares(
    values: Tensor, components: Tensor, totals: Tensor, rows: int, independent: float
) -> Tensor:
    """Of each singular direction and output, at the ridge of the highest marginal likelihood."""
    two_a_decade = torch.logspace(6, -2, 17, dtype=values.dtype, device="cpu")
    kept = values**2 / (values**2 + rows * two_a_decade[:, None])
    misfits = (totals - kept @ components.square()).clamp(min=1e-300)
    doubled_surprises = (independent - 1) * misfits.log() - (-kept).log1p().sum(1, keepdim=True)
    # The largest ridge gives even noise. That stands unless the rows speak against it by a nat.
    doubled_surprises[0] -= 2
    return kept[doubled_surprises.argmin(0)].T
