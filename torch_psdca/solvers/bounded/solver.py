"""Particle-SDCA: its phases, the searches for lost modes between epochs, and its verdicts."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.base import FEWEST_MOVING, Solver
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.certificate import Certificate, Replica, certify
from torch_psdca.solvers.bounded.dimension import MEASURED, effective_dimension
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.watch import Verdict, lost_mode, unseen_error
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.reweighting import Reweight
from torch_psdca.solvers.bounded.transitions import POOL, REWEIGHT, TRAVEL, Event
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import Info, State

ROUGH = 20.0  # The floor, in nats, up to which a run re-weights. More lets noise starve its modes.
LEEWAY = 2.0  # Once re-weighting. It keeps a run on the border from going back and forth.


@dataclass(frozen=True, kw_only=True)
class ParticleSDCA(Solver):
    """One that `rescues` searches by itself. Any other only reports, and only when asked."""

    reweight: Reweight
    rescues: bool

    def epoch(self, problem: Problem, state: State, lr: float, limit: int | None = None) -> State:
        return super().epoch(problem, self._watched(problem, state, lr), lr, limit)

    def update_rows(self, problem: Problem, state: State, rows: Tensor, lr: float) -> State:
        while len(rows):
            if not self.mid_epoch(state):
                state = self._watched(problem, state, lr)
            if state.phase != REWEIGHT or state.lambdas != problem.lambdas:
                state = self.entered(problem, state, lr, Event.HELD)
            epoch, room = self._epoch(problem, state, lr), state.own.pending or self.period(problem)
            now, rows = rows[:room], rows[room:]
            if state.own.pending:
                state = self.reweight.update_rows(epoch, state, now)
            else:
                moved = self.reweight.step(replace(epoch, rows=now), state)
                state = self._counted(problem, state, moved)
        return state

    def mid_epoch(self, state: State) -> bool:
        return state.phase == REWEIGHT and state.own.pending > 0

    def period(self, problem: Problem) -> int:
        return self.reweight.dual_update.period(problem.rows)

    def verified(self, problem: Problem, state: State, lr: float, tol: float | None) -> State:
        due = self._settled(state, tol) and state.epoch > state.verdict.clear_until
        return self._searched(problem, state, lr) if due else state

    def converged(self, state: State, tol: float | None) -> bool:
        return self._settled(state, tol) and state.epoch <= state.verdict.clear_until

    def obstacle(self, problem: Problem, state: State) -> str | None:
        if TRAVEL in self.phases or not (
            self.rescues and self._outnumbered(problem, state, LEEWAY)
        ):
            return None
        return (
            f"The problem has too many effective dimensions for {self.ranks.total} particles to "
            "be re-weighted. Raise num_particles or lambda2, lower scale, or give your own "
            "neuron solved output weights with Readout(neuron)"
        )

    def counts(self, problem: Problem, phase: str) -> tuple[int, int]:
        tuning, total = self.tuning, self.ranks.total
        share = {TRAVEL: tuning.travellers, POOL: 1 / tuning.snapshots}.get(phase, 1)
        fewest = max(FEWEST_MOVING, tuning.free_features // problem.rows)
        return min(max(math.ceil(share * total), fewest), total), total

    def travel_pays(self, problem: Problem) -> bool:
        """Whether a few travellers cost less than all particles, and leave no error that shows."""
        particles = self.ranks.total
        if problem.rows * particles <= self.tuning.free_features:
            return False
        noise = problem.feature_map.scale / math.sqrt(particles)
        return unseen_error(problem) <= self.tuning.unseen_share * noise

    def is_stiff(self, problem: Problem, state: State) -> bool:
        state = state if state.active else self.at_prior(problem, state)
        leeway = LEEWAY if state.phase == REWEIGHT else 1
        # Particles in a few tight modes show few dimensions, but each of those is very stiff.
        features = self._features(problem, state)
        floor = monitor.independent_floor(problem, features, state.weights, self.ranks.total)
        floor = self.ranks.broadcast(floor)[0]
        is_rough = bool(floor > leeway * ROUGH * problem.lambda2)
        return is_rough or self._outnumbered(problem, state, leeway)

    def adopt(self, problem: Problem, state: State, positions: Tensor, weights: Weights) -> State:
        state = replace(state, positions=positions, weights=weights, lambdas=problem.lambdas)
        features = self.ranks.pooled(problem.cloud(positions).features, state.active)
        duals = problem.loss.derivative(features.combine(weights.values))
        gap, floor, *_ = monitor.measure(problem, features, weights, duals).tolist()
        # These duals are fitted to the particles, so the gap is known only to be over its floor.
        state = replace(state, duals=duals, info=Info(gap + floor, floor, floor))
        return self.entered(problem, state, 1, Event.WARM)

    def at_prior(self, problem: Problem, state: State) -> State:
        generator = stream(self.seed, Purpose.PRIOR_GAP, 0, problem.device)
        cloud = Potential(problem, state.duals).draw_prior(self.ranks.total, generator)
        weights = Weights.equal(self.ranks.total, problem.device)
        gap, floor, *_ = monitor.measure(problem, cloud.features, weights, state.duals).tolist()
        return replace(
            state, positions=cloud.positions, weights=weights, info=Info(gap, floor, floor)
        )

    def predictions(self, problem: Problem, state: State) -> Tensor:
        return self._features(problem, state).combine(state.weights.values)

    def _features(self, problem: Problem, state: State) -> FeatureSet:
        features = problem.cloud(state.positions).features
        whole = len(state.positions) == state.active
        return features if whole else self.ranks.pooled(features, state.active)

    def certify(self, problem: Problem, state: State, replica: Replica) -> Certificate:
        whole, floor = self._whole(state), state.info.noise
        generator = stream(self.seed, Purpose.CERTIFICATE, state.epoch, problem.device)
        annealer = Annealer(problem, self.duals(problem, state), generator)
        return self.ranks.on_first(
            lambda: certify(annealer, whole, state.weights, self.ranks.total, floor, replica)
        )

    def _whole(self, state: State) -> Tensor:
        """All ranks' positions. A stand-in for the prior has them already."""
        own = state.positions
        return own if len(own) == state.active else self.ranks.gather(own, state.active)

    def _settled(self, state: State, tol: float | None) -> bool:
        """Whether the monitor is content. It cannot see a lost mode."""
        # Only re-weighting has a gap that says enough by itself.
        if tol is not None and state.phase == REWEIGHT and not state.verdict.lost:
            return state.info.gap < tol
        whole = tol is not None or state.active == self.ranks.total
        return whole and super().converged(state, tol)

    def _watched(self, problem: Problem, state: State, lr: float) -> State:
        # A rescue goes on as soon as the run has taken in the last one.
        level = state.info.level or (state.verdict.lost and state.info.judged)
        due = self.rescues and state.lambdas == problem.lambdas
        return (
            self._searched(problem, state, lr)
            if due and state.verdict.is_due(state.epoch, level)
            else state
        )

    def _searched(self, problem: Problem, state: State, lr: float) -> State:
        """Rank 0 searches, since ranks that each ran the chains could drift apart by rounding."""
        ranks, whole = self.ranks, self.ranks.gather(state.positions, state.active)
        generator = stream(self.seed, Purpose.MODE_SEARCH, state.epoch, problem.device)
        annealer = Annealer(problem, self.duals(problem, state), generator)

        def search() -> tuple[tuple[Tensor, Tensor] | None, float]:
            cloud, weights = problem.cloud(whole), state.weights
            found = lost_mode(
                annealer,
                cloud,
                weights,
                particles=ranks.total,
                fitted_floor=state.info.resolution,
                independent_floor=state.info.noise,
            )
            if found is None:
                return None, annealer.work
            even = cloud.take(weights.select(state.active, generator))
            positions = found.positions(even.positions, annealer.potential.energy(even), generator)
            return (positions, found.change), annealer.work

        rescued, work = (
            ranks.on_first(search, problem.device) if self.tuning.searches else (None, 0.0)
        )
        verdict = Verdict.at(state.epoch, rescued is not None)
        state = replace(state, verdict=verdict, work=state.work + work / ranks.total)
        if rescued is None:
            return state
        if not self.rescues:
            return self.entered(problem, state, lr, Event.UPSET)
        positions, change = rescued
        if (
            state.phase == REWEIGHT
            and state.own.origin < state.active
            and lr
            and self.tuning.restart
        ):
            return self.reweight.restarted(self._epoch(problem, state, lr), state)
        # Births alone would not last a re-weighting. Transport's duals follow them by themselves.
        share = min(lr, 1) * (state.phase == REWEIGHT)
        duals = problem.loss.project(annealer.duals + share * change)
        weights = Weights.equal(state.active, problem.device)
        state = replace(state, positions=ranks.own(positions), weights=weights, duals=duals)
        return self.entered(problem, state, lr, Event.RESCUE)

    def _outnumbered(self, problem: Problem, state: State, leeway: float) -> bool:
        """Whether the effective dimension is too large for the particles."""
        enough = leeway * self.ranks.total / self.tuning.plenty
        if state.duals.numel() <= enough:
            return False
        whole, predictions = self._whole(state), self.predictions(problem, state)
        sampled = whole[:: math.ceil(state.active / MEASURED)]
        return (
            self.ranks.on_first(lambda: effective_dimension(problem, sampled, predictions)) > enough
        )
