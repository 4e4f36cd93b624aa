"""Chooses the ridge, by leave-one-out error of a kernel model.

Near the prior, the network is ridge regression on the features of particles drawn from it. That
has a closed form for every ridge at once, and costs a small part of one fit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.data.spread import TAIL
from torch_psdca.data.standard import best_constant
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.model import MeanFieldNet
from torch_psdca.neurons import evaluate, kind_of

RIDGES = tuple(10 ** (k / 2) for k in range(3, -9, -1))  # nλ2/R², from the most regularised down.
SIZED_AT = RIDGES.index(0.01)  # Or a larger one that was chosen. Less counts what fits only noise.
LEAST_PER_ROW = 3e-7  # Of the ridge. Less fits many rows more closely, in many more epochs.
CROWDED, MOST_CROWDING = 10_000, 4.0  # Easing later or less fits better, in ten times the epochs.
FEATURES, MOST_ROWS = 400, 2000  # More suit the choice better to a large set, in more time.
FLATTEST = 0.03  # Of a loss on labels. Less is surer of separable classes, in more epochs.
FARTHEST = 3.0  # Times an ordinary row's norm. The error of a lone row beyond would decide.
LEAST_ON_LABELS = (
    8e-3  # Of the ridge, over the curvature. Less drives separable classes to the bound.
)
# Fixed features take what only learnt ones could fit for noise. Smoother ones mistake less of it.
SMOOTHER = 0.7
TIED_UP_TO = 0.011  # The largest ridge that a tie favours. More holds feature learning back.
TIE = 0.5  # Over √rows: the share of the error to gain. Less regularises less, and fits noise more.


def crowding(rows: int) -> float:
    """How far to ease a large problem, whose steps are each dearer and also shorter."""
    return min(max(rows / CROWDED, 1), MOST_CROWDING)


class Choice(NamedTuple):
    """`ridge` is nλ2/R². `size` is the root mean square output weight that the fit needed."""

    ridge: float
    size: float


def choose(rows: TrainingSet, model: MeanFieldNet, deviation: float) -> Choice:
    """For standardised rows and a prior of this deviation. It depends on no seed."""
    generator = torch.Generator().manual_seed(0)
    outputs, total = model.out_features, len(rows.inputs)
    real = rows.loss.base.on_residuals
    at = rows.loss.targets if real else best_constant(rows, outputs).expand(total, -1)
    curvatures = rows.loss.curvature(at)
    pulls = rows.loss.derivative(torch.zeros_like(at) if real else at)
    weights = curvatures.mean(1, keepdim=True).clamp(min=1e-12)
    taken = torch.randperm(total, generator=generator, device="cpu")[:MOST_ROWS]
    norms = torch.linalg.vector_norm(rows.inputs[taken], dim=1)
    taken = taken[norms <= FARTHEST * norms.quantile(1 - TAIL)]
    roots, responses = (weights / weights.mean())[taken].sqrt(), (pulls / weights)[taken]
    if real:
        responses = at[taken]
    responses = roots * (responses - (roots**2 * responses).sum(0) / roots.square().sum())
    shape = FEATURES, model.particles.shape[1]
    draws = torch.randn(shape, generator=generator, dtype=model.particles.dtype, device="cpu")
    ridges = responses.new_tensor(RIDGES)
    inputs, margin = rows.inputs[taken].to(model.particles), 1 + TIE / math.sqrt(len(taken))
    draws = (SMOOTHER if real else 1) * deviation * draws.to(inputs)
    activations, gates = evaluate(kind_of(model.neuron), draws, inputs, outputs, 1.0)
    features = (activations[:, :, 0] * gates[:, :1]).T.cpu().double() * roots / FEATURES**0.5
    errors, dimensions, sizes = _leave_one_out(features, responses, ridges)
    allowed = torch.ones_like(ridges, dtype=torch.bool)
    if not kind_of(model.neuron).closed_form:  # It has only re-weighting to be fitted by.
        allowed[1:] = outputs * dimensions[1:] <= model.num_particles / 5
    least, best = errors.where(allowed, math.inf).min(0)
    tied = (errors <= margin * least) & (ridges <= ridges[best].clamp(min=TIED_UP_TO))
    index = int(tied.byte().argmax())
    # A loss on labels flattens as the fit gets sure, about as the error falls.
    left = float(errors[index]) / (float(responses.square().mean()) or 1)
    flattening = 1 if real else min(max(left, FLATTEST), 1)
    # The rows that were left out would resolve finer detail.
    chosen = float(ridges[index]) * len(taken) / total
    chosen = max(chosen, LEAST_PER_ROW * total * crowding(total) ** 2, RIDGES[-1] * deviation**2)
    chosen *= flattening * float(weights.mean())
    chosen = chosen if real else max(chosen, LEAST_ON_LABELS * float(curvatures.mean()))
    return Choice(chosen, float(sizes[min(index, SIZED_AT)]))


def _leave_one_out(features: Tensor, responses: Tensor, ridges: Tensor) -> tuple[Tensor, ...]:
    """The mean square error, the effective dimension and the norm of the fit, at each ridge."""
    wide = len(features) <= features.shape[1]
    values, vectors = torch.linalg.eigh(features @ features.T if wide else features.T @ features)
    values = values.clamp(min=1e-12)
    vectors = vectors if wide else features @ (vectors * values.rsqrt())
    kept = values / (values + ridges[:, None])
    fitted = kept[:, :, None] * (vectors.T @ responses)
    residuals, sizes = responses - vectors @ fitted, (fitted.square().sum(2) / values).sum(1).sqrt()
    leverages = kept @ vectors.square().T
    return (residuals / (1 - leverages[:, :, None])).square().mean((1, 2)), kept.sum(1), sizes
