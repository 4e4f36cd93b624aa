"""Which phase follows which. Every transition of every solver is in this table."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

START, TRAVEL, POOL, REWEIGHT = "start", "travel", "pool", "reweight"
ANY = (START, TRAVEL, POOL, REWEIGHT)


class Event(Enum):
    EPOCH = "an epoch follows another"
    HELD = "the step names rows, or the particles may not travel"
    JUDGED = "the phase has ended a stretch"
    DIRECT_START = "the run starts, and travel would not pay"
    UPSET = "the run starts, λ has changed, or it is no longer held"
    RESCUE = "particles were born in a lost mode"
    WARM = "the run adopts a model's particles"
    NEW_INPUTS = "the backbone has changed"


class Transition(NamedTuple):
    """A `stiff` problem has too few particles to be re-weighted."""

    event: Event
    after: tuple[str, ...]
    stiff: str
    otherwise: str


TRANSITIONS = (
    Transition(Event.HELD, ANY, REWEIGHT, REWEIGHT),
    Transition(Event.DIRECT_START, (START,), TRAVEL, REWEIGHT),
    Transition(Event.UPSET, (START, TRAVEL, POOL), TRAVEL, TRAVEL),
    Transition(Event.UPSET, (REWEIGHT,), TRAVEL, REWEIGHT),
    Transition(Event.RESCUE, (TRAVEL, POOL), TRAVEL, TRAVEL),
    Transition(Event.JUDGED, (TRAVEL, POOL), POOL, REWEIGHT),
    Transition(Event.WARM, ANY, POOL, REWEIGHT),
    Transition(Event.NEW_INPUTS, ANY, POOL, POOL),
)


def next_phase(phase: str, event: Event, is_stiff: Callable[[], bool]) -> str:
    """`is_stiff` takes work, so it is called only where the answer matters."""
    for row in TRANSITIONS:
        if row.event is event and phase in row.after:
            return row.stiff if row.stiff == row.otherwise or is_stiff() else row.otherwise
    return phase
