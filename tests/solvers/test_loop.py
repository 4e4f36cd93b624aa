import pytest

from torch_psdca.solvers import loop
from torch_psdca.solvers.stopping import Stop


@pytest.mark.parametrize(
    ("most", "expected", "observed"),
    [(0, (0, Stop.EPOCHS), []), (2, (2, Stop.EPOCHS), [1]), (3, (3, Stop.STEADY), [1, 2])],
)
def test_it_says_why_it_stopped_and_shows_all_states_but_the_last(most, expected, observed):
    seen = []
    outcome = loop.run(
        lambda count: count + 1,
        0,
        most_epochs=most,
        stop=lambda count: Stop.STEADY if count == 3 else None,
        observe=seen.append,
    )
    assert (outcome, seen) == (expected, observed)
