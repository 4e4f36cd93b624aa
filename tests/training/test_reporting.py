import io
import sys
from itertools import count

import pytest
import tqdm
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from tests.support import assert_same_bits, build, events, fit_briefly, sample, snapshot
from torch_psdca import MeanFieldNet

TAGS = (
    "duality_gap",
    "gap_floor",
    "loss",
    "dual_rise",
    "effective_sample_size",
    "active_particles",
    "acceptance_rate",
    "gradient_evaluations",
)


def curves(folder):
    log = events(folder)
    return {tag: [(e.step, e.value) for e in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def test_fit_logs_its_history(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        history = fit_briefly(build()[1], 5, writer=writer).history
    assert curves(tmp_path) == {
        tag: [(record.epoch, pytest.approx(getattr(record, tag))) for record in history]
        for tag in TAGS
    }
    weights, duals = (events(tmp_path).Histograms(tag) for tag in ("weights", "duals"))
    assert weights[-1].histogram_value.sum == pytest.approx(1)
    assert [event.histogram_value.num for event in duals] == [24] * 5


def test_an_own_loop_logs_the_same_even_after_every_batch(tmp_path):
    with SummaryWriter(tmp_path / "fit") as writer:
        fit_briefly(build()[1], 6, writer=writer)
    x, y = sample()
    model, optimizer = build(DataLoader(TensorDataset(x, y), 8))
    with SummaryWriter(tmp_path / "loop") as writer:
        for _ in range(15):
            optimizer.step()
            optimizer.log(writer)
    # The last entry of a fit follows its last re-weighting, which a loop does not have.
    before_the_last = {tag: curve[:-1] for tag, curve in curves(tmp_path / "fit").items()}
    assert curves(tmp_path / "loop") == before_the_last
    loss = (model(x)[:, 0] - y).square().mean().item() / 2
    assert before_the_last["loss"][-1][1] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("scale", [1.0, 30.0], ids=["re-weighted", "stiff"])
def test_the_last_record_is_of_the_model_that_fit_returns(scale, tmp_path):
    (x, y), (x_test, y_test) = sample(200), sample(50, seed=1)
    plain, watched = (
        build((x, y), model=MeanFieldNet(3, num_particles=100, scale=scale)) for _ in "ab"
    )
    plain[1].fit(progress=False)
    with SummaryWriter(tmp_path) as writer:
        last = (
            watched[1].fit(progress=False, writer=writer, validation=(x_test, y_test)).history[-1]
        )
    assert_same_bits(snapshot(*watched), snapshot(*plain))
    for tag, rows, targets in (("loss", x, y), ("validation_loss", x_test, y_test)):
        loss = (watched[0](rows)[:, 0] - targets).square().mean().item() / 2
        assert getattr(last, tag) == pytest.approx(loss, rel=1e-3)
        assert curves(tmp_path)[tag][-1] == (last.epoch, pytest.approx(loss, rel=1e-3))
    assert "validation_accuracy" not in curves(tmp_path)


@pytest.mark.parametrize(("loss", "outputs"), [("logistic", 1), ("cross_entropy", 3)])
def test_held_out_labels_get_an_accuracy(loss, outputs, tmp_path):
    x = sample(120)[0]
    labels = x.argmax(1) if outputs > 1 else x[:, 0] > 0.3
    model = MeanFieldNet(3, outputs, num_particles=100, scale="auto")
    _, optimizer = build((x[:40], labels[:40]), model=model, loss=loss)
    with SummaryWriter(tmp_path) as writer:
        fit_briefly(optimizer, 3, writer=writer, validation=TensorDataset(x[40:], labels[40:]))
    guesses = model(x[40:]).argmax(1) if outputs > 1 else model(x[40:])[:, 0] > 0
    accuracy = (guesses == labels[40:]).double().mean().item()
    assert curves(tmp_path)["validation_accuracy"][-1] == (3, pytest.approx(accuracy))


def test_the_users_own_curves_hide_no_epoch_of_a_resumed_run(tmp_path):
    for call in range(2):
        with SummaryWriter(tmp_path, filename_suffix=f".{call}") as writer:
            fit_briefly(build()[1], 3, writer=writer, checkpoint=tmp_path / "fit.pt")
            writer.add_scalar("loss", 1.0, 500)
    assert [step for step, _ in curves(tmp_path)["loss"] if step < 500] == [1, 2, 3, 4, 5, 6]
    assert [step for step, _ in curves(tmp_path)["duality_gap"]] == [1, 2, 3, 4, 5, 6]


def test_logging_before_the_first_step_gives_the_prior(tmp_path):
    _, optimizer = build()
    with SummaryWriter(tmp_path) as writer:
        optimizer.log(writer)
    assert curves(tmp_path)["duality_gap"] == [(0, pytest.approx(optimizer.duality_gap()))]


def test_a_loop_resumed_from_an_older_state_repeats_no_step(tmp_path):
    saved = build()[1].state_dict()
    for epochs in (5, 6):
        _, optimizer = build()
        optimizer.load_state_dict(saved)
        with SummaryWriter(tmp_path, filename_suffix=f".{epochs}") as writer:
            for epoch in range(epochs):
                optimizer.step()
                optimizer.log(writer)
                saved = optimizer.state_dict() if epoch == 1 else saved
    assert [step for step, _ in curves(tmp_path)["duality_gap"]] == list(range(1, 9))


@pytest.mark.parametrize("progress", [True, False])
def test_the_bar_shows_the_gap(progress, capsys):
    build()[1].fit(progress=progress)
    assert ("gap=" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("logged", [0, 3, 8])
def test_a_fit_stopped_inside_its_first_log_entry_resumes_as_one_curve(tmp_path, logged):
    path, calls = tmp_path / "run.pt", count()
    with SummaryWriter(tmp_path / "whole") as writer:
        fit_briefly(build()[1], 4, writer=writer)
    with SummaryWriter(tmp_path / "parts", filename_suffix=".1") as writer:
        add = writer.add_scalar

        def add_until_stopped(*entry):
            if next(calls) == logged:
                raise KeyboardInterrupt
            add(*entry)

        writer.add_scalar = add_until_stopped
        with pytest.raises(KeyboardInterrupt):
            fit_briefly(build()[1], 4, writer=writer, checkpoint=path)
    with SummaryWriter(tmp_path / "parts", filename_suffix=".2") as writer:
        fit_briefly(build()[1], 4, writer=writer, checkpoint=path)
    assert curves(tmp_path / "parts") == curves(tmp_path / "whole")


@pytest.mark.parametrize(("terminal", "lines"), [(False, 2), (True, 12)])
def test_only_a_terminal_gets_every_update_of_the_bar(terminal, lines, monkeypatch):
    stream, ticks = io.StringIO(), count()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", lambda: 100 * next(ticks))
    fit_briefly(build()[1], 10, progress=True, tol=0)
    assert stream.getvalue().count("PSDCA:") == lines
