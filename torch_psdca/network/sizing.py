"""How many particles a model for some rows should have, and how many of them should move."""

import math

from torch_psdca.core.sizes import Proportional

# The moving particles, by √(rows × outputs). More fit finer detail with less bias, at a cost that
# grows with their square.
MOVING = Proportional(5.5, least=256, most=768)
MOST_SNAPSHOTS = 4  # Of the moving particles, in one model.


def default_particles(rows: int, outputs: int) -> int:
    return MOST_SNAPSHOTS * _enough_moving(rows, outputs)


def snapshots(particles: int, rows: int, outputs: int, is_automatic: bool) -> int:
    """Into how many the model's particles divide. A user's settings may need twice as many each."""
    enough = _enough_moving(rows, outputs) * (1 if is_automatic else 2)
    return min(max(round(particles / enough), 1), MOST_SNAPSHOTS)


def _enough_moving(rows: int, outputs: int) -> int:
    return math.ceil(MOVING.of(math.sqrt(rows * outputs)))
