"""ReLU and `Readout` networks: their optimum, their certificate, and their uses."""

from benchmarks import command
from benchmarks.solved import bands, optimum, step, uses

PARTS = {
    "exact": optimum.exact,
    "certificate": optimum.certificate,
    "race": optimum.race_on_concrete,
    "concrete": uses.concrete,
    "easy": uses.easy,
    "embeddings": uses.embeddings,
    "bands": bands.groups,
    "search": bands.search,
    "step": step.costs,
}


def main() -> None:
    parser = command.parser("solved", __doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu", help="for the step (default: %(default)s)")
    args = parser.parse_args()
    for name in args.only:
        header, *lines = PARTS[name](args)
        command.publish(args.out, f"solved_{name}", [command.table(header, lines)], lines)


if __name__ == "__main__":
    main()
