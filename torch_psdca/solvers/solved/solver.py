"""The solver for solved output weights: which phase runs, on how many particles, and its check."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.network.sizing import snapshots
from torch_psdca.solvers.base import Counts, Solver
from torch_psdca.solvers.certificate import MOVES, Certificate, Estimate, Witness
from torch_psdca.solvers.solved.batches import epoch as batches
from torch_psdca.solvers.solved.batches import last_solve
from torch_psdca.solvers.solved.batches.network import Network
from torch_psdca.solvers.solved.batches.state import Batching, BeforeBatches, Solved
from torch_psdca.solvers.solved.motion import STEPS, settle
from torch_psdca.solvers.solved.phases import Pooling, Travelling
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.ridge import Ridge
from torch_psdca.solvers.solved.state import Moving, SolvedEpoch, SolvedInfo, SolvedState
from torch_psdca.solvers.solved.tuning import SolvedTuning
from torch_psdca.solvers.state import Start
from torch_psdca.solvers.stopping import Stop


@dataclass(frozen=True, kw_only=True)
class SolvedWeights(Solver[SolvedProblem, SolvedState]):
    """A run travels from its start, and after a change of λ. Once it is near, it pools.

    With automatic settings on many rows it first trains on mini-batches, and may stop after those.
    """

    tuning: SolvedTuning

    def init(self, duals: Tensor) -> SolvedState:
        return SolvedState.without_particles(duals)

    def adopt(
        self, problem: SolvedProblem, state: SolvedState, positions: Tensor, weights: Weights
    ) -> SolvedState:
        state = replace(state, positions=positions, weights=weights)
        if isinstance(state.phase_state, BeforeBatches) and state.lambdas == problem.lambdas:
            epoch = self._epoch(problem, state, 1, Purpose.TRANSITION)
            return batches.begin(epoch, state, state.phase_state)
        state = self.follow_inputs(problem, replace(state, lambdas=problem.lambdas), lr=1)
        particles = state.moving.particles
        # The gap is that of the duals 0, since the particles' own are fitted to them.
        gap = float(problem.fenchel_gap(particles.predictions, state.duals))
        return replace(state, duals=particles.duals, info=SolvedInfo(gap=gap))

    def step(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        if self._is_on_batches(problem, state):
            return replace(self._step_on_batches(problem, state, lr), epoch=state.epoch + 1)
        if state.lambdas != problem.lambdas or not isinstance(state.phase_state, Moving):
            state = self._settled(problem, state, lr)
        elif state.info.ends_stretch:
            state = _pooling(state)
        state = state.moving.step(self._epoch(problem, state, lr, Purpose.EPOCH), state)
        return replace(state, epoch=state.epoch + 1, lambdas=problem.lambdas)

    def follow_inputs(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        phase = state.phase_state
        if isinstance(phase, (Batching, Solved)) and state.lambdas == problem.lambdas:
            last = phase if isinstance(phase, Batching) else phase.batching
            return replace(state, phase_state=last.for_new_inputs())
        return _pooling(self._settled(problem, state, lr))

    def stop(self, state: SolvedState, tol: float | None) -> Stop | None:
        if isinstance(state.phase_state, Solved) and state.phase_state.is_over:
            return Stop.HELD_OUT
        return super().stop(state, tol)

    def finish(self, problem: SolvedProblem, state: SolvedState, lr: float) -> SolvedState:
        if not isinstance(state.phase_state, Batching):
            return state
        epoch = self._epoch(problem, state, lr, Purpose.TRANSITION)
        return last_solve.solved(epoch, state, state.phase_state, is_over=False)

    def work_to_end(self, problem: SolvedProblem, state: SolvedState, last_epoch: float) -> float:
        phase = state.phase_state
        epoch = self._epoch(problem, state, 1, Purpose.EPOCH)
        if isinstance(phase, Batching):
            return batches.work(epoch, phase) + last_solve.PASSES * state.active / self.ranks.total
        if isinstance(phase, Solved):
            return 2 * STEPS * epoch.moving / self.ranks.total  # Their solves cost as much again.
        return last_epoch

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
        if isinstance(state.phase_state, (Batching, Solved)):
            network = Network.of(problem, state.positions)
            parts = problem.hidden.parts.map(partial(network.predictions, problem))
            predictions: Tensor = parts.whole()
            return predictions
        return torch.zeros_like(state.duals)

    def mean_loss(self, problem: SolvedProblem, state: SolvedState) -> Tensor:
        if isinstance(state.phase_state, (Batching, Solved)):  # A pass could outlast an epoch.
            return state.duals.new_full((), state.phase_state.loss)
        return super().mean_loss(problem, state)

    def held_out_error(self, state: SolvedState) -> Tensor | None:
        phase = state.phase_state
        return phase.held_out_error if isinstance(phase, (Batching, Solved)) else None

    def can_replay(self, state: SolvedState) -> bool:
        return isinstance(state.phase_state, Moving)

    def response(self, state: SolvedState) -> float:
        return state.info.response

    def certify(self, problem: SolvedProblem, state: SolvedState, witness: Witness) -> Certificate:
        """The gap is that of the model's duals, on the ridge problem of particles that moved on."""
        bound = witness.bound(self.predictions(problem, state))
        if isinstance(state.phase_state, Start):
            moved = replace(self.init(state.duals), work=state.work)
        elif isinstance(state.phase_state, Moving):
            moved = state
        else:
            moved = self._settled(problem, state, lr=1.0)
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

    def _is_on_batches(self, problem: SolvedProblem, state: SolvedState) -> bool:
        """A λ of the user's ends the search for one."""
        phase = state.phase_state
        is_paused = isinstance(phase, Solved) and not phase.is_over
        is_searching = isinstance(phase, (BeforeBatches, Batching)) or is_paused
        return is_searching and state.lambdas == problem.lambdas

    def _step_on_batches(
        self, problem: SolvedProblem, state: SolvedState, lr: float
    ) -> SolvedState:
        if isinstance(state.phase_state, BeforeBatches):
            first = self._epoch(problem, state, lr, Purpose.TRANSITION)
            state = batches.begin(first, state, state.phase_state)
        elif isinstance(state.phase_state, Solved):
            state = replace(state, phase_state=state.phase_state.batching)
        epoch = self._epoch(problem, state, lr, Purpose.EPOCH)
        state = batches.advance(epoch, state, state.batching)
        if state.batching.idle_epochs < self.tuning.batches.patience:
            return state
        return last_solve.solved(epoch, state, state.batching, is_over=True)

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
