"""What the rivals share: the problem, the start at the prior, and the steps' bookkeeping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import non_negative, positive
from torch_psdca.core.randomness import Purpose, normal, resolve_seed, stream
from torch_psdca.core.weights import Weights
from torch_psdca.data import loaders
from torch_psdca.data.memory import alike, workplace
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.losses import LossChoice
from torch_psdca.network.features import FeatureSet
from torch_psdca.network.model import MeanFieldNet, is_trained, settle_scale
from torch_psdca.solvers.families import family_of
from torch_psdca.solvers.free_particles import ParticleProblem, in_users_coordinates
from torch_psdca.training.context import plain_mode, trainable
from torch_psdca.training.start import make_room, selection_for
from torch_psdca.training.writing import Writer


class Baseline(torch.optim.Optimizer, ABC):
    """Its particles move with equal weights, from a trained model's or else from the prior's.

    It has PSDCA's kernels, ignores `.grad` as that does, and counts its work in the same way.
    """

    def __init__(
        self,
        model: MeanFieldNet,
        data: loaders.Data,
        *,
        loss: LossChoice,
        lambda1: float,
        lambda2: float,
        lr: float,
        seed: int | None = None,
        sample_weight: Any = None,
        warm_start: bool = True,
    ) -> None:
        model = trainable(model, type(self).__name__)
        lambda1 = positive("lambda1", lambda1)
        lambda2 = positive("lambda2", lambda2)
        settle_scale(model, has_lambda=True)
        self._family = family_of(model)
        self._bound: ParticleProblem | None = None
        with plain_mode(model):
            source = Source.read(self._family.budget, data, loss, sample_weight)
            ranks = self._family.ranks
            kept = Standard.of(model) if warm_start else None
            kept = kept and _without_intercept(kept, source).with_means_of(source.given, ranks)
            selection = selection_for(self._family, source.given)
            self._standard = selection.settings(lambda1, lambda2, kept).standard
            make_room(self._family, self._standard)
            self._goes_on = warm_start and (kept is None or self._standard is kept)
            output_bound = self._family.output_bound((self._standard or model).scale)
            self._rows = source.checked(source.given, self._standard, output_bound)
        self._writer = Writer(model, source.model_columns)
        defaults = {"lambda1": lambda1, "lambda2": lambda2, "lr": non_negative("lr", lr)}
        super().__init__([model.particles], defaults)
        self.state[model.particles] = {"step": 0, "seed": resolve_seed(seed), "work": 0.0}

    @property
    def gradient_evaluations(self) -> float:
        """The work so far. One is a gradient for all particles on all rows."""
        return float(self._state["work"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step of the method, whatever form the data has."""
        with torch.enable_grad():
            value = None if closure is None else closure()
        model = self._family.model
        state = self._state
        group = self.param_groups[0]
        if not model.particles.requires_grad:
            return value
        with plain_mode(model):
            problem = self._problem(group["lambda1"], group["lambda2"])
            # The seed and the step are the whole random state, so a loaded run keeps its bits.
            generator = stream(state["seed"], Purpose.EPOCH, state["step"], problem.device)
            particles = model.particles.detach().to(problem.like, copy=True)
            if not state["step"] and self._goes_on and is_trained(model):
                weights = Weights(model.log_weights.to(particles).double().log_softmax(0))
                particles = particles[weights.select(len(particles), generator)]
            elif not state["step"]:
                particles = self._start(particles, problem, generator)
            changes = self._move(particles, problem, float(group["lr"]), generator)
            if not math.isfinite(particles.sum()):
                raise RuntimeError(
                    f"{type(self).__name__} diverged at lr={group['lr']:g}. Lower it. The model "
                    "keeps its last finite particles"
                )
            equal = Weights.equal(len(particles), problem.device)
            self._writer.write(problem, particles, equal, self._standard, generator)
            state.update(changes, step=state["step"] + 1)
        return value

    def __getstate__(self) -> dict[str, Any]:
        names = ("_family", "_bound", "_standard", "_goes_on", "_rows", "_writer")
        own = {name: getattr(self, name) for name in names}
        return super().__getstate__() | own

    @abstractmethod
    def _move(
        self, particles: Tensor, problem: ParticleProblem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        """Move the particles in place, and return the changes to the state."""

    @property
    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.state[self._family.model.particles]
        return state

    def _start(self, like: Tensor, problem: ParticleProblem, generator: torch.Generator) -> Tensor:
        draws = normal((len(like), problem.feature_map.width), like, generator)
        return draws.mul_(problem.prior_std)

    def _problem(self, lambda1: float, lambda2: float) -> ParticleProblem:
        model = self._family.model
        if self._bound is None or not alike(self._bound.like, workplace(model)):
            self._bound = in_users_coordinates(model, self._rows, self._standard)
        return self._bound.with_lambdas(lambda1, lambda2)


def _without_intercept(standard: Standard, source: Source) -> Standard:
    """These methods have none. The outputs' centre takes its place, unless they are logits."""
    maps = standard.maps
    if not source.given.loss.base.on_labels:
        centre = maps.exact_output_centre() + maps.output_spread * maps.intercept
        standard = standard.centred_on(centre, needs_float64=maps.output_rest is not None)
    return standard.changed(intercept=0)


def slopes(problem: ParticleProblem, particles: Tensor) -> tuple[FeatureSet, Tensor]:
    """The coarse features, and ℓ′(f)."""
    features = problem.feature_map.coarse.features(particles)
    weights = problem.loss.targets.new_full((len(particles),), 1 / len(particles))
    return features, problem.loss.derivative(features.combine(weights))


def descend(problem: ParticleProblem, particles: Tensor, lr: float) -> None:
    """θ ← θ − η·[mean ℓ′_i(f_i)·∇h_i(θ) + 2λ1·θ]."""
    features, derivatives = slopes(problem, particles)
    feature_map = problem.feature_map.coarse
    _, gradient = feature_map.gradient(particles, derivatives.to(particles), features)
    particles.mul_(1 - 2 * problem.lambda1 * lr).sub_(gradient, alpha=lr / problem.rows)


def shake(particles: Tensor, variance: float, generator: torch.Generator) -> None:
    particles.add_(normal(particles.shape, particles, generator), alpha=math.sqrt(variance))
