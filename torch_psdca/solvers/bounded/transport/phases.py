"""The phases of transport. A few particles travel to the optimum, where snapshots are pooled."""

import math
from abc import ABC
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_psdca.core.sizes import Proportional
from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.duals.calibration import calibrated
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.problem import BoundedProblem
from torch_psdca.solvers.bounded.state import BoundedEpoch, BoundedState, Running
from torch_psdca.solvers.bounded.transitions import Event
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.motion import begin, move, selected
from torch_psdca.solvers.stopping import Drift


@dataclass(frozen=True, kw_only=True)
class Transporting(Running, ABC):
    motion: Motion


@dataclass(frozen=True, kw_only=True)
class Travelling(Transporting):
    """The model is the moving particles. It has arrived when their energy has levelled off.

    `level_epochs` have left the energy level but for noise.
    """

    level_epochs: int = 0

    name = "travel"
    epoch_steps = Proportional(1 / 2, least=4, most=8)  # By the steps so far.
    most_steps = 200  # More see a slow start through, and waste more on one that cannot settle.
    settling_steps = 12  # Before masses shift. Fewer weigh particles that are still on their way.
    # A shift of masses may jolt the loss by so many nats. More shifts them sooner, and overshoots.
    jolt = 25.0
    # The duals' noise adds this share of the floor to the range of U. Less shifts masses on noise.
    shake = 0.1

    @classmethod
    def enter(cls, epoch: BoundedEpoch, state: BoundedState, event: Event) -> BoundedState:
        if event is Event.RESCUE:
            state = replace(state, duals=_trusted_duals(epoch.problem, state))
        if isinstance(state.phase_state, Transporting) and event is not Event.RESCUE:
            motion = state.phase_state.motion._replace(steps=0, energy=math.inf, metric=None)
        else:
            motion = begin(epoch, state)
        return replace(
            state,
            positions=motion.positions,
            weights=Weights.equal(motion.size, epoch.problem.device),
            phase_state=Travelling(motion=motion),
        )

    def step(self, epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
        problem = epoch.problem
        motion = self.motion
        if motion.steps >= self.settling_steps and epoch.lr and epoch.tuning.mass_shift:
            motion = self._with_masses_shifted(epoch, state)
        at_prior = None
        if state.epoch == 0:
            at_prior = monitor.measure(problem, epoch.features(state), state.weights, state.duals)
        steps = self.epoch_steps.count(motion.steps)
        moved = move(epoch, motion, state.duals, steps, Drift.start(state.duals))
        level_epochs = self.level_epochs + 1 if moved.is_level else self.level_epochs
        has_arrived = (
            level_epochs >= epoch.tuning.level_epochs or moved.motion.steps >= self.most_steps
        )
        info = replace(moved.info, ends_stretch=has_arrived, is_steady=has_arrived)
        if (
            at_prior is not None
        ):  # A run's first gap is that at the prior, whichever phase it is in.
            info = replace(info, gap=float(at_prior.gap))
        return replace(
            state,
            positions=moved.motion.positions,
            weights=Weights.equal(epoch.moving, problem.device),
            duals=moved.duals,
            phase_state=Travelling(motion=moved.motion, level_epochs=level_epochs),
            work=state.work + moved.work / epoch.ranks.total,
            info=info,
        )

    def _with_masses_shifted(self, epoch: BoundedEpoch, state: BoundedState) -> Motion:
        """Particles hardly cross between modes, so those of highest U copy those of lowest."""
        problem = epoch.problem
        size = self.motion.size
        noise_in_nats = state.info.noise_in_nats(problem.lambda2)
        own = Potential(problem, state.duals).energy(problem.cloud(self.motion.positions))
        energy, order = epoch.ranks.gather(own, size).sort()
        count = min(math.ceil(math.sqrt(self.jolt * size / max(noise_in_nats, 1))), size // 4)
        lowest = order[:count]
        highest = order.flip(0)[:count]
        # Only differences beyond the range of U within one mode count.
        within_mode = 2 * math.sqrt(problem.feature_map.width * math.log(size)) + math.log(size)
        differences = energy.flip(0)[:count] - energy[:count]
        is_replaced = differences > within_mode + self.shake * noise_in_nats
        parents = torch.arange(size, device=order.device)
        parents.index_copy_(0, highest, lowest.where(is_replaced, highest))
        return selected(epoch, self.motion, parents)


@dataclass(frozen=True, kw_only=True)
class Pooling(Transporting):
    """The model is the last few snapshots of the moving particles.

    A run `is_warm` from adopting a model's particles up to the epoch that finds it level.
    """

    drift: Drift
    time_to_settle: float = 0.0
    is_warm: bool = False

    name = "pool"
    # The steps between snapshots, by the steps so far. More make them more independent, and staler.
    epoch_steps = Proportional(0.2, least=8, most=100)
    # A window lasts so many of the prior's periods over 2π. Less trusts a shorter calm.
    least_time = 5.0
    # A warm start counts as a run of so many steps, which sets the rank of its first metric.
    warm_steps = 48
    # It first settles for this long, which a window would take for drift. Less fails more windows.
    settling_time = 1.0
    # Its duals may have to build up, and take this over its steps as their share of δ. Less lets
    # the predictions swing further meanwhile.
    first_gain = 5.0
    # Under the duals of its short windows, noise alone promises a mode up to so many floors.
    warm_floors = 10.0
    far_drift = 10.0  # A window that drifts so many times its noise shows that it was not near.

    @classmethod
    def enter(cls, epoch: BoundedEpoch, state: BoundedState, event: Event) -> BoundedState:
        is_warm = event in (Event.WARM, Event.DIRECT_WARM)
        if is_warm:
            state = replace(state, duals=_trusted_duals(epoch.problem, state))
        if isinstance(state.phase_state, Transporting):
            motion = state.phase_state.motion
        elif is_warm and _holds_snapshots(epoch, state):
            state = replace(state, weights=Weights.equal(state.active, epoch.problem.device))
            motion = begin(epoch, state, torch.arange(epoch.moving, device=epoch.problem.device))
        else:
            motion = begin(epoch, state)
            state = _evenly_weighted(epoch, state)
        if event is Event.STRETCH_ENDED:
            # Shifts of masses heat the particles too, and have now ended.
            motion = motion._replace(metric=None, pace=math.sqrt(motion.pace))
        else:  # It is near the optimum already, and has short epochs.
            expiry = cls.warm_steps + min(motion.expiry - motion.steps, cls.warm_steps)
            motion = motion._replace(steps=cls.warm_steps, expiry=expiry, energy=math.inf)
        phase = Pooling(
            motion=motion,
            drift=Drift.start(state.duals, age=motion.steps),
            time_to_settle=cls.settling_time if is_warm else 0.0,
            is_warm=is_warm,
        )
        return replace(state, phase_state=phase)

    def step(self, epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
        drift = self.drift
        if self.motion.size != epoch.moving:  # What other particles showed no longer holds.
            drift = Drift.start(state.duals, age=drift.age)
        steps = self.epoch_steps.count(self.motion.steps)
        least_gain = 0.0
        if self.is_warm:
            least_gain = self.first_gain / (self.motion.steps - self.warm_steps + steps)
        moved = move(epoch, self.motion, state.duals, steps, drift, least_gain)
        # A smaller lr lets the duals follow more slowly, so a calm must last longer.
        time = moved.info.renewal * min(epoch.lr, 1)
        if self.time_to_settle:
            mean = moved.drift.total / moved.drift.samples
            drift = Drift.start(state.duals, age=moved.drift.age, previous=mean)
        else:
            # A warm start's windows are short, and their means have about a snapshot's noise.
            noise_share = 1.0 if self.is_warm else epoch.moving / epoch.room
            drift = moved.drift.judged(
                shift=moved.shift,
                noise=epoch.tuning.drift * noise_share * moved.variance,
                renewal=time / self.least_time,
                excess=1 if moved.is_hot else 0,
            )
        # Re-weighting would take longer to get there, so a warm start pools until it is level.
        may_hand_over = drift.has_plateaued or not self.is_warm
        following = Pooling(
            motion=moved.motion,
            drift=drift,
            time_to_settle=max(self.time_to_settle - time, 0.0),
            is_warm=self.is_warm and not self.drift.has_plateaued,
        )
        positions, weights = epoch.pooled(moved.motion.positions, state)
        return replace(
            state,
            positions=positions,
            weights=weights,
            duals=moved.duals,
            phase_state=following,
            work=state.work + moved.work / epoch.ranks.total,
            info=replace(
                moved.info,
                ends_stretch=drift.samples == 0 and may_hand_over,
                is_steady=True,
                has_plateaued=drift.has_plateaued,
            ),
        )

    def finish(self, epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
        if self.drift.previous is None or not epoch.tuning.calibration:
            return state
        problem = epoch.problem
        equal = Weights.equal(state.active, problem.device)
        duals = self.best_duals(problem, state)
        weights, _ = calibrated(problem, epoch.features(state), equal, duals)
        (log_weights,) = epoch.ranks.broadcast(weights.log)
        return replace(state, weights=Weights(log_weights))

    def best_duals(self, problem: BoundedProblem, state: BoundedState) -> Tensor:
        """The duals shake with the particles, so these come from the last window's mean."""
        if self.drift.previous is None:
            return state.duals
        return problem.loss.derivative(self.drift.previous)

    @property
    def floors_of_noise(self) -> float:
        return self.warm_floors if self.is_warm else 1.0

    @property
    def is_far_off(self) -> bool:
        return self.is_warm and self.far_drift < self.drift.ratio < math.inf


def _trusted_duals(problem: BoundedProblem, state: BoundedState) -> Tensor:
    """For particles that have not moved together, these duals shrunk by their noise.

    Noise of many nats would be a violent kick. Without any duals, though, the particles of a cold
    problem fall out of their modes, and come back with the wrong masses.
    """
    return state.duals / (1 + state.info.noise_in_nats(problem.lambda2))


def _holds_snapshots(epoch: BoundedEpoch, state: BoundedState) -> bool:
    """Whether the first particles moved together, and so cancel more noise than a sample does."""
    if state.active < epoch.moving:
        return False
    features = epoch.features(state)
    places = torch.arange(state.active, device=epoch.problem.device)
    firsts = (places < epoch.moving).double() / epoch.moving
    parents = state.weights.select(epoch.moving, epoch.generator)
    sampled = torch.zeros_like(firsts).index_add_(0, parents, firsts[: epoch.moving])
    errors = [
        features.combine(shares - state.weights.values).norm() for shares in (firsts, sampled)
    ]
    of_firsts, of_sample = epoch.ranks.agreed(*errors)
    return of_firsts < of_sample


def _evenly_weighted(epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
    """Shuffled too, since the last particles leave the pool first."""
    parents = state.weights.select(state.active, epoch.generator)
    order = torch.randperm(len(parents), generator=epoch.generator, device=parents.device)
    positions = epoch.ranks.gather(state.positions, state.active)[epoch.ranks.own(parents[order])]
    return replace(state, positions=positions, weights=Weights.equal(state.active, parents.device))
