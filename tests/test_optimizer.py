"""PSDCA as a `torch.optim.Optimizer`."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from tests.support import (
    METHODS,
    SIDES,
    WAVE,
    Cosine,
    assert_same_bits,
    build,
    fit_briefly,
    sample,
    seeded,
    snapshot,
    stepped,
)
from torch_psdca import MeanFieldNet

X, Y = sample()


def test_gradients_are_ignored():
    model, optimizer = build()
    for _ in range(4):
        optimizer.zero_grad()
        (1e6 * model(X)).sum().backward()
        optimizer.step()
    assert_same_bits(snapshot(model, optimizer), stepped(*build()))


def test_a_graph_from_before_a_step_is_known_to_be_stale():
    model, optimizer = build()
    output = model(X.clone().requires_grad_()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        output.backward()


def test_the_closure_runs_once_with_gradients():
    (_, optimizer), calls = build(), []
    with torch.no_grad():
        assert optimizer.step(lambda: calls.append(torch.is_grad_enabled()) or 7) == 7
    assert calls == [True]


@pytest.mark.parametrize("method", METHODS)
def test_a_scheduler_can_stop_the_duals(method):
    model, optimizer = build(**METHODS[method])
    assert optimizer.param_groups[0]["lr"] == 1
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0)
    duals = stepped(model, optimizer, 1)[2]
    scheduler.step()
    stepped(model, optimizer, 3)
    assert duals.any()
    assert torch.equal(optimizer.duals, duals)


@pytest.mark.parametrize(
    "change",
    [
        {"lambda1": 2e-3},
        {"lambda2": 0.1},
        {"lambda1": 1e-3, "lambda2": 1e-3},
        {"lambda1": 0.1, "lambda2": 0.3},
    ],
)
def test_new_lambdas_continue_to_the_new_optimum(change):
    # At λ2 = 0.3 the weights cancel little noise, and 4,096 particles have 0.01 of it.
    model, changed = WAVE.model(16384), replace(WAVE, **change)
    optimizer = WAVE.optimizer(model)
    optimizer.fit(progress=False)
    assert changed.error(model) > 0.02
    optimizer.param_groups[0].update(change)
    result = optimizer.fit(progress=False)
    assert result.converged
    assert result.history[0].active_particles == 16384
    assert changed.error(model) < 0.01


def test_a_bad_lambda_in_param_groups_is_refused():
    _, optimizer = build()
    optimizer.param_groups[0]["lambda2"] = 0
    with pytest.raises(ValueError, match="lambda2"):
        optimizer.step()


def test_other_parameters_need_a_second_optimizer():
    model, optimizer = build()
    with pytest.raises(ValueError, match="second optimizer"):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))]})
    with pytest.raises(TypeError, match="MeanFieldNet itself"):
        build(model=model.parameters())


def test_the_model_may_change_dtype_later():
    model = WAVE.model()
    optimizer = WAVE.optimizer(model)
    stepped(model, optimizer)
    model.double()
    optimizer.fit(progress=False)
    assert optimizer.duals.dtype == torch.float64
    assert WAVE.error(model) < 0.01
    model.half()
    for use in (optimizer.step, lambda: WAVE.optimizer(model)):
        with pytest.raises(ValueError, match="float32 or float64"):
            use()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode, method):
    model, outside = MeanFieldNet(3, num_particles=200), build(**METHODS[method])
    with mode():
        inside = build(sample(), model=model, **METHODS[method])
        assert inside[1].duality_gap() == outside[1].duality_gap()
        stepped(*inside, 3)
    assert_same_bits(stepped(*inside, 1), stepped(*outside, 4))


def test_autocast_keeps_no_stale_particles():
    class Linear:
        def num_parameters(self, in_features, out_features):
            return in_features

        def __call__(self, particles, inputs):
            return torch.nn.functional.linear(particles, inputs).tanh()

    model, optimizer = build(model=MeanFieldNet(3, neuron=Linear()))
    with torch.autocast("cpu"):
        model(X)
        optimizer.step()
        inside = model(X)
    with torch.autocast("cpu"):
        assert torch.equal(inside, model(X))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("neuron", ["tanh", "gated", Cosine()], ids=["tanh", "gated", "own"])
def test_no_tensor_lands_on_the_default_device(method, neuron):
    def train(device):
        model = MeanFieldNet(30, num_particles=200, neuron=neuron)
        x, y = sample(width=30)
        _, optimizer = build((x, y.sign()), model=model, loss="logistic", **METHODS[method])
        with torch.device(device):
            gap = optimizer.duality_gap()
            stepped(model, optimizer, 10)
            optimizer.step(indices=[1, 2, 2])
            fit_briefly(optimizer, 2, iterate="random")
        return gap, snapshot(model, optimizer)

    assert_same_bits(train("meta"), train("cpu"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_on_alone_and_identically(clone, tmp_path):
    run = build()
    torch.optim.lr_scheduler.StepLR(run[1], 100)
    stepped(*run)
    with SummaryWriter(tmp_path) as writer:
        run[1].log(writer)
    twin = clone(run)
    assert_same_bits(stepped(*twin), stepped(*run))


def test_a_compiled_model_trains():
    model = MeanFieldNet(3, num_particles=200)
    compiled, optimizer = build(model=torch.compile(model, backend="eager"))
    compiled(X)
    assert_same_bits(stepped(model, optimizer), stepped(*build()))
    torch.testing.assert_close(compiled(X), model(X))


@pytest.mark.parametrize("trainer", ["psdca", "sgd"])
def test_a_trained_model_is_untouched_until_a_first_step_that_starts_afresh(trainer):
    model, optimizer = build()
    model(X).sum().backward()
    (optimizer if trainer == "psdca" else torch.optim.SGD(model.parameters(), 1)).step()
    before = copy.deepcopy(model.state_dict())
    _, fresh = build(model=model, warm_start=False)
    fresh.duality_gap()
    assert_same_bits(model.state_dict(), before)
    fresh.step()
    assert_same_bits(snapshot(model, fresh), stepped(*build(), 1))


def test_a_seed_fixes_the_run_whatever_else_happens(tmp_path):
    model, optimizer = build()
    with SummaryWriter(tmp_path) as writer:
        for _ in range(4):
            torch.rand(5)
            before = torch.get_rng_state()
            optimizer.log(writer)
            optimizer.step()
            assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(snapshot(model, optimizer), stepped(*build()))
    assert not torch.equal(model.particles, stepped(*build(seed=1))[0])


def test_without_a_seed_the_global_generator_gives_one():
    def train(seed):
        torch.manual_seed(seed)
        return stepped(*build(seed=None))[0]

    assert torch.equal(train(1), train(1))
    assert not torch.equal(train(1), train(2))


@pytest.mark.parametrize("method", METHODS)
def test_indices_update_the_named_rows_only(method):
    _, optimizer = build(**METHODS[method])
    for rows in ([5, 2, 5], [], [23], list(range(3, 24))):
        before = optimizer.duals
        optimizer.step(indices=torch.tensor(rows, dtype=torch.long))
        assert (optimizer.duals != before).nonzero().flatten().tolist() == sorted(set(rows))


@pytest.mark.parametrize("method", ["tuned", "mala"])
@pytest.mark.parametrize("small", [WAVE, SIDES], ids=["squared", "logistic"])
def test_a_loop_over_indices_reaches_the_optimum_for_the_same_work(small, method):
    model, generator = small.model(), seeded()
    options = METHODS[method] | {"particle_schedule": lambda _: 4096}
    optimizer, whole = (small.optimizer(m, **options) for m in (model, small.model()))
    for _ in range(100):
        whole.step()
        for rows in torch.randperm(len(small.x), generator=generator).split(4):
            optimizer.step(indices=rows)
    # The searches for a lost mode fall due at other epochs, and are all that may differ.
    searches = 0.01 if method == "tuned" else 0
    assert optimizer.gradient_evaluations == pytest.approx(whole.gradient_evaluations, rel=searches)
    assert small.error(model) < 0.01
