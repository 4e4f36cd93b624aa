"""The phase of Particle-SDCA itself: select, move, measure, re-weight."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import probe
from torch_psdca.solvers.base import Epoch
from torch_psdca.solvers.bounded import monitor
from torch_psdca.solvers.bounded.duals.base import DualUpdate, require_finite_duals
from torch_psdca.solvers.bounded.duals.calibration import calibrated
from torch_psdca.solvers.bounded.moves.base import Sampler
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.transitions import REWEIGHT, Event
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import Info, State
from torch_psdca.solvers.stopping import Drift

RENEWAL = 1.5  # In a window. More waits longer for particles that mix slowly.
FLOOR_MARGIN = 2.0  # Less stops nearer the floor, but may never see the gap get there.


class Reweighting(NamedTuple):
    """`pending` rows are left of the epoch's dual updates. The next one tries `effort`.

    `origin` is the fewest particles that have been re-weighted since the prior, or 0 if these came
    another way.
    """

    drift: Drift
    step_size: float
    pending: int = 0
    effort: int = 1
    origin: int = 0


@dataclass(frozen=True)
class Reweight:
    """Algorithm 2 does not `carry_weights` over from one epoch to the next, nor `calibrate`."""

    sampler: Sampler
    dual_update: DualUpdate
    carry_weights: bool
    calibrate: bool

    def init(self, epoch: Epoch, state: State, event: Event) -> State:
        previous = None
        if event in (Event.JUDGED, Event.WARM):  # One window can show that these were right.
            previous = epoch.features(state).combine(state.weights.values)
        drift = Drift.start(state.duals, 0, previous)
        if state.phase == REWEIGHT:
            return replace(state, own=state.own._replace(drift=drift, pending=0))
        return replace(state, own=Reweighting(drift, self.sampler.step_size))

    def restarted(self, epoch: Epoch, state: State) -> State:
        """From the prior. Weights that follow p[g] all the way give every mode its right mass."""
        duals, own = torch.zeros_like(state.duals), epoch.ranks.own_stream(epoch.generator, 1)
        cloud = Potential(epoch.problem, duals).draw_prior(len(state.positions), own)
        return replace(
            state,
            positions=cloud.positions,
            weights=Weights.equal(state.active, duals.device),
            duals=duals,
            own=Reweighting(Drift.start(duals), self.sampler.step_size, origin=state.active),
            info=state.info._replace(level=False),
        )

    def step(self, epoch: Epoch, state: State) -> State:
        problem, (drift, step_size, _, effort, origin) = epoch.problem, state.own
        if epoch.count != state.active:
            drift = Drift.start(state.duals, 0, drift.previous)
        origin = min(origin, epoch.count) if state.active else epoch.count
        state, measures = self._resampled(epoch, state)
        rows, period = epoch.rows, self.dual_update.period(problem.rows)
        if rows is None:
            rows = self.dual_update.draw_rows(problem.rows, epoch.generator)
        state = replace(
            state, own=Reweighting(drift, step_size, period, effort, origin), info=Info()
        )
        state = self._updated(epoch, state, None if rows is None else rows[: epoch.limit])
        predictions = epoch.features(state).combine(state.weights.values)
        drift = drift.after(predictions, predictions.square(), 1)
        measures = torch.cat([measures, drift.measure(problem.loss.curvature(predictions))])
        (agreed,) = epoch.ranks.broadcast(measures)
        gap, floor, noise, _, acceptance, renewal, reach, work, shift, variance = agreed.tolist()
        if not math.isfinite(monitor.sound(gap) + floor + acceptance + reach):
            raise RuntimeError(
                f"epoch {state.epoch + 1} met NaN or infinity: the neuron, its gradient or the "
                f"loss is not finite, or the sampler diverged at step_size={step_size:g}. The "
                "model and optimizer keep their last good state"
            )
        require_finite_duals(rise := state.info.rise)
        excess = gap - FLOOR_MARGIN * floor - LOSS_ROUNDING * problem.lambda2
        drift = drift.judged(
            shift,
            epoch.tuning.drift * max(problem.rows * noise, variance),
            renewal / RENEWAL,
            excess,
        )
        return replace(
            state,
            own=state.own._replace(
                drift=drift, step_size=self.sampler.adapt(step_size, acceptance)
            ),
            work=state.work + work / epoch.ranks.total,
            info=Info(
                gap, floor, floor, acceptance, renewal, rise, False, drift.level, excess <= 0, noise
            ),
        )

    def update_rows(self, epoch: Epoch, state: State, rows: Tensor) -> State:
        """More of the epoch's dual updates."""
        state = self._updated(epoch, state, rows)
        require_finite_duals(state.info.rise)
        return state

    def finish(self, epoch: Epoch, state: State) -> State:
        if not (self.calibrate and epoch.lr):
            return state
        weights, duals = calibrated(
            epoch.problem, epoch.features(state), state.weights, state.duals
        )
        log_weights, duals = epoch.ranks.broadcast(weights.log, duals)
        return replace(state, weights=Weights(log_weights), duals=duals)

    def duals(self, problem: Problem, state: State) -> Tensor:
        return state.duals

    def _resampled(self, epoch: Epoch, state: State) -> tuple[State, Tensor]:
        """With the monitor's values, the acceptance, the renewal, a sum to show NaN, the work."""
        problem, ranks, count = epoch.problem, epoch.ranks, epoch.count
        potential, generator = Potential(problem, state.duals), ranks.own_stream(epoch.generator)
        weights = Weights.equal(state.active or count, problem.device)
        if state.active:
            weights = state.weights if self.carry_weights else weights
            parents, weights = weights.resampled(count, epoch.generator)
            cloud = ranks.take(problem, state.positions, state.active, parents)
            positions, acceptance = self.sampler.move(
                potential, cloud, state.own.step_size, generator
            )
            before, after = probe(cloud.features), probe(problem.cloud(positions).features)
            renewal = monitor.renewal(before, after, Weights(ranks.own(weights.log).log_softmax(0)))
        else:  # At g = 0 the target is the prior, which needs no sampler.
            problem.keep(cloud := potential.draw_prior(len(ranks.own(weights.log)), generator))
            positions = cloud.positions
            acceptance, renewal = positions.new_ones(()), positions.new_zeros(())
        means = [acceptance, renewal.clamp(min=self.sampler.least_renewal), positions.sum()]
        own = torch.stack(means).double() * (len(positions) / count)
        own = torch.cat([own, own.new_full((1,), potential.work)])
        state = replace(state, positions=positions, weights=weights)
        gaps = monitor.measure(problem, epoch.features(state), weights, state.duals)
        return state, torch.cat([gaps, ranks.sum(own)])

    def _updated(self, epoch: Epoch, state: State, rows: Tensor | None) -> State:
        """After the dual update of these rows, or of all."""
        own, features = state.own, epoch.features(state)
        update = self.dual_update.reweight(
            epoch.problem, features, state.weights, state.duals, rows, epoch.lr, own.effort
        )
        log_weights, duals = epoch.ranks.broadcast(update.weights.log, update.duals)
        pending = 0 if rows is None else own.pending - len(rows)
        own = own._replace(pending=pending, effort=update.effort)
        info = state.info._replace(rise=state.info.rise + update.rise)
        return replace(state, weights=Weights(log_weights), duals=duals, own=own, info=info)
