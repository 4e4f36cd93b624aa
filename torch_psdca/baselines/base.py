"""What the rivals share: the problem, the start at the prior, and the steps' bookkeeping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_psdca.arguments import non_negative, positive
from torch_psdca.core.randomness import Purpose, normal, resolve_seed, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.weights import Weights
from torch_psdca.data import loaders
from torch_psdca.data.memory import Budget, alike, workplace
from torch_psdca.data.source import Source
from torch_psdca.losses import LossChoice
from torch_psdca.network.features import FeatureSet
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.solvers.problem import Problem
from torch_psdca.training.assumptions import Assumptions
from torch_psdca.training.binding import in_users_coordinates
from torch_psdca.training.context import plain_mode, trainable
from torch_psdca.training.start import chosen
from torch_psdca.training.writing import Writer


class Baseline(torch.optim.Optimizer, ABC):
    """Its first step draws the particles from the prior. They then move with equal weights.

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
    ) -> None:
        model = trainable(model, type(self).__name__)
        lambdas = {"lambda1": positive("lambda1", lambda1), "lambda2": positive("lambda2", lambda2)}
        self._budget = Budget(model, model.num_particles)
        self._bound: Problem | None = None
        with plain_mode(model):
            source = Source.read(self._budget, data, loss, sample_weight)
            self._standard = chosen(
                self._budget, Ranks(model.num_particles), source.given, (lambda1, lambda2)
            )[0].standard
            self._rows = source.checked(source.given, self._standard)
        self._writer = Writer(model, source.model_columns)
        super().__init__([model.particles], lambdas | {"lr": non_negative("lr", lr)})
        self.state[model.particles] = {"step": 0, "seed": resolve_seed(seed), "work": 0.0}

    @property
    def gradient_evaluations(self) -> float:
        """The work so far. One is a gradient for all particles on all rows."""
        return float(self._state["work"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step of the method, whatever form the data has."""
        with torch.enable_grad():
            value = None if closure is None else closure()
        model, state, group = self._budget.model, self._state, self.param_groups[0]
        with plain_mode(model):
            problem = self._problem(group["lambda1"], group["lambda2"])
            # The seed and the step are the whole random state, so a loaded run keeps its bits.
            generator = stream(state["seed"], Purpose.EPOCH, state["step"], problem.device)
            particles = model.particles.detach().to(problem.feature_map.inputs, copy=True)
            if not state["step"]:
                Assumptions(model, None).before_start()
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
        own = {
            name: getattr(self, name)
            for name in ("_budget", "_bound", "_standard", "_rows", "_writer")
        }
        return super().__getstate__() | own

    @abstractmethod
    def _move(
        self, particles: Tensor, problem: Problem, lr: float, generator: torch.Generator
    ) -> dict[str, Any]:
        """Move the particles in place, and return the changes to the state."""

    @property
    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.state[self._budget.model.particles]
        return state

    def _start(self, like: Tensor, problem: Problem, generator: torch.Generator) -> Tensor:
        return normal((len(like), problem.feature_map.width), like, generator).mul_(
            problem.prior_std
        )

    def _problem(self, lambda1: float, lambda2: float) -> Problem:
        like = workplace(self._budget.model)
        if self._bound is None or not alike(self._bound.feature_map.inputs, like):
            self._bound = in_users_coordinates(self._budget, self._rows, self._standard)
        return replace(self._bound, lambda1=lambda1, lambda2=lambda2)


def slopes(problem: Problem, particles: Tensor) -> tuple[FeatureSet, Tensor]:
    """The coarse features, and ℓ′(f)."""
    features = problem.feature_map.coarse.features(particles)
    weights = problem.loss.targets.new_full((len(particles),), 1 / len(particles))
    return features, problem.loss.derivative(features.combine(weights))


def descend(problem: Problem, particles: Tensor, lr: float) -> None:
    """θ ← θ − η·[mean ℓ′_i(f_i)·∇h_i(θ) + 2λ1·θ]."""
    features, derivatives = slopes(problem, particles)
    _, gradient = problem.feature_map.coarse.gradient(
        particles, derivatives.to(particles), features
    )
    particles.mul_(1 - 2 * problem.lambda1 * lr).sub_(gradient, alpha=lr / problem.rows)


def shake(particles: Tensor, variance: float, generator: torch.Generator) -> None:
    particles.add_(normal(particles.shape, particles, generator), alpha=math.sqrt(variance))
