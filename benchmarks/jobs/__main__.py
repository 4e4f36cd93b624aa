"""The estimators with nothing set, on six jobs beside their rivals. Set OMP_NUM_THREADS=1."""

from benchmarks import command
from benchmarks.jobs import counts, forecasts, quantiles, ratings, serving, subjects

PARTS = {
    "ratings": ratings.beside_catboost_and_ridge,
    "subjects": subjects.beside_linear_models,
    "forecasts": forecasts.beside_lightgbm,
    "quantiles": quantiles.beside_boosting,
    "counts": counts.beside_lightgbm,
    "serving": serving.beside_catboost,
}


def main() -> None:
    parser = command.parser("jobs", __doc__)
    parser.add_argument("--splits", type=int, default=3, help="(default: %(default)s)")
    command.run_parts(parser, "jobs", PARTS)


if __name__ == "__main__":
    main()
