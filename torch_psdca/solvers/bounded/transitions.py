"""Which phase follows which. Every transition of this family's solver is in the table."""

from collections.abc import Callable, Collection
from enum import Enum, StrEnum
from typing import NamedTuple


class Phase(StrEnum):
    START = "start"
    TRAVEL = "travel"
    POOL = "pool"
    REWEIGHT = "reweight"


class Event(Enum):
    EPOCH = "an epoch follows another"
    HELD = "the step names rows, or the particles may not travel"
    STRETCH_ENDED = "the phase has come to a point where another may take over"
    DIRECT_START = "the run starts, and travel would not pay"
    UPSET = "the run starts, λ has changed, it is no longer held, or a warm start is far off"
    RESCUE = "particles were born in a lost mode"
    WARM = "the run adopts a model's particles"
    DIRECT_WARM = "it does so, and travel would not pay"
    NEW_INPUTS = "the backbone has changed"


class Transition(NamedTuple):
    """A problem is stiff if it has too few particles to be re-weighted."""

    event: Event
    after: Collection[Phase]
    if_stiff: Phase
    otherwise: Phase


TRANSITIONS = (
    Transition(Event.HELD, set(Phase), Phase.REWEIGHT, Phase.REWEIGHT),
    Transition(Event.DIRECT_START, {Phase.START}, Phase.TRAVEL, Phase.REWEIGHT),
    Transition(Event.UPSET, {Phase.START, Phase.TRAVEL, Phase.POOL}, Phase.TRAVEL, Phase.TRAVEL),
    Transition(Event.UPSET, {Phase.REWEIGHT}, Phase.TRAVEL, Phase.REWEIGHT),
    Transition(Event.RESCUE, {Phase.TRAVEL, Phase.POOL}, Phase.TRAVEL, Phase.TRAVEL),
    Transition(Event.STRETCH_ENDED, {Phase.TRAVEL, Phase.POOL}, Phase.POOL, Phase.REWEIGHT),
    Transition(Event.WARM, set(Phase), Phase.POOL, Phase.POOL),
    Transition(Event.DIRECT_WARM, set(Phase), Phase.POOL, Phase.REWEIGHT),
    Transition(Event.NEW_INPUTS, set(Phase), Phase.POOL, Phase.POOL),
)


def next_phase(phase: Phase, event: Event, is_stiff: Callable[[], bool]) -> Phase:
    """`is_stiff` takes work, so it is called only where the answer matters."""
    for row in TRANSITIONS:
        if row.event is event and phase in row.after:
            if row.if_stiff is row.otherwise or is_stiff():
                return row.if_stiff
            return row.otherwise
    return phase
