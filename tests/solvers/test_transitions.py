import pytest

from torch_psdca.solvers.bounded.transitions import Event, Phase, next_phase

# For each event, what follows start, travel, pool and reweight: if stiff, and if not.
FOLLOWS = {
    Event.EPOCH: ("stpr", "stpr"),
    Event.HELD: ("rrrr", "rrrr"),
    Event.DIRECT_START: ("ttpr", "rtpr"),
    Event.UPSET: ("tttt", "tttr"),
    Event.RESCUE: ("sttr", "sttr"),
    Event.STRETCH_ENDED: ("sppr", "srrr"),
    Event.WARM: ("pppp", "pppp"),
    Event.DIRECT_WARM: ("pppp", "rrrr"),
    Event.NEW_INPUTS: ("pppp", "pppp"),
}


@pytest.mark.parametrize("event", Event)
def test_every_transition(event):
    for stiff, expected in zip((True, False), FOLLOWS[event], strict=True):
        assert "".join(next_phase(p, event, stiff.__bool__)[0] for p in Phase) == expected


def test_an_ordinary_epoch_does_not_measure_the_stiffness():
    assert [next_phase(phase, Event.EPOCH, pytest.fail) for phase in Phase] == list(Phase)
