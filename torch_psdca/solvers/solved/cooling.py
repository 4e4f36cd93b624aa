"""Chooses R on held-out rows, by a small run that cools level by level.

At a fixed ridge nλ2/R², R sets only how strongly features are learnt. It is measured here by the
temperature: R² over the square of the output weights that the evidence expects. Cooler learns more.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import fixed_stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.losses import RowLoss
from torch_psdca.solvers import loop
from torch_psdca.solvers.automatic import FEWEST_ROWS, TRIAL_PARTICLES, TRIAL_ROWS, EvidenceFit
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.solver import SolvedWeights
from torch_psdca.solvers.solved.state import SolvedState
from torch_psdca.solvers.solved.tuning import SolvedTuning

HELD_OUT = 0.2  # The least share of the rows that is held out.


class Level(NamedTuple):
    """A temperature, and a factor on the evidence's ridge."""

    temperature: float
    easing: float = 1.0

    def scale(self, fit: EvidenceFit) -> float:
        return fit.amplitude * math.sqrt(self.temperature / self.easing)


class _Trial(NamedTuple):
    """The small run at one level, with its loss on each held-out row."""

    level: Level
    state: SolvedState
    losses: Tensor

    def beats(self, other: "_Trial", standard_errors: float) -> bool:
        gains = other.losses - self.losses
        return bool(gains.mean() > standard_errors * gains.std() / math.sqrt(len(gains)))


class Cooling:
    """One search for the level that the rows which are `held` out favour.

    Attributes:
        work: Its single-particle gradients so far.
    """

    likeliest = Level(temperature=50.0)  # Before any trial.
    ratio = 4.0  # From one temperature or easing to the next.
    levels = 2  # So many are tried under the likeliest, besides one above it.
    epochs = 2  # At each level. More show its overfitting better.

    def __init__(self, hidden: Hidden, loss: RowLoss, held: Tensor, fit: EvidenceFit) -> None:
        inputs = torch.cat(list(hidden.parts))
        self._training = replace(hidden, parts=[inputs[~held]])
        self._training_loss = loss[~held]
        self._held_out = replace(hidden, parts=[inputs[held]])
        self._held_out_loss = loss[held]
        self._fit = fit
        self._solver = SolvedWeights(
            ranks=Ranks(TRIAL_PARTICLES), seed=0, tuning=SolvedTuning(snapshots=1)
        )
        self.work = 0.0

    def best_level(self) -> Level:
        if len(self._held_out_loss) < FEWEST_ROWS:
            return self.likeliest
        if not self._training_loss.base.on_labels:
            return self._cooled(margin=0).level
        # A longer run overfits more than this one, and the log loss suffers most from that. So for
        # labels a cooler level must win by a standard error.
        return self._eased(self._cooled(margin=1)).level

    def _cooled(self, margin: float) -> _Trial:
        duals = self._training_loss.targets.new_zeros(
            len(self._training_loss), self._training.outputs
        )
        hottest = Level(self.likeliest.temperature * self.ratio)
        best = last = self._trial(self._solver.init(duals), hottest)
        for _ in range(1 + self.levels):
            last = self._trial(last.state, Level(last.level.temperature / self.ratio))
            if best.beats(last, standard_errors=1):
                break
            if last.beats(best, margin):
                best = last
        return best

    def _eased(self, best: _Trial) -> _Trial:
        """MacKay's update sets the ridge too high where classes are nearly separable."""
        for _ in range(self.levels):
            eased = best.level._replace(easing=best.level.easing / self.ratio)
            last = self._trial(best.state, eased)
            if not last.beats(best, standard_errors=1):
                break
            best = last
        return best

    def _trial(self, start: SolvedState, level: Level) -> _Trial:
        ridge = self._fit.ridge * level.easing
        problem = SolvedProblem.at_ridge(
            self._training, self._training_loss, ridge, level.scale(self._fit)
        )
        # The first level starts from the prior, and gets an epoch that is not scored.
        epochs = self.epochs if start.epoch else self.epochs + 1
        states: list[SolvedState] = []
        advance = partial(self._solver.step, problem, lr=1.0)
        last, _ = loop.run(advance, start, most_epochs=epochs, observe=states.append)
        states.append(last)
        self.work += TRIAL_PARTICLES * (last.work - start.work)
        scored = [self._predict(state.moving.particles) for state in states[-self.epochs :]]
        losses = self._held_out_loss.value(torch.stack(scored).mean(0))
        return _Trial(level=level, state=last, losses=losses)

    def _predict(self, particles: Particles) -> Tensor:
        blocks = self._held_out.blocks(particles.positions)
        parts = [block.features.T.double() @ particles.z[:-1] for block in blocks]
        return torch.cat(parts) + particles.z[-1]


def held_out_rows(sample: TrainingSet) -> Tensor:
    """A mask of all but as many as a trial's few particles suit. A row's draws stay together."""
    origins = sample.origins
    if origins is None:
        origins = torch.arange(len(sample), device="cpu")
    count = int(origins.max()) + 1
    places = torch.randperm(count, generator=fixed_stream(), device="cpu")
    training_share = min(1 - HELD_OUT, TRIAL_ROWS / len(origins))
    return places[origins] >= count * training_share
