"""The prior's deviation for each group of inputs, by marginal likelihood.

Near the prior, the network is ridge regression on the features of particles drawn from it. The
evidence of that has a closed form. It is taken for the loss's quadratic form at the best constant.
"""

import math

import torch
from torch import Tensor

from torch_psdca.evidence.measuring import best_constant
from torch_psdca.losses import RowLoss
from torch_psdca.network.neurons import Kind

PARTICLES, ROWS = 256, 2000  # Drawn anew for each step. More see weaker columns, in more time.
STEPS, RATE = 30, 0.3  # Of Adam on the logarithms. More let a column fall further.
SPREAD = 0.6  # Of those logarithms under their own prior. More drops useless and weak columns.
TAILS = 2.0  # Its degrees of freedom, as a Student's t. Fewer let a few columns stand out more.
COMMON = 1.4  # The most of their common part. Beyond it the neurons are all steps.
# A share of the variance is spread evenly afterwards, so that weak columns can still be learnt.
# Useless ones are then fitted too, so beyond FEW columns the share falls as their square. For
# labels it stays, since their quadratic form misses more.
SHARED, FEW = 0.05, 8
LEAST_RIDGE = 3e-7  # For each row. Less is lost in the rounding of float32 features.


class Evidence:
    """For a `neuron` with solved output weights, on rows with this loss. It depends on no seed."""

    def __init__(self, neuron: Kind, loss: RowLoss, outputs: int, device: torch.device) -> None:
        slopes = loss.derivative(best_constant(loss, outputs).expand(len(loss), -1))
        weights = slopes.new_ones(len(loss), 1) if loss.factors is None else loss.factors
        self._roots = (weights.mean(1, keepdim=True) / weights.mean()).sqrt().to(device)
        responses = (slopes.to(device) / self._roots).nan_to_num(0, 0, 0)
        responses = responses[:, responses.any(0)]
        self._labels = loss.base.on_labels
        self._neuron, self._responses = neuron, responses / responses.square().mean(0).sqrt()

    def gain(self, old: Tensor, new: Tensor) -> float:
        """Of the log evidence, from the `old` inputs to the `new`.

        For labels the quadratic form overstates it, and more so if little is left to explain.
        """
        (before, left), (after, _) = self._surprise(old), self._surprise(new)
        return (before - after) * (left**2 if self._labels else 1)

    def _surprise(self, inputs: Tensor) -> tuple[float, float]:
        """−log evidence at the best ridge, up to a constant, and the share of the variance left."""
        features, responses = self._draw(inputs, torch.Generator().manual_seed(0), 1.0)
        left, values, _ = torch.linalg.svd(features.double(), full_matrices=False)
        ridges = (
            LEAST_RIDGE * len(left) * torch.logspace(0, 9, 28, device="cpu").to(values)[:, None]
        )
        explained = (values**2 / (values**2 + ridges)) @ (left.T @ responses).square()
        misfits = (responses.square().sum(0) - explained).clamp(min=1e-300)
        volumes = (values**2 / ridges).log1p().sum(1, keepdim=True)
        # The noise of labels is known, and that of real targets is at its likeliest.
        surprises = ((misfits if self._labels else len(left) * misfits.log()) + volumes).sum(1)
        best = int(surprises.argmin())
        return float(surprises[best]) / 2, float(misfits[best].mean().nan_to_num()) / len(left)

    def deviations(self, inputs: Tensor, groups: Tensor, columns: int, steps: int) -> Tensor:
        """Factors for the inputs. Their groups' logarithms have a common part, and their own."""
        generator, count = torch.Generator().manual_seed(0), int(groups.max()) + 1
        groups, variances = groups.to(inputs.device), inputs.square().mean(0)
        logs = inputs.new_zeros(count + 2, requires_grad=True)
        adam = torch.optim.Adam([logs], betas=(0.7, 0.95), foreach=False)

        def factors(shared: float = 0) -> Tensor:
            squares = (2 * logs[groups]).exp()
            squares = squares * (variances.sum() / (squares @ variances)).nan_to_num(1)
            # ReLU has no scale of its own, and a common factor would only weigh its biases.
            common = logs[-2].clamp(max=COMMON) * (not self._neuron.closed_form)
            return ((1 - shared) * squares + shared).sqrt() * common.exp()

        for step in range(steps if self._responses.numel() and variances.any() else 0):
            with torch.enable_grad():
                features, responses = self._draw(inputs, generator, factors())
                ridge = (2 * logs[-1].double() - 1).exp() + LEAST_RIDGE * len(features)
                by_features, by_ridge = _slopes(features.detach(), responses, ridge.detach())
                prior = (TAILS + 1) * (logs[:-1].square() / (TAILS * SPREAD**2)).log1p().sum()
                surrogate = (by_features * features).sum() + by_ridge * ridge + prior
                (logs.grad,) = torch.autograd.grad(surrogate, logs)
            adam.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / steps))
            adam.step()
        return factors(SHARED * (1 if self._labels else min(FEW / columns, 1) ** 2)).detach().cpu()

    def _draw(
        self, inputs: Tensor, generator: torch.Generator, factors: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """Centred features of unit variance, `[rows, particles]`, and their rows' responses."""
        rows = torch.randperm(len(inputs), generator=generator, device="cpu")[:ROWS].to(
            inputs.device
        )
        shape = PARTICLES, self._neuron.num_parameters(inputs.shape[1], 1) - 1
        draws = torch.randn(shape, generator=generator, device="cpu").to(inputs)
        features = self._neuron.hidden(draws, inputs[rows] * factors).T
        roots = self._roots[rows].to(inputs)
        features = roots * (features - (roots.square().T @ features) / roots.square().sum())
        return features * (len(rows) / (features.square().sum() + 1e-30)).sqrt(), self._responses[
            rows
        ]


def _slopes(features: Tensor, responses: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Of twice the surprise, Σ_k n·log(y_kᵀ·A⁻¹·y_k) + log det A, with A = Φ·Φᵀ + ridge."""
    (rows, count), outputs = features.shape, responses.shape[1]
    tall = rows > count
    gram = (features.T @ features if tall else features @ features.T).double()
    gram.diagonal().add_(
        ridge + 4 * math.sqrt(count) * torch.finfo(features.dtype).eps * gram.diagonal()
    )
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    if tall:
        solved = features @ inverse.to(features)
        duals = (responses - solved @ (features.T @ responses.to(features))) / ridge
    else:
        solved, duals = inverse.to(features) @ features, inverse @ responses
    weights = (features.T @ duals.to(features)) if not tall else solved.T @ responses.to(features)
    gains = rows / (ridge * duals.square().sum(0) + weights.square().sum(0) + 1e-300)
    by_features = 2 * (outputs * solved - (gains * duals).to(features) @ weights.T)
    trace = inverse.trace() + (rows - len(gram)) / ridge
    return by_features, outputs * trace - gains @ duals.square().sum(0)
