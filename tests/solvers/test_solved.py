"""Solved output weights, against quadrature, autograd and closed forms."""

import io
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.exact_relu import EXACT
from benchmarks.solved.uses import Convolution, Radial
from tests.support import (
    Cosine,
    assert_same_bits,
    automatic,
    fit_briefly,
    fitted,
    gaussian,
    rms,
    sine,
    snapshot,
    stepped,
    tuned,
)
from torch_psdca import PSDCA, MeanFieldNet, Readout, baselines, objectives
from torch_psdca.samplers import ULA
from torch_psdca.solvers.solved import dynamics
from torch_psdca.solvers.solved.ridge import Ridge

WAVE, (X, Y), (NEW, TRUTH) = EXACT["wave"], sine(150), sine(300, seed=1)
CLASSES = torch.bucketize(Y, torch.tensor([-0.4, 0.4]))
LOSSES = {
    "squared": ("squared", X[:, :2].sin(), 2),
    "huber": ("huber", 3 * Y, 1),
    "logistic": ("logistic", Y > 0, 1),
    "hinge": ("smoothed_hinge", Y > 0, 1),
    "classes": (nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3])), CLASSES, 3),
    "poisson": (nn.PoissonNLLLoss(), Y.exp().round(), 1),
    "coupled function": (lambda f, y: (1 + (f - y).square().sum(1)).sqrt(), X[:, :2], 2),
}


class OwnReLU(Cosine):
    def __call__(self, particles, inputs):
        return (particles[:, :-1] @ inputs.T + particles[:, -1:]).relu()


def start(loss="squared", y=Y, outputs=1, neuron="relu", dtype=None, **options):
    model = MeanFieldNet(3, outputs, num_particles=100, neuron=neuron, scale=5.0, dtype=dtype)
    return model, PSDCA(model, (X, y), loss=loss, lambda1=2e-3, lambda2=4e-3, seed=0, **options)


@pytest.mark.parametrize(
    ("name", "neuron"), [*((name, "relu") for name in EXACT), ("wave", Readout(OwnReLU()))], ids=str
)
def test_a_fit_reaches_the_exact_optimum_and_its_certificate_covers_it(name, neuron):
    model, optimizer = EXACT[name].start(neuron=neuron)
    assert optimizer.fit(progress=False).converged
    # The optimum for these labels has so heavy a tail that a few particles carry much of it.
    assert EXACT[name].error(model) < (0.1 if name == "labels" else 0.03)
    if name == "wave":  # The others' second runs are long. The benchmark has them.
        before, bound = snapshot(model, optimizer), optimizer.certify().prediction_error
        assert WAVE.distance(model) < bound < 0.1 * rms(WAVE.predictions)
        assert_same_bits(snapshot(model, optimizer), before)


@pytest.mark.parametrize(("epochs", "pace"), [(0, 1), (1, 1), (30, 2.5)])
def test_the_certificate_covers_an_early_run_and_one_whose_steps_are_too_long(epochs, pace):
    model, optimizer = WAVE.start(400, kind=tuned(pace=pace))
    stepped(model, optimizer, epochs)
    truth = WAVE.distance(model) if epochs else rms(WAVE.predictions)
    assert truth < optimizer.certify().prediction_error < 10 * truth


@pytest.mark.parametrize("name", LOSSES)
def test_output_weights_and_forces_are_those_of_the_objective(name):
    model, optimizer = start(*LOSSES[name], dtype=torch.float64, sample_weight=1 + X[:, 0].abs())
    problem, weights = optimizer._problem(), gaussian(20, 4).double().requires_grad_()
    ridge = Ridge(problem, weights.detach())
    solution = ridge.solve(30)
    a = (solution.z[:-1] * 20 / model.scale).requires_grad_()
    f = model.scale * (next(iter(problem.hidden.parts)) @ weights.T).relu() @ a / 20
    objective = problem.loss.value(f).mean() + problem.lambda1 * a.square().sum(1).mean()
    by_a, by_weights = torch.autograd.grad(20 * objective / problem.lambda2, (a, weights))
    assert by_a.abs().max() < 0.01 * a.abs().max()
    torch.testing.assert_close(ridge.gradient(solution), by_weights)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_converges_and_logs_the_models_own_loss(name):
    model, optimizer = start(*LOSSES[name])
    result = optimizer.fit(progress=False)
    assert result.converged
    loss, outputs = optimizer._problem().loss, model(X).detach().double()
    assert result.history[-1].loss == pytest.approx(float(loss.value(outputs).mean()), abs=1e-4)
    assert rms(optimizer.duals.view(150, -1) - loss.derivative(outputs)) < 1e-3
    assert {record.phase for record in result.history} == {"travel", "pool"}


def test_weights_equal_repeated_rows():
    weights = 1 + torch.arange(20) % 3
    repeated = replace(
        WAVE, x=WAVE.x.repeat_interleave(weights, 0), y=WAVE.y.repeat_interleave(weights)
    )
    model, optimizer = WAVE.start(sample_weight=weights)
    optimizer.fit(progress=False)
    assert repeated.error(model) < 0.03


