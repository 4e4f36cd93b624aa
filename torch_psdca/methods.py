"""Turns the optimizer's arguments into a solver: the tuned path, Algorithm 2, or a mix."""

from collections.abc import Callable

from torch_psdca import population
from torch_psdca.duals import Coordinate, Newton
from torch_psdca.duals.base import DualUpdate
from torch_psdca.lookout import Lookout, Rescuer
from torch_psdca.randomness import resolve_seed
from torch_psdca.samplers.base import Sampler
from torch_psdca.samplers.momentum import Momentum
from torch_psdca.solver import DescendingSolver, Solver


def build_solver(
    num_particles: int,
    seed: int | None,
    sampler: Sampler | None,
    dual_update: str | DualUpdate,
    resample_every: int | None,
    particle_schedule: Callable[[int], float] | None,
) -> Solver:
    if sampler is not None and not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be None or come from torch_psdca.samplers, such as "
            f"ULA(step_size, steps), got {sampler!r}"
        )
    update = _dual_update(dual_update, resample_every)
    schedule: population.Schedule
    if particle_schedule is None:
        schedule = population.Ramp() if sampler is None else population.AllParticles()
    elif callable(particle_schedule):
        schedule = population.UserSchedule(particle_schedule)
    else:
        raise TypeError("particle_schedule must be a function from the epoch to a particle count")
    algorithm_2 = sampler is not None and isinstance(update, Coordinate)
    selection = population.drop_weights if algorithm_2 else population.select_when_uneven
    seed = resolve_seed(seed)
    lookout = Rescuer(num_particles) if sampler is None else Lookout(num_particles)
    solver = DescendingSolver if sampler is None and isinstance(update, Newton) else Solver
    return solver(num_particles, seed, sampler or Momentum(), update, schedule, selection, lookout)


def _dual_update(choice: str | DualUpdate, resample_every: int | None) -> DualUpdate:
    if choice == "coordinate" or (choice == Coordinate() and resample_every is not None):
        return Coordinate(resample_every)
    update = Newton() if choice == "newton" else choice
    if not isinstance(update, DualUpdate):
        raise ValueError(f'dual_update must be "newton" or "coordinate", got {choice!r}')
    if resample_every is not None:
        raise ValueError(
            'resample_every counts coordinate steps. It needs dual_update="coordinate"'
        )
    return update
