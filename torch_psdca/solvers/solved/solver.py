"""The solver for solved output weights: how many particles move, its start and its check."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.network.sizing import snapshots
from torch_psdca.solvers.base import Solver
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.certificate import MOVES, Certificate, Replica, mean_and_error
from torch_psdca.solvers.bounded.transitions import Event
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.ridge import Ridge
from torch_psdca.solvers.state import Info, State


@dataclass(frozen=True, kw_only=True)
class SolvedWeights(Solver):
    def counts(self, problem: Problem[Hidden], phase: str) -> tuple[int, int]:
        total, hidden = self.ranks.total, problem.feature_map
        pooled = snapshots(total, problem.rows, hidden.outputs, hidden.intercept)
        pooled = min(pooled, self.tuning.snapshots)
        return total // pooled, total - total % pooled

    def is_stiff(self, problem: Problem[Hidden], state: State) -> bool:
        return True  # These particles are never re-weighted.

    def update_rows(self, problem: Problem[Hidden], state: State, rows: Tensor, lr: float) -> State:
        raise ValueError(
            "indices cannot apply to solved output weights: every step solves for all the rows' "
            "duals at once. Call step() without them"
        )

    def adopt(
        self, problem: Problem[Hidden], state: State, positions: Tensor, weights: Weights
    ) -> State:
        state = replace(state, positions=positions, weights=weights, lambdas=problem.lambdas)
        state = self.entered(problem, state, 1, Event.WARM)
        # The gap is that of the duals 0, since those of the particles are fitted to them.
        gap = float(monitor.fenchel_gap(problem, state.own.particles.predictions, state.duals))
        return replace(state, duals=state.own.particles.duals, info=Info(gap))

    def at_prior(self, problem: Problem[Hidden], state: State) -> State:
        gap = float(monitor.fenchel_gap(problem, state.duals, state.duals))  # Both f and g are 0.
        return replace(
            state, weights=Weights.equal(self.ranks.total, problem.device), info=Info(gap)
        )

    def predictions(self, problem: Problem[Hidden], state: State) -> Tensor:
        return torch.zeros_like(state.duals) if state.own is None else state.own.snapshots.mean(0)

    def certify(self, problem: Problem[Hidden], state: State, replica: Replica) -> Certificate:
        """The gap is that of the model's duals, on the ridge problem of particles that moved on."""
        bound, work = replica.bound(self.predictions(problem, state))
        moved = state if state.own else replace(state, weights=State.initial(state.duals).weights)
        terms = []
        for _ in range(MOVES):
            moved = self.epoch(problem, moved, 1.0)
            particles = moved.own.particles
            ridge = Ridge(problem, particles.positions)
            (pull,) = ridge.hidden.sums(
                (ridge.correlate(b, state.duals[b.rows]),) for b in ridge.blocks()
            )
            mismatch = (ridge.ridge * particles.z + pull)[:-1].square().sum() / (2 * ridge.ridge)
            first = monitor.fenchel_gap(problem, particles.predictions, state.duals)
            terms.append(torch.stack([first, mismatch / problem.rows]))
        (loss_term, loss_error), (term, error) = map(mean_and_error, torch.stack(terms).T)
        errors = math.hypot(loss_error, error), loss_error, error
        work = moved.work - state.work + work / self.ranks.total
        return Certificate(loss_term + term, bound, loss_term, term, *errors, work)
