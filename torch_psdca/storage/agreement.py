"""Checks that the ranks of a new run were all given the same problem."""

from torch_psdca.storage.schema import identity
from torch_psdca.training.run import Run


def require_one_problem(run: Run) -> None:
    settings = {
        "the sampler's settings or resample_every": {
            name: vars(part) for name, part in run.solver.parts.items()
        },
        "dtype": run.model.particles.dtype,
        "memory_limit": run.budget.limit,
    }
    run.ranks.require_same(identity(run) | settings)
    # Its rotation is exchanged now, so that a loop may log on one rank alone.
    run.problem(1, 1)
