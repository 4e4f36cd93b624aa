"""What makes two runs the same problem: a checkpoint's and this one, or those of two ranks."""

from typing import Any

import torch

from torch_psdca.data import origins
from torch_psdca.training.run import Run

OTHER_DATA = "the data's values or their order, or the weights in the loss"


def identity(run: Run) -> dict[str, Any]:
    """A loss's factors are part of the data."""
    model = run.model
    neuron = run.family.neuron
    groups = run.source.given.groups
    return {
        "rows": sum(run.ranks.row_holders(len(run.source.given))),
        "groups": None if groups is None else origins.count(groups, run.ranks),
        "in_features": model.in_features,
        "out_features": model.out_features,
        "num_particles": run.ranks.total,
        "parameters per particle": neuron.num_parameters(model.in_features, model.out_features),
        "scale": model.scale if run.standard is None else "auto",
        "backbone": run.source.backbone is not None,
        "neuron": neuron.name,
        "loss": run.source.given.loss.base.name,
        **{role: part.name for role, part in run.solver.parts().items()},
        "data": run.family.data_identity(run.source),
    }


def digits(run: Run) -> dict[str, Any] | None:
    """Identifies those that float32 drops from the data, if any count, as a timestamp's do."""
    if run.standard is None:
        return None
    maps = run.standard.maps
    columns = maps.blurred_columns(torch.float32) if run.source.backbone is None else None
    with_targets = maps.output_rest is not None
    return _digits(run, columns, with_targets) if columns or with_targets else None


def _digits(run: Run, columns: list[int] | None, with_targets: bool) -> dict[str, Any]:
    own = run.source.given.exact_fingerprint(columns, with_targets)
    return {"columns": columns, "targets": with_targets, "hash": int(run.ranks.sum_over_rows(own))}


def require_same_problem(
    run: Run, stored_identity: dict[str, Any], stored_digits: dict[str, Any] | None
) -> None:
    theirs = {"backbone": False} | stored_identity  # Formats 1 and 2 had no backbones.
    differences = []
    for name, value in identity(run).items():
        # Up to format 4, a model that was given no scale had one of 1.
        had_default_scale = name == "scale" and run.has_open_scale and theirs[name] == 1
        if theirs.get(name) == value or had_default_scale:
            continue
        if name == "data":
            differences.append(OTHER_DATA)
        else:
            differences.append(f"{name} ({theirs.get(name)} in the checkpoint, {value} here)")
    if stored_digits and not differences:
        own_digits = _digits(run, stored_digits["columns"], stored_digits["targets"])
        if own_digits != stored_digits:
            differences.append(OTHER_DATA)
    if differences:
        listed = "; ".join(differences)
        raise ValueError(f"the checkpoint is from another problem. It differs in {listed}")


def require_one_problem_on_all_ranks(run: Run) -> None:
    parts = run.solver.parts().values()
    settings = {
        "the sampler's settings or resample_every": [part.settings for part in parts],
        "dtype": run.model.particles.dtype,
        "memory_limit": run.family.budget.limit,
    }
    run.ranks.require_same(identity(run) | settings)
