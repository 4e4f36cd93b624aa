"""The unadjusted Langevin algorithm."""

from itertools import repeat

import torch
from torch import Tensor

from torch_psdca.samplers.estimators import Estimator, Minibatch
from torch_psdca.samplers.finite_sum import FiniteSum
from torch_psdca.samplers.langevin import Unadjusted


class ULA(Unadjusted):
    """θ′ = θ − η·∇U + √(2η)·ξ, `steps` times, with η = `step_size`.

    It targets exp(−U) with a bias: on a Gaussian of variance σ² it settles at σ²/(1 − η/(2σ²)).
    """

    name = "ula"

    def _estimator(
        self, target: FiniteSum, positions: Tensor, generator: torch.Generator
    ) -> Estimator:
        return Minibatch(target, repeat(None))
