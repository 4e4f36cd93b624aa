"""How many directions of the duals the particles must resolve."""

import torch
from torch import Tensor

from torch_psdca.solvers.problem import Problem

MEASURED = 256  # Particles. More see a larger dimension, at a cost that grows with their square.


def effective_dimension(problem: Problem, positions: Tensor, predictions: Tensor) -> float:
    """An upper estimate of d = tr C(C + nλ2)⁻¹, with C the covariance of √ℓ″·h.

    Fitting g to the noise of M particles spreads their log-weights with a variance of d/M. So
    re-weighting works only while M is well above d. m particles show d′ < m, the dimension at a
    ridge that is 1/(1 − d′/m) times too large, and d is at most that many times d′.
    """
    curvature = problem.loss.curvature(predictions)
    gram = None
    for rows, (activations, gates) in problem.feature_map.coarse.features(positions).blocks():
        if activations.shape[2] == 1:  # The outputs share them, and the mean curvature.
            scaled = activations[:, :, 0] * curvature[rows].mean(1).sqrt().to(gates.dtype)
            part = (scaled @ scaled.T).double() * (gates @ gates.T)
        else:
            scaled = (activations * gates[:, None] * curvature[rows].sqrt().to(gates)).flatten(1)
            part = (scaled @ scaled.T).double()
        gram = part if gram is None else gram + part
    assert gram is not None
    count = len(gram)
    gram = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    values = torch.linalg.eigvalsh(gram * (problem.coupling / count)).clamp(min=0)
    seen = float((values / (1 + values)).sum())
    return min(seen / max(1 - seen / max(count - 1, 1), 1e-9), predictions.numel())
