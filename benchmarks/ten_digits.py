"""All ten digits of MNIST with nothing set, beside 1,000 ReLU units trained by Adam."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks import command, datasets
from benchmarks.race import clock
from torch_psdca import PSDCA, MeanFieldNet

HIDDEN, ADAM_EPOCHS, ADAM_BATCH = 1000, 30, 100
SHIFT, DRAWS, SHIFTED_EPOCHS = 2, 10, 100  # Pixels, our draws of each image, and Adam's epochs.


def shifted(images: Tensor) -> Tensor:
    """Each image by its own random offset."""
    padded = nn.functional.pad(images, [SHIFT] * 4).unfold(1, 28, 1).unfold(2, 28, 1)
    return padded[torch.arange(len(images)), *torch.randint(2 * SHIFT + 1, (2, len(images)))]


class Shifted(Dataset):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x.cpu(), y.cpu()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int):
        return shifted(self.x[row, None])[0], self.y[row]


def ours(loss: str, x: Tensor, y: Tensor, args, seed: int, watch: Callable) -> bool:
    model = MeanFieldNet(784, 10, neuron="relu", scale="auto", device=x.device)
    targets = nn.functional.one_hot(y, 10).float()
    data, draws = (Shifted(x, targets), DRAWS) if args.shifts else ((x, targets), None)
    optimizer = PSDCA(model, data, loss=loss, seed=seed, draws=draws)
    optimizer.register_step_post_hook(lambda *_: watch(model))
    return optimizer.fit(max_epochs=args.max_epochs, progress=False).converged


def adam(x: Tensor, y: Tensor, args, seed: int, watch: Callable) -> str:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))
    optimizer = torch.optim.Adam(model.to(x.device).parameters())
    for _ in range(SHIFTED_EPOCHS if args.shifts else ADAM_EPOCHS):
        for rows in torch.randperm(len(x)).split(ADAM_BATCH):
            optimizer.zero_grad()
            images = shifted(x[rows]) if args.shifts else x[rows]
            nn.functional.cross_entropy(model(images), y[rows]).backward()
            optimizer.step()
    watch(model)
    return ""


def curve(method: Callable, args, seed: int) -> tuple[list[tuple[float, float]], object]:
    """The seconds and the test accuracy at each point that is watched. Scoring is not timed."""
    train, test = (datasets.mnist(args.data, train) for train in (True, False))
    x, y = (values[: args.images].to(args.device) for values in (train.data / 255, train.targets))
    points, start = [], clock(args.device)

    @torch.no_grad()
    def watch(model: nn.Module) -> None:
        nonlocal start
        seconds = clock(args.device) - start
        right = model(test.data.to(args.device) / 255).argmax(1).cpu() == test.targets
        points.append((seconds, float(right.double().mean())))
        start = clock(args.device) - seconds

    return points, method(x, y, args, seed, watch)


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser("ten_digits", __doc__)
    add = parser.add_argument
    add("--images", type=int, default=10_000, help="to train on (default: %(default)s)")
    add("--shifts", action="store_true", help="augment them with random shifts")
    add("--seeds", type=int, default=3, help="of Adam, whose median counts (default: %(default)s)")
    add("--losses", nargs="+", default=["squared", "cross_entropy"])
    add("--max-epochs", type=int, default=100, help="(default: %(default)s)")
    add("--device", type=torch.device, default="cpu", help="(default: %(default)s)")
    args = parser.parse_args(argv)
    ends = [curve(adam, args, seed)[0][-1] for seed in range(args.seeds)]
    seconds, wanted = map(statistics.median, zip(*ends, strict=True))
    rows = [["Adam", f"{wanted:.2%}", f"{seconds:.0f}", "", ""]]
    for loss in args.losses:
        points, converged = curve(partial(ours, loss), args, 0)
        level = next((f"{t:.0f}" for t, accuracy in points if accuracy >= wanted), "Not reached")
        rows.append([loss, f"{points[-1][1]:.2%}", f"{points[-1][0]:.0f}", converged, level])
    header = ["Method", "Test accuracy", "Seconds", "Converged", "Seconds to Adam's accuracy"]
    name = f"ten_digits_{args.images}{'_shifted' * args.shifts}"
    command.publish(args.out, name, [command.table(header, rows)], rows)


if __name__ == "__main__":
    main()
