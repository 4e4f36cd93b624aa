"""A solver is a few named phases. `transitions.py` says which of them runs an epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_psdca.arguments import positive
from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.bounded.certificate import Certificate, Replica
from torch_psdca.solvers.bounded.transitions import POOL, REWEIGHT, START, TRAVEL, Event, next_phase
from torch_psdca.solvers.bounded.tuning import Tuning
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State

FEWEST_MOVING = 128  # Fewer move more cheaply, with more bias, and lose a mode more often.


@dataclass(frozen=True)
class Epoch:
    """What a phase works with. `count` particles are to move, and the model has `room` for more.

    Attributes:
        rows: Those whose duals to update, or None for an epoch's worth.
        limit: The most coordinate steps to take.
    """

    problem: Problem[Any]
    ranks: Ranks
    tuning: Tuning
    generator: torch.Generator
    lr: float
    count: int
    room: int
    rows: Tensor | None = None
    limit: int | None = None

    def features(self, state: State) -> FeatureSet:
        """Those of the model's particles on all ranks."""
        return self.ranks.pooled(self.problem.cloud(state.positions).features, state.active)

    def pooled(self, snapshot: Tensor, state: State) -> tuple[Tensor, int]:
        """The newest positions that there is room for, and their number on all ranks."""
        active = min(state.active + self.count, self.room)
        share, positions = self.ranks.share(active), torch.cat([snapshot, state.positions])
        # A rank whose share is rounded up repeats one.
        kept = torch.arange(share.stop - share.start, device=snapshot.device) % len(positions)
        return positions[kept], active


class Phase(Protocol):
    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        """Take over, and make its own record."""

    def step(self, epoch: Epoch, state: State) -> State:
        """One epoch, with its `Info`."""

    def finish(self, epoch: Epoch, state: State) -> State:
        """The state to end a fit on."""

    def duals(self, problem: Problem[Any], state: State) -> Tensor:
        """The best estimate of the optimal g."""


