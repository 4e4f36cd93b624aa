"""How many particles a model for some rows should have, and how many of them should move."""

import math

from torch_psdca.core.sizes import Proportional

# The moving particles, by √(rows × outputs). More fit finer detail with less bias, at a cost that
# grows with their square.
MOVING = Proportional(5.5, least=256, most=768)
MOST_SNAPSHOTS = 4  # Of the moving particles, in one model.
MOST_OUTPUTS = 10_000  # Every step solves for each, and so many take minutes on a few hundred rows.


def require_few_outputs(outputs: int) -> None:
    if outputs > MOST_OUTPUTS:
        raise ValueError(
            f"{outputs:,} outputs are more than the {MOST_OUTPUTS:,} that can be trained. If y "
            "holds numbers or identifiers, they are no classes. Otherwise split it among models"
        )


def default_particles(rows: int, outputs: int) -> int:
    return MOST_SNAPSHOTS * _enough_moving(rows, outputs)


def snapshots(particles: int, rows: int, outputs: int, is_automatic: bool) -> int:
    """Into how many the model's particles divide. A user's settings may need twice as many each."""
    enough = _enough_moving(rows, outputs) * (1 if is_automatic else 2)
    return min(max(round(particles / enough), 1), MOST_SNAPSHOTS)


def _enough_moving(rows: int, outputs: int) -> int:
    return math.ceil(MOVING.of(math.sqrt(rows * outputs)))
