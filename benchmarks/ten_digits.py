"""All ten digits of MNIST with nothing set, beside 1,000 ReLU units that gradients train."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks import command, datasets
from benchmarks.race import clock
from torch_psdca import PSDCA, MeanFieldNet

HIDDEN = 1000
SHIFT = 2  # Pixels.
DRAWS = 10  # Ours of each shifted image.


def shifted(images: Tensor) -> Tensor:
    """Each image by its own random offset."""
    padded = nn.functional.pad(images, [SHIFT] * 4).unfold(1, 28, 1).unfold(2, 28, 1)
    return padded[torch.arange(len(images)), *torch.randint(2 * SHIFT + 1, (2, len(images)))]


class Shifted(Dataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x.cpu()
        self.y = y.cpu()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int):
        return shifted(self.x[row, None])[0], self.y[row]


def ours(loss: str, shifts: bool, x: Tensor, y: Tensor, seed: int) -> nn.Module:
    model = MeanFieldNet(784, 10, neuron="relu", scale="auto", device=x.device)
    targets = nn.functional.one_hot(y, 10).float()
    if shifts:
        optimizer = PSDCA(model, Shifted(x, targets), loss=loss, seed=seed, draws=DRAWS)
    else:
        optimizer = PSDCA(model, (x, targets), loss=loss, seed=seed)
    if not optimizer.fit(progress=False).converged:
        raise RuntimeError("the fit was to stop by its own rule")
    return model


def adamw(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    """For ten epochs, with a one-cycle schedule and label smoothing."""
    model = _mlp(x.device, seed)
    batches = list(_batches(len(x), size=128, epochs=10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    return model


def adam_with_shifts(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    model = _mlp(x.device, seed)
    optimizer = torch.optim.Adam(model.parameters())
    for rows in _batches(len(x), size=100, epochs=100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(shifted(x[rows])), y[rows]).backward()
        optimizer.step()
    return model


def outcome(train: Callable, args: argparse.Namespace, seed: int) -> tuple[float, float]:
    """The test accuracy and the seconds."""
    images = datasets.mnist(args.data, train=True)
    test = datasets.mnist(args.data, train=False)
    x = images.data[: args.images].to(args.device) / 255
    y = images.targets[: args.images].to(args.device)
    start = clock(args.device)
    model = train(x, y, seed)
    seconds = clock(args.device) - start
    is_right = model(test.data.to(args.device) / 255).argmax(1).cpu() == test.targets
    return float(is_right.double().mean()), seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser("ten_digits", __doc__)
    add = parser.add_argument
    add("--images", type=int, default=10_000, help="to train on (default: %(default)s)")
    add("--shifts", action="store_true", help="augment them with random shifts")
    add("--seeds", type=int, default=3, help="whose mean counts (default: %(default)s)")
    add("--losses", nargs="+", default=["cross_entropy", "squared"])
    add("--device", type=torch.device, default="cpu", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    methods = {"Adam": adam_with_shifts} if args.shifts else {"AdamW": adamw}
    methods |= {loss: partial(ours, loss, args.shifts) for loss in args.losses}
    torch.optim.SGD(_mlp(args.device, 0).parameters())  # The first optimizer loads late imports.
    rows = []
    for name, train in methods.items():
        outcomes = [outcome(train, args, seed) for seed in range(args.seeds)]
        accuracy, seconds = map(statistics.mean, zip(*outcomes, strict=True))
        rows.append([name, f"{accuracy:.2%}", f"{seconds:.1f}"])
    name = f"ten_digits_{args.images}" + ("_shifted" if args.shifts else "")
    command.publish(args.out, name, [command.table(["Method", "Accuracy", "Seconds"], rows)], rows)


def _mlp(device: torch.device, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers = nn.Flatten(), nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10)
    return nn.Sequential(*layers).to(device)


def _batches(rows: int, size: int, epochs: int) -> Iterator[Tensor]:
    for _ in range(epochs):
        yield from torch.randperm(rows).split(size)


if __name__ == "__main__":
    main()
