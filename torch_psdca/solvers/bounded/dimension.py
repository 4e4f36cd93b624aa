"""How many directions of the duals the particles must resolve."""

import math
from functools import reduce

import torch
from torch import Tensor

from torch_psdca.network.features import Features
from torch_psdca.solvers.bounded.problem import BoundedProblem

# It looks at so many particles. More see a larger dimension, at a cost that grows as their square.
MEASURED = 256


def effective_dimension(problem: BoundedProblem, positions: Tensor, predictions: Tensor) -> float:
    """An upper estimate of d = tr C(C + nλ2)⁻¹, with C the covariance of √ℓ″·h.

    Fitting g to the noise of M particles spreads their log-weights with a variance of d/M. So
    re-weighting works only while M is well above d. m particles show d′ < m, the dimension at a
    ridge that is 1/(1 − d′/m) times too large, and d is at most that many times d′.
    """
    sampled = positions[:: math.ceil(len(positions) / MEASURED)]
    curvature = problem.loss.curvature(predictions)
    blocks = problem.feature_map.coarse.features(sampled).blocks()
    gram = reduce(torch.add, (_gram(features, curvature[rows]) for rows, features in blocks))
    centred = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    count = len(sampled)
    values = torch.linalg.eigvalsh(centred * (problem.coupling / count)).clamp(min=0)
    seen = float((values / (1 + values)).sum())
    unused_share = max(1 - seen / max(count - 1, 1), 1e-9)
    return min(seen / unused_share, predictions.numel())


def _gram(features: Features, curvature: Tensor) -> Tensor:
    """The particles' products of √ℓ″·h, summed over these rows and the outputs."""
    activations, gates = features
    if features.is_shared:  # The outputs then share their mean curvature too.
        scaled = activations[:, :, 0] * curvature.mean(1).sqrt().to(gates.dtype)
        return (scaled @ scaled.T).double() * (gates @ gates.T)
    scaled = (features.dense() * curvature.sqrt().to(gates)).flatten(1)
    return (scaled @ scaled.T).double()
