"""Turns the optimizer's arguments into a solver: the paper's, one of ours, or a mix."""

from collections.abc import Callable
from typing import Any

from torch_psdca.core.randomness import resolve_seed
from torch_psdca.core.ranks import Ranks
from torch_psdca.network.neurons import Kind
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.solvers.base import Phase, Solver
from torch_psdca.solvers.bounded.duals import Coordinate, Newton
from torch_psdca.solvers.bounded.duals.base import DualUpdate
from torch_psdca.solvers.bounded.moves.base import Sampler
from torch_psdca.solvers.bounded.moves.explicit import Explicit
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.reweighting import Reweight
from torch_psdca.solvers.bounded.solver import ParticleSDCA
from torch_psdca.solvers.bounded.transitions import POOL, REWEIGHT, TRAVEL
from torch_psdca.solvers.bounded.transport.phases import Pool, Travel
from torch_psdca.solvers.bounded.tuning import Tuning
from torch_psdca.solvers.solved import phases as solved
from torch_psdca.solvers.solved.solver import SolvedWeights


def build_solver(
    neuron: Kind,
    ranks: Ranks,
    seed: int | None,
    tuning: Tuning,
    sampler: Langevin | None = None,
    dual_update: str | DualUpdate = "newton",
    resample_every: int | None = None,
    particle_schedule: Callable[[int], float] | None = None,
) -> Solver:
    if sampler is not None and not isinstance(sampler, Langevin):
        raise TypeError(
            f"sampler must be None or come from torch_psdca.samplers, such as "
            f"ULA(step_size, steps), got {sampler!r}"
        )
    if not (particle_schedule is None or callable(particle_schedule)):
        raise TypeError("particle_schedule must be a function from the epoch to a particle count")
    update, own_seed = _dual_update(dual_update, resample_every), resolve_seed(seed)
    seed = ranks.on_first(lambda: own_seed)
    common: dict[str, Any] = {
        "ranks": ranks,
        "seed": seed,
        "schedule": particle_schedule,
        "tuning": tuning,
    }
    if neuron.has_output_weights:
        if sampler is not None or not isinstance(update, Newton):
            raise ValueError(
                f"sampler and dual_update cannot apply to {neuron!r}: its duals are solved exactly "
                "at every step, between moves of its own. The paper's algorithms need a bounded "
                'neuron, such as "tanh"'
            )
        own: dict[str, Phase] = {TRAVEL: solved.Travel(), POOL: solved.Pool()}
        return SolvedWeights(**common, phases=own, parts={}, rotates=neuron.closed_form)
    newton, tuned = isinstance(update, Newton), sampler is None
    chosen = sampler or Momentum(leapfrog_steps=tuning.leapfrog_steps)
    mover: Sampler = Explicit(chosen) if isinstance(chosen, Langevin) else chosen
    reweight = Reweight(mover, update, tuned or newton, newton and tuning.calibration)
    phases: dict[str, Phase] = {REWEIGHT: reweight}
    if tuned and newton and neuron.closed_form and tuning.transport:
        phases |= {TRAVEL: Travel(), POOL: Pool()}
    return ParticleSDCA(
        **common,
        phases=phases,
        parts={"sampler": chosen, "dual_update": update},
        rotates=tuned and neuron.closed_form,
        reweight=reweight,
        rescues=tuned,
    )


def _dual_update(choice: str | DualUpdate, resample_every: int | None) -> DualUpdate:
    if choice == "coordinate" or (choice == Coordinate() and resample_every is not None):
        return Coordinate(resample_every)
    update = Newton() if choice == "newton" else choice
    if not isinstance(update, (Newton, Coordinate)):
        raise ValueError(f'dual_update must be "newton" or "coordinate", got {choice!r}')
    if resample_every is not None:
        raise ValueError(
            'resample_every counts coordinate steps. It needs dual_update="coordinate"'
        )
    return update
