"""The defaults on many rows, beside their rivals. Set OMP_NUM_THREADS=1. Linux only."""

from benchmarks import command
from benchmarks.large import boosting, cores, disk, text

PARTS = {
    "tables": boosting.real_tables,
    "million": boosting.million,
    "growth": boosting.growth,
    "budget": boosting.budget,
    "text": text.beside_logistic_regression,
    "disk": disk.beside_memory,
    "limit": disk.small_limit,
    "cores": cores.one_and_two,
}


def main() -> None:
    parser = command.parser("large", __doc__)
    parser.add_argument("--seeds", type=int, default=3, help="of ours (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="for `growth` (default: %(default)s)")
    command.run_parts(parser, "large", PARTS)


if __name__ == "__main__":
    main()
