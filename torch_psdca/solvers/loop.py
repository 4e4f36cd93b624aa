"""The one loop. A fit, a path, a replay and the certificate's second run all go through it."""

from collections.abc import Callable

from torch_psdca.solvers.state import State


def run(
    advance: Callable[[State], State],
    state: State,
    stop: Callable[[State], bool] | None,
    most: int,
    observe: Callable[[State], None] = lambda state: None,
) -> State:
    """Take up to `most` epochs. `observe` sees each state that another epoch will follow."""
    for left in reversed(range(most)):
        state = advance(state)
        if (stop and stop(state)) or not left:
            break
        observe(state)
    return state
