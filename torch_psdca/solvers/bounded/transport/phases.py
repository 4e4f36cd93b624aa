"""The phases of transport. A few particles travel to the optimum, where snapshots are pooled."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.duals.calibration import calibrated
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.transitions import POOL, TRAVEL, Event
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.motion import begin, move, selected
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Drift

FEWEST_STEPS, TRAVEL_STEPS, MOST_STEPS = 4, 8, 100  # In an epoch: at first, on the way, at most.
SETTLING_STEPS = 12  # Before masses shift. Fewer weigh particles that are still on their way.
JOLT = 25.0  # To the loss in nats, from a shift of masses. More shifts them sooner, and overshoots.
SHAKE = 0.1  # Of the floor: what the duals' noise adds to the range of U. Less shifts on noise.
MOST_TRAVEL = 200  # Steps. More see a slow start through, and waste more on one that cannot settle.
SPACING = 0.2  # Of snapshots, over the run so far. More makes them more independent, and staler.
LEAST_TIME = 5.0  # Of a window, in periods of the prior over 2π. Less trusts a shorter calm.
WARM_STEPS = 48  # A warm start is treated as a run this old, which sets its first metric's rank.


class Travelling(NamedTuple):
    """`level_epochs` have left the energy level but for noise."""

    motion: Motion
    level_epochs: int = 0


class Pooling(NamedTuple):
    motion: Motion
    drift: Drift


class Travel:
    """The model is the moving particles. It has arrived when their energy has levelled off."""

    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        if state.phase in (TRAVEL, POOL) and event is not Event.RESCUE:
            motion = state.own.motion._replace(steps=0, energy=math.inf, metric=None)
        else:
            motion = begin(epoch, state)
        equal = Weights.equal(motion.size, epoch.problem.device)
        return replace(state, positions=motion.positions, weights=equal, own=Travelling(motion))

    def step(self, epoch: Epoch, state: State) -> State:
        problem, (motion, level_epochs), duals = epoch.problem, state.own, state.duals
        if motion.steps >= SETTLING_STEPS and epoch.lr and epoch.tuning.mass_shift:
            motion = _shifted(epoch, motion, state)
        if not state.epoch:  # The first gap is that at the prior.
            first = monitor.measure(problem, epoch.features(state), state.weights, duals)[0]
        length = min(max(motion.steps // 2, FEWEST_STEPS), TRAVEL_STEPS)
        moved = move(epoch, motion, duals, length, None)
        own = Travelling(moved.motion, level_epochs + moved.level)
        arrived = own.level_epochs >= epoch.tuning.level_epochs or own.motion.steps >= MOST_TRAVEL
        info = moved.info if state.epoch else moved.info._replace(gap=float(first))
        return replace(
            state,
            positions=own.motion.positions,
            weights=Weights.equal(epoch.count, problem.device),
            duals=moved.duals,
            own=own,
            work=state.work + moved.work / epoch.ranks.total,
            info=info._replace(judged=arrived, steady=arrived),
        )

    def finish(self, epoch: Epoch, state: State) -> State:
        return state

    def duals(self, problem: Problem, state: State) -> Tensor:
        return state.duals


class Pool:
    """The model is the last few snapshots of the moving particles."""

    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        previous = None
        if event is Event.WARM:
            # If the first window stays within the noise of these predictions, it has not drifted.
            previous = epoch.features(state).combine(state.weights.values)
            # A stiff problem turns the noise in ℓ′(f) into a violent kick, so g builds up anew.
            state = replace(state, duals=torch.zeros_like(state.duals))
        if state.phase in (TRAVEL, POOL):
            motion = state.own.motion
        else:
            motion, state = begin(epoch, state), _evenly_weighted(epoch, state)
        if event is Event.JUDGED:  # Shifts of masses heat the particles too, and have now ended.
            motion = motion._replace(metric=None, pace=math.sqrt(motion.pace))
        else:  # Near the optimum already, with short epochs.
            expiry = WARM_STEPS + min(motion.expiry - motion.steps, WARM_STEPS)
            motion = motion._replace(steps=WARM_STEPS, expiry=expiry, energy=math.inf)
        return replace(state, own=Pooling(motion, Drift.start(state.duals, motion.steps, previous)))

    def step(self, epoch: Epoch, state: State) -> State:
        motion, drift = state.own
        if motion.size != epoch.count:  # What other particles showed no longer holds.
            drift = Drift.start(state.duals, drift.age)
        length = min(max(int(SPACING * motion.steps), TRAVEL_STEPS), MOST_STEPS)
        moved = move(epoch, motion, state.duals, length, drift)
        assert moved.drift is not None
        # A smaller lr lets the duals follow more slowly, so a calm must last longer.
        renewal = moved.info.renewal * min(epoch.lr, 1) / LEAST_TIME
        noise = epoch.tuning.drift * moved.variance * epoch.count / epoch.room
        if drift.age - drift.samples == WARM_STEPS:  # Adopted predictions have noise of their own.
            noise *= 2
        drift = moved.drift.judged(moved.shift, noise, renewal, moved.hot)
        positions, active = epoch.pooled(moved.motion.positions, state)
        return replace(
            state,
            positions=positions,
            weights=Weights.equal(active, epoch.problem.device),
            duals=moved.duals,
            own=Pooling(moved.motion, drift),
            work=state.work + moved.work / epoch.ranks.total,
            info=moved.info._replace(judged=not drift.samples, level=drift.level, steady=True),
        )

    def finish(self, epoch: Epoch, state: State) -> State:
        if state.own.drift.previous is None or not epoch.tuning.calibration:
            return state
        problem, equal = epoch.problem, Weights.equal(state.active, epoch.problem.device)
        weights, _ = calibrated(problem, epoch.features(state), equal, self.duals(problem, state))
        return replace(state, weights=Weights(*epoch.ranks.broadcast(weights.log)))

    def duals(self, problem: Problem, state: State) -> Tensor:
        """The duals shake with the particles, so these are their mean over the last window."""
        mean = state.own.drift.previous
        return state.duals if mean is None else problem.loss.derivative(mean)


def _shifted(epoch: Epoch, motion: Motion, state: State) -> Motion:
    """Particles hardly cross between modes, so those of highest U become copies of the lowest."""
    problem, size, noise = epoch.problem, motion.size, state.info.noise / epoch.problem.lambda2
    own = Potential(problem, state.duals).energy(problem.cloud(motion.positions))
    energy, order = epoch.ranks.gather(own, size).sort()
    count = min(math.ceil(math.sqrt(JOLT * size / max(noise, 1))), size // 4)
    # Only differences beyond the range of U within one mode count.
    within = 2 * math.sqrt(problem.feature_map.width * math.log(size)) + math.log(size)
    apart = energy.flip(0)[:count] - energy[:count] > within + SHAKE * noise
    best, worst = order[:count], order.flip(0)[:count]
    parents = torch.arange(size, device=order.device).index_copy(0, worst, best.where(apart, worst))
    return selected(epoch, motion, parents)


def _evenly_weighted(epoch: Epoch, state: State) -> State:
    """Shuffled too, since the last particles leave the pool first."""
    parents = state.weights.select(state.active, epoch.generator)
    order = torch.randperm(len(parents), generator=epoch.generator, device=parents.device)
    positions = epoch.ranks.gather(state.positions, state.active)[epoch.ranks.own(parents[order])]
    return replace(state, positions=positions, weights=Weights.equal(state.active, parents.device))
