"""The dual's curvature on fixed particles."""

from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from torch_psdca.core.conjugate_gradients import Iterate, conjugate_gradients
from torch_psdca.core.weights import Weights
from torch_psdca.losses import RowLoss
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.problem import Problem


class NewtonSystem:
    """I + τ·Sᵀ·C·S/(nλ2), with C the features' weighted covariance, which is never formed.

    τ is the `damping`. The `loss` is that of the features' rows, and the `duals` are those that a
    step starts from.

    Attributes:
        root: S, where S·Sᵀ is ℓ″(f). A solution z stands for the change S·z of the duals.
    """

    def __init__(
        self,
        problem: Problem,
        features: FeatureSet,
        weights: Weights,
        loss: RowLoss,
        *,
        damping: float = 1.0,
        duals: Tensor | None = None,
    ) -> None:
        self._features = features
        self._weights = weights.values
        self._coupling = problem.coupling
        self._damping = damping
        self.predictions = features.combine(weights.values)
        self.root = loss.root(self.predictions, duals)

    def solutions(self, right_side: Tensor) -> Iterator[Iterate]:
        return conjugate_gradients(self._product, right_side, least_eigenvalue=1)

    def response(self, pull: Tensor, iterations: int) -> Tensor:
        """The change of g that answers a `pull` on the predictions, as the weights give way."""
        *_, last = islice(self.solutions(self.root.transposed(pull)), iterations)
        return self.root.times(last.solution)

    def energy_variance(self, z: Tensor) -> Tensor:
        """The variance, over the particles, of the change that z makes to U."""
        return self._weights @ (self._coupling * self._centred_pairing(z)).square()

    def _product(self, z: Tensor) -> Tensor:
        spread = self._features.combine(self._weights * self._centred_pairing(z))
        return z.add(self.root.transposed(spread), alpha=self._damping * self._coupling)

    def _centred_pairing(self, z: Tensor) -> Tensor:
        paired = self._features.pair(self.root.times(z))
        return paired - self._weights @ paired
