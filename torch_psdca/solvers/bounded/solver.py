"""Particle-SDCA: which phase runs, the searches for lost modes between epochs, and when to stop."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import FeatureSet
from torch_psdca.solvers.base import Counts, Part, Solver, Verified
from torch_psdca.solvers.bounded import monitor, sharded
from torch_psdca.solvers.bounded.certificate import certify
from torch_psdca.solvers.bounded.dimension import effective_dimension
from torch_psdca.solvers.bounded.modes.annealing import Annealer
from torch_psdca.solvers.bounded.modes.watch import Verdict, lost_mode, unseen_error
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import BoundedProblem
from torch_psdca.solvers.bounded.reweighting import Reweighting
from torch_psdca.solvers.bounded.state import (
    BoundedEpoch,
    BoundedInfo,
    BoundedState,
    Method,
    Running,
)
from torch_psdca.solvers.bounded.transitions import Event, Phase, next_phase
from torch_psdca.solvers.bounded.transport.phases import Pooling, Travelling
from torch_psdca.solvers.bounded.tuning import BoundedTuning
from torch_psdca.solvers.certificate import Certificate, Witness
from torch_psdca.solvers.stopping import Stop

PHASES: dict[str, type[Running]] = {
    phase.name: phase for phase in (Travelling, Pooling, Reweighting)
}


class _Births(NamedTuple):
    """All ranks' positions with some born in a lost mode, and the change of g that goes with it."""

    positions: Tensor
    dual_change: Tensor


