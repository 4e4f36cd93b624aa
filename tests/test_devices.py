"""Whole fits and checks on a stand-in for a second device."""

from contextlib import nullcontext

import pytest
import torch
from torch import distributed as dist

from benchmarks.exact_relu import EXACT
from tests.deployment.test_serving import table
from tests.devices import is_far, second_device, tensors
from tests.support import METHODS, WAVE, Cosine, both_neurons, build, fit_briefly, sample, seeded
from torch_psdca import PSDCA, MeanFieldNet, diagnostics, objectives, samplers
from torch_psdca.core.process_group import ParticleRanks
from torch_psdca.sklearn import MeanFieldClassifier, MeanFieldRegressor
from torch_psdca.solvers.bounded.memory import BoundedBudget


@pytest.fixture
def device(request):
    with second_device(getattr(request, "param", "cuda")) as mode:
        yield mode.device
    assert mode.calls > 0


def test_the_stand_in_catches_stray_tensors(device):
    far = torch.ones(3).to(device)
    assert (far[1:] * 2).device == device
    assert (far.cpu() + torch.ones(3)).device.type == "cpu"
    for stray in (lambda: far + torch.ones(3), lambda: far.normal_(generator=seeded()), far.numpy):
        with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
            stray()


def test_a_fit_reaches_the_optimum_and_is_certified(device, tmp_path):
    model = WAVE.model(device=device)
    optimizer = WAVE.optimizer(model)
    assert optimizer.fit(progress=False, checkpoint=tmp_path / "fit.pt").converged
    assert WAVE.error(model) < min(0.01, optimizer.certify().prediction_error)
    assert optimizer.duals.device == device
    settings = {"loss": "squared", "lambda1": 1e-2, "lambda2": 1e-2}
    upper = objectives.primal(model, (WAVE.x, WAVE.y), **settings)
    lower = objectives.dual(model, (WAVE.x, WAVE.y), optimizer.duals, **settings)
    assert upper == pytest.approx(lower, abs=2e-3)
    assert 0 < diagnostics.kernel_alignment(model, WAVE.x, WAVE.y) <= 1


@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_the_other_methods_make_progress(device, method):
    model = MeanFieldNet(3, num_particles=100, neuron=Cosine(), device=device)
    _, optimizer = build(model=model, sample_weight=torch.arange(24.0), **METHODS[method])
    history = fit_briefly(optimizer, 4, iterate="random").history
    optimizer.step(indices=[1, 2])
    assert history[-1].duality_gap < history[0].duality_gap


@pytest.mark.parametrize("limit", [None, 4e6], ids=["whole", "chunks"])
def test_a_wide_stiff_fit_with_classes(device, limit, tmp_path):
    x, _ = sample(300, 30)
    labels = x[:, :3].argmax(1)

    def start():
        model = MeanFieldNet(30, 3, num_particles=200, scale=30, device=device)
        settings = {"lambda1": 1e-3, "lambda2": 1e-3, "seed": 0, "memory_limit": limit}
        return model, PSDCA(model, (x / 3, labels), loss="cross_entropy", **settings)

    fit_briefly(start()[1], 20, checkpoint=tmp_path / "fit.pt")
    model, optimizer = start()
    assert optimizer.fit(progress=False, checkpoint=tmp_path / "fit.pt").converged
    assert (model(x.to(device) / 3).argmax(1).cpu() == labels).float().mean() > 0.95


@pytest.mark.parametrize(
    "sampler",
    [
        samplers.MALA(0.01, 200),
        samplers.ULA(0.005, 200),
        *(kind(0.005, 200, 10) for kind in (samplers.SGLD, samplers.SVRGLD, samplers.SAGALD)),
    ],
)
def test_sampling_with_a_flat_prior(device, sampler):
    rows = 2 + torch.randn(50, generator=seeded())
    draws = samplers.sample(
        lambda theta, row: -((row - theta) ** 2) / 2,
        lambda theta: 0.0,
        rows,
        torch.zeros((), device=device),
        sampler=sampler,
        chains=16,
        seed=0,
        progress=False,
    )
    assert draws.device == device
    assert float(draws.mean()) == pytest.approx(float(rows.mean()), abs=4 * (50 * 16) ** -0.5)