@dataclass(frozen=True, kw_only=True)
class Solver(ABC):
    """Maps a state to the next. The same arguments always give the same result.

    Attributes:
        parts: The sampler and the dual update, on whose names a checkpoint must agree.
        rotates: Whether it works in the principal directions of the inputs.
        schedule: The user's, from the epoch to the number of moving particles.
    """

    ranks: Ranks
    seed: int
    phases: Mapping[str, Phase]
    parts: Mapping[str, Any]
    rotates: bool
    schedule: Callable[[int], float] | None = None
    tuning: Tuning = field(default_factory=Tuning)

    def epoch(
        self, problem: Problem[Any], state: State, lr: float, limit: int | None = None
    ) -> State:
        event = self._event(problem, state, lr)
        state = self.entered(problem, state, lr, event)
        epoch = replace(self._epoch(problem, state, lr, Purpose.EPOCH), limit=limit)
        return self._counted(problem, state, self.phases[state.phase].step(epoch, state))

    def entered(self, problem: Problem[Any], state: State, lr: float, event: Event) -> State:
        """After any change of phase that the event calls for."""
        routine = event in (Event.EPOCH, Event.JUDGED)
        if not routine and self._held(state, lr):
            event = Event.HELD
        name = next_phase(state.phase, event, lambda: self.is_stiff(problem, state))
        if name == state.phase and routine:
            return state
        epoch = self._epoch(problem, replace(state, phase=name), lr, Purpose.TRANSITION)
        state = self.phases[name].init(epoch, state, event)
        info, verdict = state.info._replace(judged=False, level=False), state.verdict.outdated()
        return replace(state, phase=name, held=event is Event.HELD, info=info, verdict=verdict)

    def finish(self, problem: Problem[Any], state: State, lr: float) -> State:
        return self.phases[state.phase].finish(self._epoch(problem, state, lr), state)

    def duals(self, problem: Problem[Any], state: State) -> Tensor:
        return self.phases[state.phase].duals(problem, state) if state.epoch else state.duals

    def verified(self, problem: Problem[Any], state: State, lr: float, tol: float | None) -> State:
        """After the checks that are due because the state looks converged."""
        return state

    def converged(self, state: State, tol: float | None) -> bool:
        return state.info.level and (tol is None or state.info.gap < tol)

    def obstacle(self, problem: Problem[Any], state: State) -> str | None:
        """Why a state that looks converged cannot be trusted, and what to change."""
        return None

    def advice(self, state: State, tol: float | None, epochs: int, lr: float) -> str:
        """Why so many epochs did not converge, and what to change."""
        info = state.info
        if state.verdict.lost:
            return (
                "The particles have lost or starved a mode, so the true gap is larger. Raise "
                "max_epochs or num_particles. Only the default sampler rescues a mode"
            )
        if lr < 1:
            return f"lr={lr:g} slows the run down. Set it to 1, or raise max_epochs"
        if state.phase == TRAVEL:
            return "The particles are still on their way to the optimum. Raise max_epochs"
        if state.phase == POOL and not info.level:
            return (
                "The predictions still drift. The problem is stiff, as n·lambda2/scale² is small: "
                "raise max_epochs or lambda2, or lower scale"
            )
        if state.active < (most := self.ranks.total):
            return f"Only {state.active} of {most} particles are active so far. Raise max_epochs"
        if tol is not None and tol < info.floor and info.steady:
            return f"tol={tol:g} is under that floor. Raise num_particles or tol"
        if info.renewal * epochs < 1:
            return "The particles barely move. Raise max_epochs, lambda2, or the sampler's steps"
        return "Raise max_epochs, or call fit again to go on"

    def travel_pays(self, problem: Problem[Any]) -> bool:
        return True

    def mid_epoch(self, state: State) -> bool:
        """Whether some rows of an epoch have been updated, and others not."""
        return False

    def period(self, problem: Problem[Any]) -> int:
        """The row updates in an epoch."""
        return problem.rows

    @abstractmethod
    def counts(self, problem: Problem[Any], phase: str) -> tuple[int, int]:
        """The particles that move in this phase, and the most that the model pools."""

    @abstractmethod
    def is_stiff(self, problem: Problem[Any], state: State) -> bool:
        """Whether the particles are too few to be re-weighted."""

    @abstractmethod
    def update_rows(self, problem: Problem[Any], state: State, rows: Tensor, lr: float) -> State:
        """Update these rows' duals, resampling whenever an epoch's worth has been updated."""

    @abstractmethod
    def adopt(
        self, problem: Problem[Any], state: State, positions: Tensor, weights: Weights
    ) -> State:
        """The state from which a first epoch goes on from these particles."""

    @abstractmethod
    def at_prior(self, problem: Problem[Any], state: State) -> State:
        """A stand-in for the state before the first step, which has no particles to measure."""

    @abstractmethod
    def predictions(self, problem: Problem[Any], state: State) -> Tensor:
        """The model's, on the training rows."""

    @abstractmethod
    def certify(self, problem: Problem[Any], state: State, replica: Replica) -> Certificate: ...

    def _event(self, problem: Problem[Any], state: State, lr: float) -> Event:
        if not state.active and not self.travel_pays(problem):
            return Event.DIRECT_START
        if state.lambdas != problem.lambdas or state.held != self._held(state, lr):
            return Event.UPSET
        return Event.JUDGED if state.info.judged else Event.EPOCH

    def _held(self, state: State, lr: float) -> bool:
        """Travel fits the duals as it goes, so it cannot start while they must stay."""
        may_stay = REWEIGHT in self.phases and state.phase in (START, REWEIGHT)
        return may_stay and (TRAVEL not in self.phases or not lr)

    def _counted(self, problem: Problem[Any], old: State, new: State) -> State:
        verdict = new.verdict if new.active == old.active else new.verdict.outdated()
        return replace(new, epoch=new.epoch + 1, lambdas=problem.lambdas, verdict=verdict)

    def _epoch(
        self, problem: Problem[Any], state: State, lr: float, purpose: Purpose = Purpose.EPOCH
    ) -> Epoch:
        count, room = self.counts(problem, state.phase)
        if self.schedule is not None:  # It leaves no room for snapshots.
            wanted = positive(f"particle_schedule({state.epoch})", self.schedule(state.epoch))
            count = room = max(1, min(int(wanted), self.ranks.total))
        count, room = max(count, self.ranks.fewest), max(room, self.ranks.fewest)
        generator = stream(self.seed, purpose, state.epoch, problem.device)
        return Epoch(problem, self.ranks, self.tuning, generator, lr, count, room)
