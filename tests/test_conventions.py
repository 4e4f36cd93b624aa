"""PyTorch's modes, hooks, and tools that copy or record a model."""

import copy
import warnings

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.support import (
    assert_same_bits,
    automatic,
    both_neurons,
    build,
    fit_briefly,
    sample,
    sine,
    snapshot,
    stepped,
)
from torch_psdca import MeanFieldNet


@pytest.mark.parametrize("start", [build, lambda: automatic(sine())], ids=["plain", "auto"])
def test_building_and_fitting_in_inference_mode_gives_the_same_result(start, tmp_path):
    def run(**options):
        model, optimizer = start()
        fit_briefly(optimizer, 6, **options)
        return [model(sample()[0]), optimizer.certify().gap, optimizer.compress(3)(sample()[0])]

    expected = run()
    with torch.inference_mode():
        assert_same_bits(run(checkpoint=tmp_path / "fit.pt"), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_buffers": True}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}],
    ids=["mean", "buffers", "ema"],
)
def test_an_average_of_the_particles_over_epochs_gets_a_warning(options):
    model, optimizer = build()
    averaged, x = AveragedModel(model, **options), sample()[0]
    for epoch in range(25):
        optimizer.step()
        averaged.update_parameters(model)
        if not epoch and not options:
            assert_same_bits(averaged(x), model(x))
    with pytest.warns(UserWarning, match="AveragedModel"):
        averaged(x)


OPTIONS = {
    "plain": StateDictOptions(),
    "full": StateDictOptions(full_state_dict=True, cpu_offload=True),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(
    ("way", "steps"), [("memory", 0), ("memory", 3), ("torch.save", 3), ("folder", 3)]
)
@pytest.mark.parametrize(
    "start", [build, lambda: automatic(sine(12), 1, 50, "relu")], ids=["plain", "auto"]
)
def test_a_distributed_checkpoint_is_a_round_trip(start, way, steps, options, tmp_path):
    def state(run):
        return dict(zip("mo", get_state_dict(*run, options=options), strict=True))

    first, second = start(), start()
    before, saved = stepped(*first, steps), state(first)
    assert_same_bits(snapshot(*first), before)
    if way == "torch.save":
        torch.save(saved, tmp_path / "run.pt")
        saved = torch.load(tmp_path / "run.pt")
    if way == "folder":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := state(second), checkpoint_id=tmp_path)
    parts = {"model_state_dict": saved["m"], "optim_state_dict": saved["o"]}
    set_state_dict(*second, **parts, options=options)
    assert_same_bits(stepped(*second), stepped(*first))


@both_neurons
def test_a_grad_scaler_lets_the_first_step_come(neuron):
    x, y = sine()
    (model, optimizer), scaler = automatic((1e5 * x, y), neuron=neuron), torch.amp.GradScaler("cpu")
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (model(1e5 * x)[:, 0] - y).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss < 0.05 * y.var()


def test_a_trained_model_goes_on_under_accelerate():
    from accelerate import Accelerator

    model, optimizer = build()
    optimizer.step()
    direct = build(model=copy.deepcopy(model))
    own = build(model=model)
    _, wrapped = Accelerator(cpu=True).prepare(*own)
    wrapped.step()
    assert_same_bits(snapshot(*own), stepped(*direct, 1))


def test_a_traced_model_takes_more_rows_than_it_was_traced_on():
    model, x = MeanFieldNet(3, num_particles=2000), sample(20_000)[0]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.testing.assert_close(torch.jit.trace(model, x[:9000])(x), model(x))


def test_step_hooks_run_around_every_epoch_of_fit():
    (_, optimizer), calls = build(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    fit_briefly(optimizer, 3)
    assert calls == ["before", "after"] * 3


def test_state_dict_hooks_see_the_run_and_can_migrate_it():
    first, second = build(), build()
    stepped(*first)

    def packed(_, state):
        return {"packed": state, "version": state["psdca"]["version"]}

    first[1].register_state_dict_post_hook(packed)
    second[1].register_load_state_dict_pre_hook(lambda _, state: state["packed"])
    seen = []
    second[1].register_load_state_dict_post_hook(lambda own: seen.append(own.duals))
    second[1].load_state_dict(first[1].state_dict())
    assert_same_bits(seen, [first[1].duals])
    assert_same_bits(stepped(*second), stepped(*first))