@pytest.mark.parametrize("kind", [MeanFieldRegressor, MeanFieldClassifier])
def test_the_estimators(device, kind):
    x, y = (values.numpy() for values in sample(60))
    y = y > 0 if kind is MeanFieldClassifier else y
    estimator = kind(num_particles=200, device=str(device), random_state=0).fit(x, y)
    assert estimator.score(x, y) > 0.9


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_raw_data_a_backbone_error_bars_and_shipping(kind, monkeypatch):
    """MPS has no float64, so there the stand-in refuses that too."""
    x, y = sample(80)
    y = y + 0.03 * torch.randn(80, generator=seeded(1))
    monkeypatch.setattr("torch.random.fork_rng", lambda *_, **__: nullcontext())
    with second_device(kind) as mode:
        backbone = torch.nn.Linear(3, 3, device=mode.device)
        model = MeanFieldNet(3, num_particles=64, neuron="relu", scale="auto", device=mode.device)
        optimizer = PSDCA(model, (x, 50 * y), loss="squared", seed=0, backbone=backbone)
        assert optimizer.fit(progress=False, validation=(x, 50 * y)).converged
        assert optimizer.certify().prediction_error < 0.5
        rows = x.to(mode.device)
        mean, std = optimizer.predictive((x, 50 * y))(rows)
        heads = model, model.to_sequential(), optimizer.compress(20)
        assert std.device == mode.device
        for outputs in (mean, *(head(backbone(rows)) for head in heads)):
            assert (outputs.cpu()[:, 0] - 50 * y).abs().mean() < 4


@both_neurons
def test_a_loss_that_holds_a_tensor_is_called_on_the_models_device(device, neuron):
    (x, y), weights = sample(60), torch.tensor([1.0, 2.0]).to(device)
    model = MeanFieldNet(3, 2, num_particles=100, neuron=neuron, scale="auto", device=device)
    targets = torch.stack([y, -y], 1)
    fit_briefly(PSDCA(model, (x, targets), loss=lambda f, y: weights * (f - y) ** 2, seed=0), 10)
    assert (model(x.to(device)).cpu() - targets).abs().mean() < 0.1


def test_solved_output_weights_resume_and_are_certified(device, tmp_path):
    wave = EXACT["wave"]
    fit_briefly(wave.start(device=device)[1], 2, checkpoint=tmp_path / "fit.pt")
    model, optimizer = wave.start(device=device)
    assert optimizer.fit(progress=False, checkpoint=tmp_path / "fit.pt").converged
    assert wave.distance(model) < optimizer.certify().prediction_error < 0.1


def test_a_model_that_has_left_the_device_holds_nothing_on_it(device):
    model = MeanFieldNet(3, device=device).cpu()
    assert not any(map(is_far, tensors(vars(model))))


def test_a_million_rows_fit_on_a_gpu_of_eight_gigabytes(device):
    budget = BoundedBudget(MeanFieldNet(50, device=device), 1000)
    budget.require_room(10**6)
    assert 2**31 < budget.estimate(10**6) <= 2**32


@pytest.mark.parametrize(
    ("device", "loss", "rows"),
    [("cuda", "squared", 200), ("cuda", "quantile", 1000), ("mps", "squared", 200)],
    indirect=["device"],
)
def test_a_table_with_groups_is_fitted_served_and_explained(device, loss, rows):
    x, y = table(rows, first_day=0)
    model = MeanFieldNet.for_data(x, num_particles=16, device=device)
    optimizer = PSDCA(model, (x, y), loss=loss, groups=torch.arange(rows) // 2, seed=0)
    model(x[:3]).sum().backward()
    fit_briefly(optimizer, 1)
    with torch.no_grad():
        outputs = model(model.to_tensor(table(600, first_day=rows - 100)[0]))
    found = [outputs, model.relevance(), model.contributions(x[:3])]
    if loss == "squared":
        found += optimizer.predictive((x, y))(x[:3])
    assert all(values.device == device and values.isfinite().all() for values in found)


@pytest.mark.parametrize(
    ("config", "wanted"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_a_group_gets_tensors_where_its_backend_takes_them(device, config, wanted, monkeypatch):
    sent = []
    for name in ("all_reduce", "broadcast"):
        monkeypatch.setattr(dist, name, lambda values, **_: sent.append(values.device.type))
    monkeypatch.setattr(dist, "all_gather", lambda _, values, **__: sent.append(values.device.type))
    answers = {"get_backend": "undefined", "get_backend_config": config, "get_rank": 0}
    for name, answer in (answers | {"get_world_size": 1, "all_gather_object": None}).items():
        monkeypatch.setattr(dist, name, lambda *_, answer=answer, **__: answer)
    ranks = ParticleRanks(dist.ProcessGroup(0, 1), capacity=3)
    values = torch.ones(3)
    received = [ranks.sum(values), *ranks.broadcast(values), ranks.gather(values, 3)]
    assert sent == [wanted] * 3
    assert not any(map(is_far, received))
    assert is_far(ranks.sum(values.to(device)))
