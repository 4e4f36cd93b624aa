"""ReLU and `Readout` networks: their optimum, their certificate, and their uses."""

from benchmarks import command
from benchmarks.solved import bands, coverage, optimum, step, uses

PARTS = {
    "exact": optimum.exact,
    "certificate": optimum.certificate,
    "race": optimum.race_on_concrete,
    "concrete": uses.concrete,
    "easy": uses.easy,
    "embeddings": uses.embeddings,
    "bands": bands.groups,
    "coverage": coverage.close_fits,
    "search": bands.search,
    "step": step.costs,
}


def main() -> None:
    parser = command.parser("solved", __doc__)
    parser.add_argument("--device", default="cpu", help="for the step (default: %(default)s)")
    command.run_parts(parser, "solved", PARTS)


if __name__ == "__main__":
    main()
