"""The particles travel until their energy is level. The model then pools their last snapshots."""

import math
from dataclasses import dataclass, replace

from torch_psdca.solvers.solved.motion import move
from torch_psdca.solvers.solved.state import Moving, SolvedEpoch, SolvedState
from torch_psdca.solvers.stopping import Drift

# A window lasts until its steps' angles sum to this. Less trusts a shorter calm.
LEAST_TIME = 3.0


@dataclass(frozen=True, kw_only=True)
class Travelling(Moving):
    """The model is the moving particles."""

    name = "travel"

    def step(self, epoch: SolvedEpoch, state: SolvedState) -> SolvedState:
        moved = move(replace(epoch, room=epoch.moving), state)
        energy_noise = math.sqrt(epoch.problem.hidden.width / epoch.moving)
        has_arrived = moved.fall < energy_noise
        info = replace(moved.state.info, ends_stretch=has_arrived, is_steady=has_arrived)
        return replace(moved.state, info=info)


@dataclass(frozen=True, kw_only=True)
class Pooling(Moving):
    """The model is the last few snapshots of the moving particles."""

    name = "pool"

    @staticmethod
    def after(last: Moving) -> "Pooling":
        # If the first window stays within the noise of these predictions, it has not drifted.
        predictions = last.particles.predictions
        return Pooling(
            particles=last.particles,
            snapshots=last.snapshots,
            drift=Drift.start(predictions, age=last.drift.age, previous=predictions),
            iterations=last.iterations,
            jitter=last.jitter,
        )

    def step(self, epoch: SolvedEpoch, state: SolvedState) -> SolvedState:
        problem = epoch.problem
        moved = move(epoch, state)
        state = moved.state
        drift = state.moving.drift.judged(
            shift=moved.shift,
            noise=epoch.tuning.drift * moved.variance,
            renewal=state.info.renewal / LEAST_TIME,
        )
        # A fluctuation over time gives the response to a force.
        response = epoch.moving * problem.coupling * moved.variance / problem.rows
        info = replace(
            state.info,
            is_steady=True,
            has_plateaued=drift.has_plateaued and state.active == epoch.room,
            response=response / problem.hidden.outputs,
        )
        return replace(state, phase_state=replace(state.moving, drift=drift), info=info)
