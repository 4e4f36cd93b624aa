"""The flags and the outputs that the benchmarks share."""

import argparse
import json
import shutil
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.datasets import LAYOUT


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/benchmarks"), help="(default: %(default)s)")
    add("--data", type=Path, metavar="DIR", help=LAYOUT)
    add("--cache", type=Path, default=Path("runs/references"), help="(default: %(default)s)")
    return parser


def parse_resumable(
    parser: argparse.ArgumentParser, name: str, argv: Sequence[str] | None = None
) -> argparse.Namespace:
    """Adds `parts`, a folder for finished timings. They date fast, so only --resume keeps them."""
    parser.add_argument("--resume", action="store_true", help="keep what an earlier run finished")
    args = parser.parse_args(argv)
    args.parts = args.out / f"{name}_parts"
    if not args.resume:
        shutil.rmtree(args.parts, ignore_errors=True)
    return args


def run_parts(parser: argparse.ArgumentParser, name: str, parts: Mapping[str, Callable]) -> None:
    """Each of the `parts` maps the arguments to a header and its rows. --only picks among them."""
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        header, *lines = parts[part](args)
        publish(args.out, f"{name}_{part}", [table(header, lines)], lines)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def mean_and_error(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values) / len(values) ** 0.5:.2f}"


def publish(
    out: Path, name: str, tables: Sequence[str], numbers: object, figure: Figure | None = None
) -> None:
    """Print the tables, and write them beside the numbers and the picture."""
    out.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join(tables) + "\n"
    print(text)
    (out / f"{name}.md").write_text(text, encoding="utf-8")
    (out / f"{name}.json").write_text(json.dumps(numbers))
    if figure is not None:
        figure.savefig(out / f"{name}.png", dpi=110)
