"""Counts the operations that a GPU would launch, and those that would make the host wait."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks import large_problems
from tests.batches import runs
from tests.support import WAVE, build, fit_briefly, sample, seeded, tuned
from torch_psdca import MeanFieldNet
from torch_psdca.samplers import MALA, SAGALD, SGLD, SVRGLD, ULA
from torch_psdca.solvers.bounded.moves.explicit import Explicit
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import Potential
from torch_psdca.solvers.solved.batches.schedule import Schedule

READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose"}
READS |= {"__bool__", "__float__", "__int__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "repeat_interleave", "multinomial"}
UPLOADS = {"tensor", "as_tensor", "new_tensor"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = self.calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else (index,)
        masked = any(torch.is_tensor(p) and (p.dtype == torch.bool or not p.ndim) for p in parts)
        self.calls += name != "__get__"
        self.count += masked or name in READS | SIZED_BY_VALUES | UPLOADS
        return function(*args, **kwargs or {})


def test_the_count_sees_each_kind():
    x = torch.ones(3)
    with Waits() as waits:
        float(x[0]), bool(x.sum() > 0), x.tolist(), x[x > 0], x.unique(), x.new_tensor(2), x + 1
    assert waits.count == 6


@pytest.mark.parametrize(
    "sampler",
    [
        Momentum(),
        *(Explicit(kind(0.01, 3)) for kind in (ULA, MALA)),
        *(Explicit(kind(0.01, 3, 2)) for kind in (SGLD, SVRGLD, SAGALD)),
    ],
)
def test_a_move_never_waits(sampler):
    potential = Potential(WAVE.problem, WAVE.duals)
    cloud = potential.draw_prior(100, seeded())
    with Waits() as waits:
        sampler.move(potential, cloud, sampler.step_size, seeded())
    assert waits.count == 0


def test_more_steps_on_mini_batches_wait_no_more():
    counts = []
    for steps in (6, 12):
        model = MeanFieldNet(3, num_particles=32, neuron="relu", scale="auto")
        kind = tuned(batches=Schedule(first_steps=steps))
        optimizer = kind(model, (runs.X, runs.Y), loss="squared", seed=0)
        optimizer.step()
        with Waits() as waits:
            optimizer.step()
        counts.append((waits.count, waits.calls))
    (few_waits, few_calls), (more_waits, more_calls) = counts
    assert more_calls > few_calls
    assert more_waits == few_waits


def by_epoch(optimizer, epochs):
    """The waits and the calls in each whole epoch of one `fit`."""
    totals = []
    with Waits() as waits:
        optimizer.register_step_pre_hook(lambda *_: totals.append((waits.count, waits.calls)))
        fit_briefly(optimizer, epochs, tol=0)
    return torch.tensor(totals).diff(dim=0).T


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("plenty", [0.01, math.inf], ids=["re-weighted", "pooled"])
def test_an_ordinary_epoch_of_fit_waits_three_times_at_most(loss, plenty):
    """An epoch is ordinary if it builds no metric, changes no phase and makes no search."""
    problem = large_problems.sign()
    problem = replace(problem, x=problem.x[:300], y=problem.y[:300].sign(), loss=loss)
    optimizer, states = problem.optimizer(problem.model(400), kind=tuned(plenty=plenty)), []
    optimizer.register_step_pre_hook(lambda *_: states.append(optimizer._run.state))
    waits, calls = by_epoch(optimizer, 26)

    def mark(state):
        motion = getattr(state.phase_state, "motion", None)
        return state.phase, state.verdict.clear_until, motion and id(motion.metric)

    ordinary = torch.tensor(
        [mark(a) == mark(b) and not a.info.ends_stretch for a, b in pairwise(states)]
    )
    assert ordinary.sum() >= 8
    assert 2 <= waits[ordinary].max() <= 3
    assert calls[ordinary].median() < 1200


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_so_does_an_epoch_of_coordinate_updates(loss):
    x, y = sample(200)
    _, optimizer = build((x, y.sign()), loss=loss, sampler=ULA(0.01, 2), dual_update="coordinate")
    waits, _ = by_epoch(optimizer, 6)
    assert waits[1:].max() <= 3


@pytest.mark.parametrize("loss", ["squared", "cross_entropy"])
def test_and_one_of_solved_output_weights(loss):
    x, model = sample(200)[0], MeanFieldNet(3, 3, num_particles=100, neuron="relu", scale=5.0)
    waits, _ = by_epoch(build((x, x.softmax(1)), model=model, loss=loss)[1], 8)
    assert 1 <= waits[1:].max() <= 3
