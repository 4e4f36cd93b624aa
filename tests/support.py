"""Builders and comparisons that the tests share."""

import multiprocessing
import re
import struct
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.small_problems import SMALL
from torch_psdca import PSDCA, MeanFieldNet
from torch_psdca.losses import RowLoss, resolve_loss
from torch_psdca.network.neurons import kind_of, resolve_neuron
from torch_psdca.optimizer import with_tuning
from torch_psdca.samplers import MALA, ULA
from torch_psdca.solvers.bounded.feature_maps import Autograd
from torch_psdca.solvers.bounded.problem import BoundedProblem

ROOT = Path(__file__).parent.parent
WAVE, SIDES = SMALL["wave"], SMALL["sides"]

GATED_WAVE = replace(WAVE, neuron="gated")  # Shared, since its quadrature takes seconds.

both_neurons = pytest.mark.parametrize("neuron", [None, "relu"], ids=["bounded", "relu"])

METHODS = {
    "tuned": {},
    "ula": {"sampler": ULA(0.02, 5), "dual_update": "coordinate"},
    "mala": {"sampler": MALA(0.05, 5), "dual_update": "coordinate"},
    "mala-newton": {"sampler": MALA(0.05, 5)},
    "tuned-coordinate": {"dual_update": "coordinate"},
}


class Cosine:
    def num_parameters(self, in_features, out_features):
        return in_features + 1

    def __call__(self, particles, inputs):
        return torch.cos(particles[:, :-1] @ inputs.T + particles[:, -1:])


def tuned(**changes):
    return with_tuning(**changes)


def fork_server():
    """It imports torch once, so each process that it starts is ready at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "tests.support"])
    return context


def on_two_ranks(function, *arguments):
    """Call `function(rank, *arguments)` in two new processes."""
    method = fork_server().get_start_method()
    torch.multiprocessing.start_processes(function, arguments, nprocs=2, start_method=method)


def phase(optimizer):
    return optimizer._run.state.phase


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def gaussian(rows, width, seed=0):
    return torch.randn(rows, width, generator=seeded(seed))


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def sample(rows=24, width=3, seed=0):
    x = torch.randn(rows, width, generator=seeded(seed))
    return x, 0.8 * torch.tanh(x.sum(1))


def build(data=None, *, width=3, particles=200, model=None, kind=PSDCA, **options):
    """A small model and its optimizer."""
    model = MeanFieldNet(width, num_particles=particles) if model is None else model
    settings = {"loss": "squared", "lambda1": 1e-2, "lambda2": 1e-2, "seed": 0} | options
    return model, kind(model, sample(width=width) if data is None else data, **settings)


def snapshot(model, optimizer):
    work = torch.tensor(optimizer.gradient_evaluations, device="cpu")
    return [model.particles.detach().clone(), model.log_weights.clone(), optimizer.duals, work]


def stepped(model, optimizer, steps=4):
    for _ in range(steps):
        optimizer.step()
    return snapshot(model, optimizer)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def fit_briefly(optimizer, max_epochs, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit did not converge")
        return optimizer.fit(max_epochs=max_epochs, **{"progress": False} | options)


def make_problem(x, y, loss="squared", lambda1=1e-2, lambda2=1e-2, scale=1.0, neuron=None):
    targets = y.double().reshape(len(y), -1)
    outputs = targets.shape[1]
    feature_map = Autograd(kind_of(resolve_neuron(neuron, outputs)), x, outputs, scale)
    row_loss = RowLoss(resolve_loss(loss), targets)
    return BoundedProblem(feature_map=feature_map, loss=row_loss, lambda1=lambda1, lambda2=lambda2)


def events(folder):
    """Everything in the event files, repeated steps included."""
    everything = {"scalars": 0, "histograms": 0}
    return EventAccumulator(str(folder), everything, purge_orphaned_data=False).Reload()


def write_digits(folder):
    """Random images in MNIST's files."""
    raw = folder / "MNIST/raw"
    raw.mkdir(parents=True)
    images = torch.randint(256, (400, 28, 28), generator=seeded(), dtype=torch.uint8)
    labels = (torch.arange(400) % 10).byte()
    for name in ("train", "t10k"):
        header = struct.pack(">4i", 2051, 400, 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + images.numpy().tobytes())
        header = struct.pack(">2i", 2049, 400)
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(header + labels.numpy().tobytes())
    return images


def rms(values):
    return float(values.detach().square().mean().sqrt())


def sine(rows=60, seed=0):
    x = torch.randn(rows, 3, generator=seeded(seed))
    return x, x[:, 0].sin() + 0.3 * x[:, 1]


def automatic(data, outputs=1, particles=400, neuron=None, **options):
    """A model with scale="auto", and an optimizer with nothing set."""
    model = MeanFieldNet(
        data[0].shape[1], outputs, num_particles=particles, neuron=neuron, scale="auto"
    )
    return model, PSDCA(model, data, **{"loss": "squared", "seed": 0} | options)


def fitted(data, *sizes, **options):
    model, optimizer = automatic(data, *sizes, **options)
    assert optimizer.fit(progress=False).converged
    return model, optimizer