def test_a_rival_and_the_objective_values_agree_with_it():
    warm = replace(WAVE, scale=2.0, lambda1=2e-2, lambda2=2e-2)
    settings = {"loss": "squared", "lambda1": 2e-2, "lambda2": 2e-2}
    (model, optimizer), rival = warm.start(), warm.start(2000, kind=baselines.MFLD, lr=0.2)
    optimizer.fit(progress=False)
    for _ in range(1000):
        rival[1].step()
    assert warm.distance(rival[0]) < 0.04
    upper = objectives.primal(model, (warm.x, warm.y), **settings)
    lower = objectives.dual(model, (warm.x, warm.y), warm.duals.float(), **settings)
    assert upper == pytest.approx(lower, abs=0.3 * 2e-2)


@pytest.mark.parametrize("steps", [0, 1, 6])
@pytest.mark.parametrize("auto", [False, True])
def test_a_run_resumes_with_the_same_bits(auto, steps):
    first, second = (automatic((X, Y), 1, 600, neuron="relu") if auto else start() for _ in "ab")
    stepped(*first, steps)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert_same_bits(stepped(*second), stepped(*first))
    assert_same_bits(MeanFieldNet.from_state_dict(first[0].state_dict())(NEW), second[0](NEW))


def test_a_pass_over_a_loader_is_one_epoch():
    loader = DataLoader(TensorDataset(X, Y), 50, shuffle=True)
    model, optimizer = start()
    looped = MeanFieldNet(3, num_particles=100, neuron="relu", scale=5.0)
    by_batch = PSDCA(looped, loader, loss="squared", lambda1=2e-3, lambda2=4e-3, seed=0)
    assert_same_bits(stepped(looped, by_batch, 9), stepped(model, optimizer, 3))


def test_every_point_of_a_path_has_the_loss_of_its_exact_optimum():
    model, optimizer = WAVE.start()
    path = optimizer.fit_path((WAVE.x, WAVE.y), factors=[10, 3, 1], progress=False)
    for point in path.points:
        exact = replace(WAVE, lambda1=point.lambda1, lambda2=point.lambda2)
        loss = rms(exact.predictions - WAVE.y) ** 2 / 2
        assert point.validation_loss == pytest.approx(loss, rel=0.1)
    assert path.best.lambda2 == WAVE.lambda2
    assert WAVE.error(model) < 0.03


def test_a_warm_start_goes_on_from_the_models_particles_to_the_new_optimum():
    model, optimizer = WAVE.start()
    optimizer.fit(progress=False)
    hidden_weights = model.particles[:, :2].detach().clone()
    other = replace(WAVE, y=-WAVE.y)
    settings = {"lambda1": WAVE.lambda1, "lambda2": WAVE.lambda2, "seed": 1, "warm_start": True}
    warm = PSDCA(model, (other.x, other.y), loss="squared", lr=0, **settings)
    warm.step()  # At lr=0 nothing moves, so it shows where the run starts.
    assert torch.cdist(model.particles[:, :2], hidden_weights).amin(1).max() < 5e-3
    warm.param_groups[0]["lr"] = 1
    assert warm.fit(progress=False).converged
    assert other.error(model) < 0.03


def test_it_ships_whole_and_compressed():
    model, optimizer = fitted((5 + X, 10 * Y), neuron="relu")
    torch.testing.assert_close(model.to_sequential()(5 + NEW), model(5 + NEW), atol=2e-3, rtol=0)
    assert rms(optimizer.compress(20)(5 + NEW) - model(5 + NEW)) < 0.05 * 10 * Y.std()


@pytest.mark.parametrize("neuron", [Cosine(), Radial()], ids=["cosine", "radial"])
def test_a_users_neuron_fits_with_nothing_set(neuron):
    model, _ = fitted((X, Y), neuron=Readout(neuron))
    assert rms(model(NEW)[:, 0] - TRUTH) < 0.15 * TRUTH.std()
    rebuilt = MeanFieldNet.from_state_dict(model.state_dict(), neuron=Readout(neuron))
    assert_same_bits(rebuilt(NEW), model(NEW))


def test_a_convolutional_neuron_learns_stripes():
    images, labels = gaussian(160, 64).view(-1, 8, 8), torch.arange(160) % 2
    images = torch.where(labels[:, None, None] > 0, images.roll(1, 1), images.roll(1, 2)) + images
    data, neuron = (images[:100].flatten(1), labels[:100]), Readout(Convolution())
    model, _ = fitted(data, 1, 32, neuron=neuron, loss="logistic")
    assert ((model(images[100:])[:, 0] > 0) == labels[100:]).double().mean() > 0.9