@dataclass(frozen=True, kw_only=True)
class ParticleSDCA(Solver[BoundedProblem, BoundedState]):
    """The paper's algorithms and the tuned ones differ only in their `method`.

    Attributes:
        fewest_moving: Fewer move more cheaply, with more bias, and lose a mode more often.
        roughest: The floor, in nats, up to which a run re-weights. More lets noise starve modes.
        leeway: A factor on the limits of stiffness once a run re-weights. It keeps a run on the
            border from going back and forth.
    """

    method: Method
    tuning: BoundedTuning
    fewest_moving: int = 128
    roughest: float = 20.0
    leeway: float = 2.0

    def init(self, duals: Tensor) -> BoundedState:
        return BoundedState.without_particles(duals)

    def adopt(
        self, problem: BoundedProblem, state: BoundedState, positions: Tensor, weights: Weights
    ) -> BoundedState:
        state = replace(state, positions=positions, weights=weights, lambdas=problem.lambdas)
        features = self._features(problem, state)
        duals = problem.loss.derivative(features.combine(weights.values))
        info = _first_info(problem, features, weights, duals)
        # These duals are fitted to the particles, so the gap is known only to be over its floor.
        state = replace(state, duals=duals, info=replace(info, gap=info.gap + info.floor))
        event = Event.WARM if self._travel_pays(problem) else Event.DIRECT_WARM
        return self._after(event, problem, state, lr=1)

    def step(self, problem: BoundedProblem, state: BoundedState, lr: float) -> BoundedState:
        state = self._prepared(problem, state, lr)
        stepped = state.running.step(self._epoch(problem, state, lr), state)
        return _counted(problem, state, stepped)

    def follow_inputs(
        self, problem: BoundedProblem, state: BoundedState, lr: float
    ) -> BoundedState:
        return self._after(Event.NEW_INPUTS, problem, state, lr)

    def verify(
        self, problem: BoundedProblem, state: BoundedState, lr: float, tol: float | None
    ) -> Verified[BoundedState] | None:
        if self._monitor_stop(state, tol) is None or state.verdict.vouches_for(state.epoch):
            return None
        state = self._searched(problem, state, lr)
        return Verified(state, was_upset=state.verdict.lost)

    def stop(self, state: BoundedState, tol: float | None) -> Stop | None:
        return self._monitor_stop(state, tol) if state.verdict.vouches_for(state.epoch) else None

    def finish(self, problem: BoundedProblem, state: BoundedState, lr: float) -> BoundedState:
        return state.running.finish(self._epoch(problem, state, lr), state)

    def certify(
        self, problem: BoundedProblem, state: BoundedState, witness: Witness
    ) -> Certificate:
        positions = self._all_positions(state)
        annealer = self._annealer(problem, state, Purpose.CERTIFICATE)
        floor = state.info.independent_floor
        return self.ranks.on_first(
            lambda: certify(annealer, positions, state.weights, self.ranks.total, floor, witness)
        )

    def at_prior(self, problem: BoundedProblem, state: BoundedState) -> BoundedState:
        """Every rank holds all of this stand-in's particles."""
        generator = stream(self.seed, Purpose.PRIOR_GAP, 0, problem.device)
        cloud = Potential(problem, state.duals).draw_prior(self.ranks.total, generator)
        weights = Weights.equal(self.ranks.total, problem.device)
        info = _first_info(problem, cloud.features, weights, state.duals)
        return replace(state, positions=cloud.positions, weights=weights, info=info)

    def predictions(self, problem: BoundedProblem, state: BoundedState) -> Tensor:
        return self._features(problem, state).combine(state.weights.values)

    def has_hidden_leverage(self, state: BoundedState) -> bool:
        return state.phase == Phase.POOL

    def obstacle(self, problem: BoundedProblem, state: BoundedState) -> str | None:
        if self.method.may_travel or not self.method.rescues:
            return None
        if not self._is_outnumbered(problem, state, self.leeway):
            return None
        return (
            f"The problem has too many effective dimensions for {self.ranks.total} particles to "
            "be re-weighted. Raise num_particles or lambda2, lower scale, or give your own "
            "neuron solved output weights with Readout(neuron)"
        )

    def advice(self, state: BoundedState, tol: float | None, epochs: int, lr: float) -> str:
        if state.verdict.lost:
            return (
                "The particles have lost or starved a mode, so the true gap is larger. Raise "
                "max_epochs or num_particles. Only the default sampler rescues a mode"
            )
        return super().advice(state, tol, epochs, lr)

    def parts(self) -> dict[str, Part]:
        sampler = self.method.sampler
        dual_update = self.method.dual_update
        return {
            "sampler": Part(sampler.name, settings=repr(sampler)),
            "dual_update": Part(dual_update.name, settings=repr(dual_update)),
        }

    # Updates of single rows

    def period(self, problem: BoundedProblem) -> int:
        return self.method.dual_update.period(problem.rows)

    def part_of_step(
        self, problem: BoundedProblem, state: BoundedState, lr: float, updates: int
    ) -> BoundedState:
        state = self._prepared(problem, state, lr)
        epoch = self._epoch(problem, state, lr)
        if isinstance(state.phase_state, Reweighting):
            stepped = state.phase_state.step(epoch, state, most_updates=updates)
        else:
            stepped = state.running.step(epoch, state)
        return _counted(problem, state, stepped)

    def is_mid_epoch(self, state: BoundedState) -> bool:
        return isinstance(state.phase_state, Reweighting) and state.phase_state.pending_rows > 0

    def update_rows(
        self, problem: BoundedProblem, state: BoundedState, rows: Tensor, lr: float
    ) -> BoundedState:
        while len(rows):
            if not self.is_mid_epoch(state):
                state = self._watched(problem, state, lr)
            if state.phase != Phase.REWEIGHT or state.lambdas != problem.lambdas:
                state = self._after(Event.HELD, problem, state, lr)
            phase = state.phase_state
            assert isinstance(phase, Reweighting)
            epoch = self._epoch(problem, state, lr)
            now, rows = rows.tensor_split([phase.pending_rows or self.period(problem)])
            if phase.pending_rows:
                state = phase.update_rows(epoch, state, now)
            else:
                state = _counted(problem, state, phase.step(epoch, state, rows=now))
        return state

    # The choice of phase

    def _prepared(self, problem: BoundedProblem, state: BoundedState, lr: float) -> BoundedState:
        """After any search that is due, and in the phase that is to run the next epoch."""
        state = self._watched(problem, state, lr)
        is_changed = state.lambdas != problem.lambdas or state.is_held != self._must_hold(state, lr)
        if not state.active and not self._travel_pays(problem):
            event = Event.DIRECT_START
        elif is_changed or state.running.is_far_off:
            event = Event.UPSET
        elif state.info.ends_stretch:
            event = Event.STRETCH_ENDED
        else:
            event = Event.EPOCH
        return self._after(event, problem, state, lr)

    def _after(
        self, event: Event, problem: BoundedProblem, state: BoundedState, lr: float
    ) -> BoundedState:
        """After any change of phase that the event calls for."""
        is_routine = event in (Event.EPOCH, Event.STRETCH_ENDED)
        if not is_routine and self._must_hold(state, lr):
            event = Event.HELD
        phase = next_phase(Phase(state.phase), event, lambda: self._is_stiff(problem, state))
        if is_routine and phase == state.phase:
            return state
        epoch = self._epoch(problem, state, lr, Purpose.TRANSITION, phase)
        state = PHASES[phase].enter(epoch, state, event)
        return replace(
            state,
            is_held=event is Event.HELD,
            info=state.info.in_new_phase(),
            verdict=state.verdict.outdated(),
        )

    def _must_hold(self, state: BoundedState, lr: float) -> bool:
        """Travel fits the duals as it goes, so it cannot start while they must stay."""
        can_travel = self.method.may_travel and lr > 0
        return state.phase in (Phase.START, Phase.REWEIGHT) and not can_travel

    def _travel_pays(self, problem: BoundedProblem) -> bool:
        """Whether a few travellers cost less than all particles, and leave no error that shows."""
        particles = self.ranks.total
        if problem.rows * particles <= self.tuning.free_features:
            return False
        noise = problem.scale / math.sqrt(particles)
        return unseen_error(problem) <= self.tuning.unseen_share * noise

    def _is_stiff(self, problem: BoundedProblem, state: BoundedState) -> bool:
        """Whether the particles are too few to be re-weighted."""
        if not state.active:
            state = self.at_prior(problem, state)
        leeway = self.leeway if state.phase == Phase.REWEIGHT else 1
        # Particles in a few tight modes show few dimensions, but each of those is very stiff.
        features = self._features(problem, state)
        floor = monitor.worst_floor(problem, features, state.weights, self.ranks.total)
        (nats,) = self.ranks.agreed(floor / problem.lambda2)
        return nats > leeway * self.roughest or self._is_outnumbered(problem, state, leeway)

    def _is_outnumbered(self, problem: BoundedProblem, state: BoundedState, leeway: float) -> bool:
        """Whether the effective dimension is too large for the particles."""
        most = leeway * self.ranks.total / self.tuning.plenty
        if state.duals.numel() <= most:
            return False
        positions = self._all_positions(state)
        predictions = self.predictions(problem, state)
        dimension = self.ranks.on_first(
            lambda: effective_dimension(problem, positions, predictions)
        )
        return dimension > most

    def _epoch(
        self,
        problem: BoundedProblem,
        state: BoundedState,
        lr: float,
        purpose: Purpose = Purpose.EPOCH,
        phase: Phase | None = None,
    ) -> BoundedEpoch:
        """For the state's phase, unless another is given."""
        total = self.ranks.total
        shares = {Phase.TRAVEL: self.tuning.travellers, Phase.POOL: 1 / self.tuning.snapshots}
        wanted = math.ceil(shares.get(phase or Phase(state.phase), 1) * total)
        fewest = max(self.fewest_moving, self.tuning.free_features // problem.rows)
        moving = min(max(wanted, fewest), total)
        counts = self._scheduled(Counts(moving=moving, room=total), state.epoch)
        return BoundedEpoch(
            problem=problem,
            method=self.method,
            tuning=self.tuning,
            ranks=self.ranks,
            generator=stream(self.seed, purpose, state.epoch, problem.device),
            lr=lr,
            moving=counts.moving,
            room=counts.room,
        )

    # Lost modes

    def _monitor_stop(self, state: BoundedState, tol: float | None) -> Stop | None:
        """Why the monitor would stop, if it would. It cannot see a lost mode."""
        if tol is None:
            return super().stop(state, tol) if state.active == self.ranks.total else None
        # Only re-weighting has a gap that says enough by itself.
        if state.phase == Phase.REWEIGHT and not state.verdict.lost:
            return Stop.TOLERANCE if state.info.gap < tol else None
        return super().stop(state, tol)

    def _watched(self, problem: BoundedProblem, state: BoundedState, lr: float) -> BoundedState:
        """After a search, if this solver makes them by itself and one is due."""
        if not self.method.rescues or state.lambdas != problem.lambdas:
            return state
        # A rescue goes on as soon as the run has taken in the last one.
        has_taken_in = state.verdict.lost and state.info.ends_stretch
        if state.verdict.is_due(state.epoch, is_calm=state.info.has_plateaued or has_taken_in):
            return self._searched(problem, state, lr)
        return state

    def _searched(self, problem: BoundedProblem, state: BoundedState, lr: float) -> BoundedState:
        positions = self.ranks.gather(state.positions, state.active)
        annealer = self._annealer(problem, state, Purpose.MODE_SEARCH)
        # Rank 0 searches, since ranks that each ran the chains could drift apart by rounding.
        births, work = self.ranks.on_first(
            lambda: (self._search(annealer, positions, state), annealer.work), problem.device
        )
        verdict = Verdict.at(state.epoch, lost=births is not None)
        state = replace(state, verdict=verdict, work=state.work + work / self.ranks.total)
        if births is None:
            return state
        if not self.method.rescues:
            return self._after(Event.UPSET, problem, state, lr)
        if self._should_restart(state, lr):
            return Reweighting.restart(self._epoch(problem, state, lr), state)
        # Births alone would not last a re-weighting. Transport's duals follow them by themselves.
        share = min(lr, 1) if state.phase == Phase.REWEIGHT else 0
        state = replace(
            state,
            positions=self.ranks.own(births.positions),
            weights=Weights.equal(state.active, problem.device),
            duals=problem.loss.project(annealer.duals + share * births.dual_change),
        )
        return self._after(Event.RESCUE, problem, state, lr)

    def _search(self, annealer: Annealer, positions: Tensor, state: BoundedState) -> _Births | None:
        if not self.tuning.searches:
            return None
        cloud = annealer.problem.cloud(positions)
        rescue = lost_mode(
            annealer,
            cloud,
            state.weights,
            particles=self.ranks.total,
            least_gain=state.running.floors_of_noise * state.info.fitted_floor,
            noise_in_nats=state.info.noise_in_nats(annealer.problem.lambda2),
        )
        if rescue is None:
            return None
        even = cloud.take(state.weights.select(state.active, annealer.generator))
        energy = annealer.potential.energy(even)
        return _Births(rescue.positions(even.positions, energy, annealer.generator), rescue.change)

    def _should_restart(self, state: BoundedState, lr: float) -> bool:
        """Whether fewer particles than these have shaped the weights, and all would do better."""
        phase = state.phase_state
        if not (isinstance(phase, Reweighting) and lr and self.tuning.restart):
            return False
        return phase.fewest_since_prior < state.active

    def _annealer(self, problem: BoundedProblem, state: BoundedState, purpose: Purpose) -> Annealer:
        duals = state.running.best_duals(problem, state) if state.epoch else state.duals
        return Annealer(problem, duals, stream(self.seed, purpose, state.epoch, problem.device))

    # The particles of all ranks. A stand-in for the prior holds them already.

    def _all_positions(self, state: BoundedState) -> Tensor:
        if len(state.positions) == state.active:
            return state.positions
        return self.ranks.gather(state.positions, state.active)

    def _features(self, problem: BoundedProblem, state: BoundedState) -> FeatureSet:
        features = problem.cloud(state.positions).features
        if len(state.positions) == state.active:
            return features
        return sharded.of_all_ranks(self.ranks, features, state.active)


def _first_info(
    problem: BoundedProblem, features: FeatureSet, weights: Weights, duals: Tensor
) -> BoundedInfo:
    """For particles that no epoch has measured."""
    reading = monitor.measure(problem, features, weights, duals)
    floor = float(reading.independent_floor)
    return BoundedInfo(gap=float(reading.gap), floor=floor, independent_floor=floor)


def _counted(problem: BoundedProblem, before: BoundedState, after: BoundedState) -> BoundedState:
    """With one more epoch. No search vouches for another number of particles than it saw."""
    verdict = after.verdict if after.active == before.active else after.verdict.outdated()
    return replace(after, epoch=after.epoch + 1, lambdas=problem.lambdas, verdict=verdict)
