import pickle
from dataclasses import FrozenInstanceError

import pytest
import torch

from tests.support import WAVE, assert_same_bits, build, fit_briefly, sample, snapshot, stepped
from torch_psdca.samplers import ULA
from torch_psdca.solvers.stopping import Drift


def test_the_result_covers_one_call_and_a_second_soon_stops():
    _, optimizer = build()
    first, second = optimizer.fit(progress=False), optimizer.fit(progress=False)
    assert first.converged
    assert second.converged
    assert second.epochs <= 5
    epochs = [record.epoch for record in first.history + second.history]
    assert epochs == list(range(1, first.epochs + second.epochs + 1))
    assert second.gap == second.history[-1].duality_gap == optimizer.duality_gap()


def test_the_result_and_its_records_are_frozen_and_pickle_whole():
    result = fit_briefly(build()[1], 2)
    record = result.history[-1]
    assert (record.phase, record.validation_loss) == ("reweight", None)
    assert pickle.loads(pickle.dumps(result)) == result
    for frozen, name in ((result, "converged"), (record, "phase")):
        with pytest.raises(FrozenInstanceError):
            setattr(frozen, name, None)


def test_tol_stops_at_the_first_gap_under_it():
    result = build()[1].fit(tol=5e-3, progress=False)
    assert result.converged
    assert [r.duality_gap < 5e-3 for r in result.history] == [False] * (result.epochs - 1) + [True]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_epochs": 2}, "Raise max_epochs"),
        ({"max_epochs": 60, "tol": 1e-12}, "Raise num_particles or tol"),
    ],
)
def test_an_unconverged_fit_says_what_to_raise(options, advice):
    with pytest.warns(UserWarning, match=advice):
        result = build()[1].fit(progress=False, **options)
    assert not result.converged
    assert result.epochs == options["max_epochs"]


def test_frozen_particles_do_not_pass_for_converged():
    optimizer = WAVE.optimizer(WAVE.model(300), sampler=ULA(1e-9, 1))
    with pytest.warns(UserWarning, match="barely move"):
        result = optimizer.fit(max_epochs=60, progress=False)
    assert result.gap < result.history[-1].gap_floor
    assert not result.converged


@pytest.mark.parametrize(
    ("speed", "renewal", "excess", "level"),
    [(0.01, 1, -1, True), (0.5, 1, -1, False), (0.01, 0.01, -1, False), (0.01, 1, 1, False)],
    ids=["calm", "drifting", "frozen", "over the floor"],
)
def test_level_takes_calm_renewed_windows_at_the_floor(speed, renewal, excess, level):
    drift, one = Drift.start(torch.zeros(1, 1)), torch.ones(1, 1)
    for epoch in range(30):
        drift = drift.after(speed * epoch * one, (speed * epoch * one) ** 2, 1)
        drift = drift.judged(
            shift=float(drift.movement(one).shift), noise=1.0, renewal=renewal, excess=excess
        )
    assert drift.has_plateaued == level


def test_the_history_and_the_bar_name_the_phase(capsys):
    history = build(sample(400), lambda1=1e-3, lambda2=1e-3)[1].fit().history
    assert (history[0].phase, history[-1].phase) == ("travel", "reweight")
    assert "reweight" in capsys.readouterr().err


def test_fit_and_step_take_the_same_path():
    history = fit_briefly(build()[1], 6).history
    _, optimizer = build()
    for record in history:
        optimizer.step()
        assert optimizer.duality_gap() == record.duality_gap


def test_option_b_returns_any_of_the_last_n_iterates_with_its_particles():
    options = {"sampler": ULA(0.02, 1), "dual_update": "coordinate", "resample_every": 1}
    chosen = []
    for seed in range(40):
        run, twin = (build(sample(4), particles=8, seed=seed, **options) for _ in range(2))
        iterates = [stepped(*twin, 1)[:3] for _ in range(10)]
        fit_briefly(run[1], 10, iterate="random")
        chosen.append([torch.equal(run[0].particles, i[0]) for i in iterates].index(True))
        assert_same_bits(snapshot(*run)[:3], iterates[chosen[-1]])
    assert set(chosen) == {6, 7, 8, 9}


def test_option_b_can_stop_inside_an_epoch():
    last, inside = (build(sampler=ULA(0.02, 1), dual_update="coordinate") for _ in range(2))
    before = stepped(*last, 4)[2]
    fit_briefly(last[1], 1)
    fit_briefly(inside[1], 5, iterate="random")
    assert torch.equal(inside[0].particles, last[0].particles)
    assert not torch.equal(inside[1].duals, last[1].duals)
    tilt = -inside[0].neuron(inside[0].particles, sample()[0]) @ (inside[1].duals - before) / 0.24
    torch.testing.assert_close(inside[0].log_weights, tilt.log_softmax(0))


@pytest.mark.parametrize("options", [{"max_epochs": 0}, {"tol": -1}, {"iterate": "best"}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build()[1].fit(**options)
