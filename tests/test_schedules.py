"""What a learning-rate schedule may leave behind."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.tensorboard import SummaryWriter

from benchmarks.exact_relu import EXACT
from tests.support import WAVE, both_neurons, events, stepped

SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 15),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=15),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


def start(neuron):
    if neuron == "relu":
        return *EXACT["wave"].start(600), lambda model: EXACT["wave"].error(model) / 0.03
    return (model := WAVE.model()), WAVE.optimizer(model), lambda model: WAVE.error(model) / 0.01


@both_neurons
@pytest.mark.parametrize("name", SCHEDULES)
def test_fit_reaches_the_optimum_after_a_schedule_has_used_up_lr(neuron, name):
    (_, first, _), (model, optimizer, error) = start(neuron), start(neuron)
    schedule = SCHEDULES[name](first)
    for _ in range(15):
        first.step()
        schedule.step(*[1.0] * (name == "plateau"))
    optimizer.load_state_dict(first.state_dict())
    assert optimizer.fit(progress=False).converged
    assert error(model) < 1
    assert optimizer.param_groups[0]["lr"] < 0.05


@both_neurons
def test_an_lr_that_was_built_as_zero_does_not_converge_and_is_named(neuron):
    optimizer = EXACT["wave"].start(100, neuron=neuron, lr=0)[1]
    with pytest.warns(UserWarning, match="lr=0"):
        assert not optimizer.fit(max_epochs=12, progress=False).converged


@both_neurons
@pytest.mark.parametrize("lr", [-1e-12, torch.tensor(-1e-9), -1.0])
def test_whatever_lr_saves_also_loads(neuron, lr):
    (model, first, _), (_, second, _) = start(neuron), start(neuron)
    duals, first.param_groups[0]["lr"] = stepped(model, first, 2)[2], lr
    second.load_state_dict(first.state_dict())
    if lr == -1:
        with pytest.raises(ValueError, match="lr"):
            second.step()
    else:
        second.step()
    assert torch.equal(second.duals, duals)


@pytest.mark.parametrize(
    ("change", "repeated"), [({}, []), ({"lr": 2}, [4, 5]), ({"lambda2": 0.02}, [4, 5])]
)
def test_every_epoch_after_going_back_is_logged_unless_it_is_the_same(tmp_path, change, repeated):
    model, optimizer, _ = start("tanh")
    stepped(model, optimizer, 2)
    earlier = optimizer.state_dict()
    with SummaryWriter(tmp_path) as writer:
        for settings, epochs in (({}, 3), (change, 4)):
            optimizer.load_state_dict(earlier)
            optimizer.param_groups[0].update(settings)
            for _ in range(epochs):
                optimizer.step()
                optimizer.log(writer)
    steps = [event.step for event in events(tmp_path).Scalars("loss")]
    assert [step for step in (4, 5) if steps.count(step) == 2] == repeated
    assert set(steps) == {3, 4, 5, 6}
