"""The phase of Particle-SDCA itself: select, move, measure, re-weight."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.precision import LOSS_ROUNDING
from torch_psdca.core.weights import Weights
from torch_psdca.network.features import probe
from torch_psdca.solvers.bounded import monitor, sharded
from torch_psdca.solvers.bounded.duals.base import require_finite_duals
from torch_psdca.solvers.bounded.duals.calibration import calibrated
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.bounded.state import BoundedEpoch, BoundedInfo, BoundedState, Running
from torch_psdca.solvers.bounded.transitions import Event
from torch_psdca.solvers.problem import require_sound
from torch_psdca.solvers.stopping import Drift

# A window renews the particles so many times. More waits longer for those that mix slowly.
RENEWALS = 1.5
# The gap must come within so many floors. Less stops nearer, but may never see the gap get there.
FLOOR_MARGIN = 2.0


class _Resampled(NamedTuple):
    """Moved particles, and what their move showed on all ranks.

    Attributes:
        checksum: It is finite only if all the positions are.
        work: Single-particle gradients on all rows.
    """

    positions: Tensor
    weights: Weights
    acceptance: Tensor
    renewal: Tensor
    checksum: Tensor
    work: Tensor


@dataclass(frozen=True, kw_only=True)
class Reweighting(Running):
    """The model is the weighted particles.

    Attributes:
        step_size: The sampler's, for the next move.
        pending_rows: The dual updates that are left of this epoch.
        effort: The iterations that the next dual update should try.
        fewest_since_prior: The fewest particles that have been re-weighted since the prior, or 0 if
            these came another way.
    """

    name = "reweight"

    drift: Drift
    step_size: float
    pending_rows: int = 0
    effort: int = 1
    fewest_since_prior: int = 0

    @classmethod
    def enter(cls, epoch: BoundedEpoch, state: BoundedState, event: Event) -> BoundedState:
        # One window can show that the predictions so far were right, if there is reason to hope so.
        is_near = event in (Event.STRETCH_ENDED, Event.DIRECT_WARM)
        drift = Drift.start(state.duals, previous=epoch.predictions(state) if is_near else None)
        if isinstance(state.phase_state, Reweighting):
            phase = replace(state.phase_state, drift=drift, pending_rows=0)
        else:
            phase = Reweighting(drift=drift, step_size=epoch.method.sampler.step_size)
        return replace(state, phase_state=phase)

    @staticmethod
    def restart(epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
        """From the prior. Weights that follow p[g] all the way give every mode its right mass."""
        duals = torch.zeros_like(state.duals)
        generator = epoch.ranks.own_stream(epoch.generator, use=1)
        cloud = Potential(epoch.problem, duals).draw_prior(len(state.positions), generator)
        return replace(
            state,
            positions=cloud.positions,
            weights=Weights.equal(state.active, duals.device),
            duals=duals,
            phase_state=Reweighting(
                drift=Drift.start(duals),
                step_size=epoch.method.sampler.step_size,
                fewest_since_prior=state.active,
            ),
            info=replace(state.info, has_plateaued=False),
        )

    def step(
        self,
        epoch: BoundedEpoch,
        state: BoundedState,
        rows: Tensor | None = None,
        most_updates: int | None = None,
    ) -> BoundedState:
        """Move the particles, and then update the duals of these rows, or of an epoch's worth."""
        problem = epoch.problem
        dual_update = epoch.method.dual_update
        phase = replace(
            self._for_count(epoch, state), pending_rows=dual_update.period(problem.rows)
        )
        moved = self._resample(epoch, state)
        state = replace(state, positions=moved.positions, weights=moved.weights, info=BoundedInfo())
        # The gap is read now, while the duals have not yet been fitted to the moved particles.
        reading = monitor.measure(problem, epoch.features(state), state.weights, state.duals)
        if rows is None:
            rows = dual_update.draw_rows(problem.rows, epoch.generator)
        state, phase = phase._updated(epoch, state, None if rows is None else rows[:most_updates])
        return phase._judged(epoch, state, moved, reading)

    def update_rows(self, epoch: BoundedEpoch, state: BoundedState, rows: Tensor) -> BoundedState:
        """More of the epoch's dual updates."""
        state, _ = self._updated(epoch, state, rows)
        require_finite_duals(state.info.rise)
        return state

    def finish(self, epoch: BoundedEpoch, state: BoundedState) -> BoundedState:
        if not (epoch.method.calibrates and epoch.lr):
            return state
        features = epoch.features(state)
        weights, duals = calibrated(epoch.problem, features, state.weights, state.duals)
        log_weights, duals = epoch.ranks.broadcast(weights.log, duals)
        return replace(state, weights=Weights(log_weights), duals=duals)

    def _for_count(self, epoch: BoundedEpoch, state: BoundedState) -> "Reweighting":
        """What other particles showed of the drift no longer holds."""
        if epoch.moving == state.active:
            return self
        fewest = min(self.fewest_since_prior, epoch.moving) if state.active else epoch.moving
        drift = Drift.start(state.duals, previous=self.drift.previous)
        return replace(self, drift=drift, fewest_since_prior=fewest)

    def _resample(self, epoch: BoundedEpoch, state: BoundedState) -> _Resampled:
        problem = epoch.problem
        ranks = epoch.ranks
        sampler = epoch.method.sampler
        potential = Potential(problem, state.duals)
        generator = ranks.own_stream(epoch.generator)
        if state.active:
            weights = state.weights
            if not epoch.method.carries_weights:
                weights = Weights.equal(state.active, problem.device)
            parents, weights = weights.resampled(epoch.moving, epoch.generator)
            cloud = sharded.selected(ranks, problem, state.positions, state.active, parents)
            positions, acceptance = sampler.move(potential, cloud, self.step_size, generator)
            renewal = monitor.renewal(
                old=probe(cloud.features),
                new=probe(problem.cloud(positions).features),
                weights=Weights(ranks.own(weights.log).log_softmax(0)),
            )
        else:  # At g = 0 the target is the prior, which needs no sampler.
            weights = Weights.equal(epoch.moving, problem.device)
            cloud = potential.draw_prior(ranks.own_count(epoch.moving), generator)
            problem.keep(cloud)
            positions = cloud.positions
            acceptance = positions.new_ones(())
            renewal = positions.new_zeros(())
        means = torch.stack([acceptance, renewal.clamp(min=sampler.least_renewal), positions.sum()])
        shares = means.double() * (len(positions) / epoch.moving)
        totals = ranks.sum(torch.cat([shares, shares.new_full((1,), potential.work)]))
        acceptance, renewal, checksum, work = totals
        return _Resampled(
            positions=positions,
            weights=weights,
            acceptance=acceptance,
            renewal=renewal,
            checksum=checksum,
            work=work,
        )

    def _updated(
        self, epoch: BoundedEpoch, state: BoundedState, rows: Tensor | None
    ) -> tuple[BoundedState, "Reweighting"]:
        """The state after the dual update of these rows, or of all, and its phase."""
        features = epoch.features(state)
        update = epoch.method.dual_update.reweight(
            epoch.problem, features, state.weights, state.duals, rows, epoch.lr, self.effort
        )
        log_weights, duals = epoch.ranks.broadcast(update.weights.log, update.duals)
        pending_rows = 0 if rows is None else self.pending_rows - len(rows)
        phase = replace(self, pending_rows=pending_rows, effort=update.effort)
        info = replace(state.info, rise=state.info.rise + update.rise)
        state = replace(
            state, weights=Weights(log_weights), duals=duals, phase_state=phase, info=info
        )
        return state, phase

    def _judged(
        self, epoch: BoundedEpoch, state: BoundedState, moved: _Resampled, reading: monitor.Reading
    ) -> BoundedState:
        """With the epoch's info and work, and the drift and step size for the next."""
        problem = epoch.problem
        predictions = epoch.predictions(state)
        drift = self.drift.after_one(predictions)
        gap, floor, fitted_floor, acceptance, renewal, checksum, work, shift, variance = (
            epoch.ranks.agreed(
                reading.gap,
                reading.independent_floor,
                reading.fitted_floor,
                moved.acceptance,
                moved.renewal,
                moved.checksum,
                moved.work,
                *drift.movement(problem.loss.curvature(predictions)),
            )
        )
        require_sound(gap)
        if not math.isfinite(gap + floor + acceptance + checksum):
            raise RuntimeError(
                f"epoch {state.epoch + 1} met NaN or infinity: the neuron, its gradient or the "
                f"loss is not finite, or the sampler diverged at step_size={self.step_size:g}. The "
                "model and optimizer keep their last good state"
            )
        require_finite_duals(state.info.rise)
        excess = gap - FLOOR_MARGIN * floor - LOSS_ROUNDING * problem.lambda2
        drift = drift.judged(
            shift=shift,
            noise=epoch.tuning.drift * max(problem.rows * fitted_floor, variance),
            renewal=renewal / RENEWALS,
            excess=excess,
        )
        step_size = epoch.method.sampler.adapt(self.step_size, acceptance)
        return replace(
            state,
            phase_state=replace(self, drift=drift, step_size=step_size),
            work=state.work + work / epoch.ranks.total,
            info=BoundedInfo(
                gap=gap,
                floor=floor,
                independent_floor=floor,
                fitted_floor=fitted_floor,
                acceptance=acceptance,
                renewal=renewal,
                rise=state.info.rise,
                is_steady=excess <= 0,
                has_plateaued=drift.has_plateaued,
            ),
        )
