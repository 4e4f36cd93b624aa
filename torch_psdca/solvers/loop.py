"""The one loop. A fit, a path, a replay and the certificate's second run all go through it."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop

S = TypeVar("S", bound=State)


class Outcome(NamedTuple, Generic[S]):
    state: S
    reason: Stop


def run(
    advance: Callable[[S], S],
    state: S,
    *,
    most_epochs: int,
    stop: Callable[[S], Stop | None] = lambda state: None,
    observe: Callable[[S], None] = lambda state: None,
) -> Outcome[S]:
    """Advance until `stop` gives a reason. `observe` sees each state that another will follow."""
    for epoch in range(1, most_epochs + 1):
        state = advance(state)
        reason = stop(state)
        if reason is not None:
            return Outcome(state, reason)
        if epoch < most_epochs:
            observe(state)
    return Outcome(state, Stop.EPOCHS)
