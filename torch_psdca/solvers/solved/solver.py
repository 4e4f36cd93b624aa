"""The solver for solved output weights: which phase runs, on how many particles, and its check."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.network.sizing import snapshots
from torch_psdca.solvers.base import Counts, Solver
from torch_psdca.solvers.certificate import MOVES, Certificate, Estimate, Witness
from torch_psdca.solvers.solved.motion import settle
from torch_psdca.solvers.solved.phases import Pooling, Travelling
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.ridge import Ridge
from torch_psdca.solvers.solved.state import Moving, SolvedEpoch, SolvedInfo, SolvedState
from torch_psdca.solvers.solved.tuning import SolvedTuning


@dataclass(frozen=True, kw_only=True)
class SolvedWeights(Solver[SolvedProblem, SolvedState]):
    """A run travels from its start, and after a change of λ. Once it is near, it pools."""

    tuning: SolvedTuning

    def init(self, duals: Tensor) -> SolvedState:
        return SolvedState.without_particles(duals)

    def adopt(
        self, problem: SolvedProblem, state: SolvedState, positions: Tensor, weights: Weights
    ) -> SolvedState:
        state = replace(state, positions=positions, weights=weights, lambdas=problem.lambdas)
        state = self.follow_inputs(problem, state, lr=1)
        particles = state.moving.particles
        # The gap is that of the duals 0, since the particles' own are fitted to them.
        gap = float(problem.fenchel_gap(particles.predictions, state.duals))
        return replace(state, duals=particles.duals, info=SolvedInfo(gap=gap))

    def step(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        if state.lambdas != problem.lambdas:
            state = self._settled(problem, state, lr)
        elif state.info.ends_stretch:
            state = _pooling(state)
        state = state.moving.step(self._epoch(problem, state, lr, Purpose.EPOCH), state)
        return replace(state, epoch=state.epoch + 1, lambdas=problem.lambdas)

    def follow_inputs(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        return _pooling(self._settled(problem, state, lr))

    def update_rows(
        self, problem: SolvedProblem, state: SolvedState, rows: Tensor, lr: float
    ) -> SolvedState:
        raise ValueError(
            "indices cannot apply to solved output weights: every step solves for all the rows' "
            "duals at once. Call step() without them"
        )

    def at_prior(self, problem: SolvedProblem, state: SolvedState) -> SolvedState:
        zeros = torch.zeros_like(state.duals)
        gap = float(problem.fenchel_gap(predictions=zeros, duals=zeros))
        weights = Weights.equal(self.ranks.total, problem.device)
        return replace(state, weights=weights, info=SolvedInfo(gap=gap))

    def predictions(self, problem: SolvedProblem, state: SolvedState) -> Tensor:
        if isinstance(state.phase_state, Moving):
            return state.phase_state.snapshots.mean(0)
        return torch.zeros_like(state.duals)

    def response(self, state: SolvedState) -> float:
        return state.info.response

    def certify(self, problem: SolvedProblem, state: SolvedState, witness: Witness) -> Certificate:
        """The gap is that of the model's duals, on the ridge problem of particles that moved on."""
        bound = witness.bound(self.predictions(problem, state))
        has_started = isinstance(state.phase_state, Moving)
        moved = state if has_started else replace(self.init(state.duals), work=state.work)
        loss_terms = []
        sampling_terms = []
        for _ in range(MOVES):
            moved = self.step(problem, moved, lr=1.0)
            particles = moved.moving.particles
            loss_terms.append(problem.fenchel_gap(particles.predictions, state.duals))
            ridge = Ridge(problem, particles.positions)
            mismatch = ridge.ridge * particles.z + ridge.correlations(state.duals)
            sampling_terms.append(mismatch[:-1].square().sum() / (2 * ridge.ridge) / problem.rows)
        return Certificate.of(
            loss_term=Estimate.of(torch.stack(loss_terms)),
            sampling_term=Estimate.of(torch.stack(sampling_terms)),
            prediction_error=bound.error,
            work=moved.work - state.work + bound.work / self.ranks.total,
        )

    def _settled(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        """Solved anew, at the start of a travel."""
        state = settle(self._epoch(problem, state, lr, Purpose.TRANSITION), state, Travelling)
        return replace(state, info=state.info.in_new_phase())

    def _epoch(
        self, problem: SolvedProblem, state: SolvedState, lr: float, purpose: Purpose
    ) -> SolvedEpoch:
        total = self.ranks.total
        # Only automatic settings come with an intercept.
        is_automatic = problem.has_intercept
        pooled = snapshots(total, problem.rows, problem.hidden.outputs, is_automatic)
        pooled = min(pooled, self.tuning.snapshots)
        moving = total // pooled
        counts = self._scheduled(Counts(moving=moving, room=moving * pooled), state.epoch)
        return SolvedEpoch(
            problem=problem,
            tuning=self.tuning,
            ranks=self.ranks,
            generator=stream(self.seed, purpose, state.epoch, problem.device),
            lr=lr,
            moving=counts.moving,
            room=counts.room,
        )


def _pooling(state: SolvedState) -> SolvedState:
    return replace(state, phase_state=Pooling.after(state.moving), info=state.info.in_new_phase())
