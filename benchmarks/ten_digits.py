"""Ten-class MNIST on 10,000 training images, beside a one-hidden-layer network trained by Adam."""

import time
from collections.abc import Sequence

import torch
from torch import nn
from torchvision.datasets import MNIST

from benchmarks import command
from torch_psdca import PSDCA, MeanFieldNet

TRAINING_IMAGES, PARTICLES, SCALE, MAX_EPOCHS = 10_000, 2000, 20.0, 70
HIDDEN, ADAM_EPOCHS, ADAM_BATCH = 1000, 40, 100


def mean_field(x: torch.Tensor, y: torch.Tensor):
    """Rows get a mean square norm of 4, so that one prior suits the weights and the gates."""
    centre = x.mean(0)
    unit = (x - centre).square().sum(1).mean().sqrt() / 2
    model = MeanFieldNet(784, 10, num_particles=PARTICLES, scale=SCALE)
    data = ((x - centre) / unit, y)
    optimizer = PSDCA(model, data, loss="cross_entropy", lambda1=2e-4, lambda2=4e-4, seed=0)
    optimizer.fit(max_epochs=MAX_EPOCHS, progress=False)
    return lambda images: model((images - centre) / unit)


def adam(x: torch.Tensor, y: torch.Tensor):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(ADAM_EPOCHS):
        for rows in torch.randperm(len(x)).split(ADAM_BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def main(argv: Sequence[str] | None = None) -> None:
    args = command.tables_parser("ten_digits", __doc__).parse_args(argv)
    train, test = (MNIST(args.data, train=train, download=True) for train in (True, False))
    x, y = train.data[:TRAINING_IMAGES].flatten(1) / 255, train.targets[:TRAINING_IMAGES]
    rows = []
    for name, method in {"PSDCA": mean_field, "Adam": adam}.items():
        start = time.perf_counter()
        predict = method(x, y)
        seconds = time.perf_counter() - start
        with torch.no_grad():
            right = predict(test.data.flatten(1) / 255).argmax(1) == test.targets
        rows.append([name, f"{right.double().mean():.2%}", f"{seconds:.0f}"])
    table = command.table(["Method", "Test accuracy", "Seconds"], rows)
    command.publish(args.out, "ten_digits", [table], rows)


if __name__ == "__main__":
    main()
