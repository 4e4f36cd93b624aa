"""Default fits of useless columns, users' neurons, noiseless data, new rows and embeddings."""

import statistics
import time
from collections.abc import Iterator

import torch
from sklearn.datasets import make_circles
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from torch.nn import functional

from benchmarks import command, datasets
from benchmarks.drop_in.splits import splits
from torch_psdca import PSDCA, MeanFieldNet, Readout

SPLITS = 5


class Cosine:
    def num_parameters(self, in_features, out_features):
        return in_features + 1

    def __call__(self, particles, inputs):
        return torch.cos(particles[:, :-1] @ inputs.T + particles[:, -1:])


class Radial:
    """A bump around the particle."""

    def num_parameters(self, in_features, out_features):
        return in_features

    def __call__(self, particles, inputs):
        squares = particles.square().sum(1, keepdim=True) + inputs.square().sum(1)
        return ((2 * particles @ inputs.T - squares) / inputs.shape[1]).exp()


class Convolution:
    """A filter of 3 × 3 on an image of 8 × 8, with its outputs pooled."""

    def num_parameters(self, in_features, out_features):
        return 10

    def __call__(self, particles, inputs):
        filters, images = particles[:, :9].reshape(-1, 1, 3, 3), inputs.reshape(-1, 1, 8, 8)
        return functional.conv2d(4 * images, filters, particles[:, 9]).relu().mean((2, 3)).T


def fitted(x, y, neuron="relu", outputs=1, loss="squared", seed=0, particles=1000):
    model = MeanFieldNet(x.shape[1], outputs, num_particles=particles, neuron=neuron, scale="auto")
    optimizer = PSDCA(model, (x, y), loss=loss, seed=seed)
    return model, optimizer, optimizer.fit(progress=False)


def concrete(args) -> Iterator[list[object]]:
    yield ["Neuron", "Columns of noise", "Test RMSE", "Converged"]
    cases = ("relu", 0), ("relu", 30), (Readout(Cosine()), 0), (Readout(Radial()), 0)
    for neuron, extra in cases:
        errors, converged = [], 0
        for seed, split in enumerate(splits(args.data, "concrete", SPLITS)):
            torch.manual_seed(seed)
            x, x_test = (torch.cat([v, torch.randn(len(v), extra)], 1) for v in split[::2])
            model, _, result = fitted(x, split.y, neuron, seed=seed)
            errors.append(split._replace(x_test=x_test).error(model))
            converged += result.converged
        yield [str(neuron), extra, command.mean_and_error(errors), f"{converged} of {SPLITS}"]


def easy(args) -> Iterator[list[object]]:
    yield ["Problem", "Converged", "Epochs", "Gradients"]
    circles = map(torch.tensor, make_circles(400, noise=0.04, random_state=0))
    line, digits = torch.linspace(-3, 3, 200)[:, None], next(splits(None, "digits", 1))
    images = digits.x[:500], digits.y[:500], Readout(Convolution()), 10, "cross_entropy"
    runs = {
        "`make_circles`": fitted(*circles, loss="logistic"),
        "A noiseless sine": fitted(line, (2 * line).sin()),
        "A convolutional `Readout` on 8 × 8 digits": fitted(*images, particles=128),
    }
    for name in ("concrete", "energy"):
        x, y = next(splits(args.data, name, 1))[:2]
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        model = fitted(*(values[order[: round(len(x) / 1.1)]] for values in (x, y)))[0]
        warm = PSDCA(model, (x, y), loss="squared", seed=1, warm_start=True)
        runs[f"{name}, cold"] = fitted(x, y)
        runs[f"{name}, warm after a tenth more rows"] = model, warm, warm.fit(progress=False)
    for name, (_, optimizer, result) in runs.items():
        yield [name, result.converged, result.epochs, f"{optimizer.gradient_evaluations:.0f}"]


def embeddings(args) -> Iterator[list[object]]:
    file = datasets.arrays(args.data, "resnet18_mnist")
    x, y = torch.tensor(file["x"]).float(), torch.tensor(file["y"]).long()
    (x, x_test), (y, y_test) = x.tensor_split([1500]), y.tensor_split([1500])

    def ours(seed: int):
        return fitted(x, y, "relu", 10, "cross_entropy", seed)[0](x_test).detach().softmax(1)

    def linear(seed: int):
        rival = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000).fit(x, y)
        return torch.tensor(rival.predict_proba(x_test))

    yield ["Method", "Accuracy", "Log loss", "Seconds"]
    for name, method in (("ReLU", ours), ("Cross-validated logistic regression", linear)):
        scores = []
        for seed in range(3):
            start, chances = time.perf_counter(), method(seed)
            seconds, right = time.perf_counter() - start, chances.argmax(1) == y_test
            scores.append((float(right.double().mean()), log_loss(y_test, chances), seconds))
        accuracy, loss, seconds = map(statistics.median, zip(*scores, strict=True))
        yield [name, f"{accuracy:.1%}", f"{loss:.3f}", f"{seconds:.1f}"]
