"""What training asks of a solver: init, step, stop, finish and certify."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from typing_extensions import TypeVar

from torch_psdca.arguments import positive
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.certificate import Certificate, Witness
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop

P = TypeVar("P", bound=Problem, default=Problem)
S = TypeVar("S", bound=State, default=State)

COVERED = 0.9  # The noise is set so that a band for this share of the targets holds that share.


class Counts(NamedTuple):
    """So many particles are `moving`, and the model has `room` for so many in all."""

    moving: int
    room: int


class Verified(NamedTuple, Generic[S]):
    """`was_upset` tells that a check found a fault, so that replaying the epochs would differ."""

    state: S
    was_upset: bool


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """What a phase works with in one epoch. Each family adds its problem and its settings."""

    ranks: Ranks
    generator: torch.Generator
    lr: float
    moving: int
    room: int

    def pooled(self, snapshot: Tensor, state: State) -> tuple[Tensor, Weights]:
        """The newest positions that there is room for, and equal weights for those of all ranks."""
        active = min(state.active + self.moving, self.room)
        positions = torch.cat([snapshot, state.positions])
        places = torch.arange(self.ranks.own_count(active), device=snapshot.device)
        # A rank whose share is rounded up repeats one.
        return positions[places % len(positions)], Weights.equal(active, snapshot.device)


@dataclass(frozen=True, kw_only=True)
class Solver(ABC, Generic[P, S]):
    """Maps a state to the next. The same arguments always give the same result.

    Attributes:
        schedule: The user's, from the epoch to the number of moving particles.
    """

    ranks: Ranks
    seed: int
    schedule: Callable[[int], float] | None = None

    @abstractmethod
    def init(self, duals: Tensor) -> S:
        """The state before the first step. It has these duals, and no particles."""

    @abstractmethod
    def adopt(self, problem: P, state: S, positions: Tensor, weights: Weights) -> S:
        """The state from which the next step goes on from these particles."""

    @abstractmethod
    def step(self, problem: P, state: S, lr: float) -> S:
        """One epoch."""

    @abstractmethod
    def follow_inputs(self, problem: P, state: S, lr: float) -> S:
        """The state for a problem whose inputs have changed, as a backbone's outputs do."""

    def verify(self, problem: P, state: S, lr: float, tol: float | None) -> Verified[S] | None:
        """Make any check that is due before a state that looks converged may stop."""
        return None

    def stop(self, state: S, tol: float | None) -> Stop | None:
        """Why a fit may stop here, if it may."""
        if not state.info.has_plateaued:
            return None
        if tol is None:
            return Stop.PLATEAU
        return Stop.TOLERANCE if state.info.gap < tol else None

    def finish(self, problem: P, state: S, lr: float) -> S:
        """The state to end a fit on."""
        return state

    def work_to_end(self, problem: P, state: S, last_epoch: float) -> float:
        """That of one more epoch and then `finish`, given the work of the `last_epoch`."""
        return last_epoch

    @abstractmethod
    def certify(self, problem: P, state: S, witness: Witness) -> Certificate: ...

    @abstractmethod
    def at_prior(self, problem: P, state: S) -> S:
        """A stand-in for the state before the first step, which has no particles to measure."""

    @abstractmethod
    def predictions(self, problem: P, state: S) -> Tensor:
        """The model's, on this rank's training rows."""

    def mean_loss(self, problem: P, state: S) -> Tensor:
        """The model's, on the training rows of all ranks."""
        return problem.mean(problem.loss.value(self.predictions(problem, state)))

    def held_out_error(self, state: S) -> Tensor | None:
        """For each output, the COVERED quantile of the errors on held-out rows, if it is known."""
        return None

    def can_replay(self, state: S) -> bool:
        """Whether a part of the step that gave this state is an iterate too."""
        return True

    def has_hidden_leverage(self, state: S) -> bool:
        """Whether it fits its rows more closely than its particles and its `response` show."""
        return False

    def response(self, state: S) -> float:
        """How far the particles' motion makes a prediction follow its target, or 0 if unknown."""
        return 0.0

    def obstacle(self, problem: P, state: S) -> str | None:
        """Why a state that looks converged cannot be trusted, and what to change."""
        return None

    def advice(self, state: S, tol: float | None, epochs: int, lr: float) -> str:
        """Why so many epochs did not converge, and what to change."""
        info = state.info
        if lr < 1:
            return f"lr={lr:g} slows the run down. Set it to 1, or raise max_epochs"
        if state.phase == "solved":
            return "Held-out rows are still gaining. Raise max_epochs"
        if state.phase == "travel":
            return "The particles are still on their way to the optimum. Raise max_epochs"
        if state.phase == "pool" and not info.has_plateaued:
            return (
                "The predictions still drift. The problem is stiff, as n·lambda2/scale² is small: "
                "raise max_epochs or lambda2, or lower scale"
            )
        if state.active < self.ranks.total:
            return (
                f"Only {state.active} of {self.ranks.total} particles are active so far. Raise "
                "max_epochs"
            )
        if tol is not None and tol < info.floor and info.is_steady:
            return f"tol={tol:g} is under that floor. Raise num_particles or tol"
        if info.renewal * epochs < 1:
            return "The particles barely move. Raise max_epochs, lambda2, or the sampler's steps"
        return "Raise max_epochs, or call fit again to go on"

    def parts(self) -> dict[str, "Part"]:
        """The parts that a user can choose. A checkpoint and all ranks must agree on them."""
        return {}

    # An epoch is `period` updates of a row's dual. These defaults are for a solver that makes them
    # all at once.

    def period(self, problem: P) -> int:
        return problem.rows

    def part_of_step(self, problem: P, state: S, lr: float, updates: int) -> S:
        """An epoch that ends after so many updates, where it can."""
        return self.step(problem, state, lr)

    def is_mid_epoch(self, state: S) -> bool:
        """Whether some rows of an epoch have been updated, and others not."""
        return False

    @abstractmethod
    def update_rows(self, problem: P, state: S, rows: Tensor, lr: float) -> S:
        """Update these rows' duals, resampling whenever an epoch's worth has been updated."""

    def _scheduled(self, counts: Counts, epoch: int) -> Counts:
        """These counts, unless the user's schedule sets them. It leaves no room for snapshots."""
        if self.schedule is not None:
            wanted = positive(f"particle_schedule({epoch})", self.schedule(epoch))
            moving = min(int(wanted), self.ranks.total)
            counts = Counts(moving=moving, room=moving)
        fewest = self.ranks.fewest
        return Counts(moving=max(counts.moving, fewest), room=max(counts.room, fewest))


class Part(NamedTuple):
    """A checkpoint holds the `name`. Ranks compare the `settings` too."""

    name: str
    settings: str