def test_a_noiseless_curve_converges_soon():
    x = torch.linspace(-3, 3, 200)[:, None]
    model, optimizer = automatic((x, (2 * x).sin()), neuron="relu")
    assert optimizer.fit(max_epochs=100, progress=False).converged
    assert rms(model(x) - (2 * x).sin()) < 0.02


@pytest.mark.parametrize("name", ["squared", "classes"])
def test_a_step_compiles_as_one_graph(name):
    (loss, y, outputs), x = LOSSES[name], gaussian(150, 30)  # Wide enough for bfloat16.
    model = MeanFieldNet(30, outputs, num_particles=100, neuron="relu", scale=5.0)
    optimizer = PSDCA(model, (x, y), loss=loss, seed=0)
    optimizer.step()
    problem, particles = optimizer._problem(), optimizer._run.state.moving.particles
    arguments = problem, particles, gaussian(100, 31), 1.0, dynamics.Effort(2, 4.0)
    compiled = torch.compile(dynamics.step, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*arguments), dynamics.step(*arguments))


def test_a_nan_is_named_and_leaves_the_last_state():
    class Breakable(Cosine):
        factor = 1.0

        def __call__(self, particles, inputs):
            return self.factor * super().__call__(particles, inputs)

    run = start(neuron=Readout(neuron := Breakable()))
    before, neuron.factor = stepped(*run, 2), torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        run[1].step()
    assert_same_bits(snapshot(*run), before)


@pytest.mark.parametrize("options", [{"sampler": ULA(0.01, 2)}, {"dual_update": "coordinate"}])
def test_what_cannot_apply_says_why(options):
    with pytest.raises(ValueError, match=r"cannot apply.*solved exactly"):
        start(**options)
    with pytest.raises(ValueError, match="indices cannot apply"):
        start()[1].step(indices=[0])


def test_a_schedule_sets_the_moving_particles():
    _, optimizer = start(particle_schedule=lambda epoch: 30 * (1 + epoch))
    counts = [record.active_particles for record in fit_briefly(optimizer, 4).history]
    assert counts == [30, 60, 90, 100]


def test_a_gram_matrix_that_rounding_has_left_indefinite_gets_more_jitter(monkeypatch):
    """As on a GPU, whose long sums round more, and whose failed factors hold NaN."""
    exact_gram, exact_factor = Ridge.gram_of, torch.linalg.cholesky_ex

    def rounded_gram(*arguments):
        gram = exact_gram(*arguments)
        return gram * (1 + 1e-5 * gaussian(*gram.shape))

    def factor(matrices):
        lower, status = exact_factor(matrices)
        return lower.masked_fill((status > 0)[:, None, None], torch.nan), status

    monkeypatch.setattr(Ridge, "gram_of", rounded_gram)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", factor)
    model = MeanFieldNet(1, num_particles=100, neuron="relu", scale=5.0)
    x = X[:, :1]
    optimizer = PSDCA(model, (x, x.sin()), loss="squared", lambda1=1e-9, lambda2=1e-9, seed=0)
    stepped(model, optimizer, 4)
    assert optimizer._run.state.moving.jitter > 4
    assert optimizer._run.state.info.acceptance > 0
    assert rms(model(x) - x.sin()) < 0.01


@pytest.mark.parametrize("fault", [torch.nan, 100.0])
def test_a_long_step_whose_solve_goes_wrong_is_undone(fault, monkeypatch):
    _, optimizer = start()
    optimizer.step()
    old = optimizer._run.state.moving.particles
    arguments = optimizer._problem(), old, gaussian(*old.positions.shape), dynamics.Effort(2, 4.0)
    assert not torch.equal(dynamics.stretch(*arguments).positions, old.positions)
    newton = Ridge.newton
    monkeypatch.setattr(Ridge, "newton", lambda *given: newton(*given)._replace(z=fault + old.z))
    assert_same_bits(dynamics.stretch(*arguments), old)


@pytest.mark.parametrize("rows", [200, 5000], ids=["all rows", "mini-batches"])
def test_short_steps_do_not_hide_the_distance_that_is_left(rows):
    x = gaussian(rows, 3)
    data = x, x[:, 0].sin() * x[:, 1] + 0.1 * gaussian(rows, 1, seed=1)[:, 0]
    _, slow = automatic(data, 1, 64, "relu", lr=1e-3)
    slow.step(), slow.step()
    _, converged = fitted(data, 1, 64, "relu")
    assert slow.duality_gap() > 2 * converged.duality_gap()


@pytest.mark.parametrize("name", ["squared", "logistic", "classes"])
def test_the_gap_falls_to_its_floor_and_not_far_under_it(name):
    loss, y, outputs = LOSSES[name]
    _, optimizer = fitted((X, y), outputs, 100, "relu", loss=loss)
    history = fit_briefly(optimizer, 20, tol=0).history
    gaps = sum(record.duality_gap for record in history)
    floors = sum(record.gap_floor for record in history)
    assert 0.7 < gaps / floors < 4
    assert not {"dual_rise", "acceptance_rate"} & history[-1].scalars().keys()
