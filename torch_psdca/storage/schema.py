"""The stored format. `docs/reference/format.md` describes it.

It holds only tensors and plain Python values, so that default `torch.load` opens it. A record is
stored by the names of its fields. A release that renames one raises VERSION, and migrates the older
versions in `migrations.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core.records import mapped, members
from torch_psdca.core.weights import Weights
from torch_psdca.data.backbone import Fingerprint
from torch_psdca.data.standard import Standard
from torch_psdca.network.model import is_trained
from torch_psdca.network.neurons import kind_of
from torch_psdca.solvers.bounded.modes.watch import Verdict
from torch_psdca.solvers.bounded.reweighting import Reweighting
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.metric import Metric
from torch_psdca.solvers.bounded.transport.nystrom import Nystrom
from torch_psdca.solvers.bounded.transport.phases import Pooling, Travelling
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.phases import Solved
from torch_psdca.solvers.state import Info, State
from torch_psdca.solvers.stopping import Drift
from torch_psdca.storage.migrations import Stored, migrated
from torch_psdca.storage.sealed import Sealed, opened
from torch_psdca.training.run import Run

VERSION = 4
KEY = "psdca"

RECORDS: dict[str, type] = {
    "state": State,
    "weights": Weights,
    "info": Info,
    "verdict": Verdict,
    "drift": Drift,
    "reweighting": Reweighting,
    "travelling": Travelling,
    "pooling": Pooling,
    "motion": Motion,
    "metric": Metric,
    "nystrom": Nystrom,
    "solved": Solved,
    "particles": Particles,
}
BY_ROW = ("duals", "predictions", "snapshots", "total", "squares", "previous")
_NAMES = {kind: name for name, kind in RECORDS.items()}


def store(run: Run) -> Stored:
    """A copy of the run, to go under KEY in the optimizer's `state_dict`."""
    return {
        "version": VERSION,
        "identity": identity(run),
        "seed": run.solver.seed,
        "idle_steps": run.idle_steps,
        "trained": is_trained(run.model),
        "standardisation": run.standard and run.standard.stored(),
        "backbone": run.fingerprint.digest,
        "basis": stored(run.basis),
        "state": stored(run.whole(run.state)),
        "rows": _stored_rows(run) if kind_of(run.model.neuron).has_output_weights else None,
    }


def check(run: Run, state_dict: Stored) -> None:
    """Raise unless this optimizer `state_dict` belongs to a run like `run`."""
    saved = unwrap(state_dict)
    if saved["version"] > VERSION:
        raise ValueError(
            f"the checkpoint has format version {saved['version']}, but this torch-psdca reads "
            f"up to version {VERSION}. Upgrade it"
        )
    theirs = {"backbone": False} | saved["identity"]
    differences = [
        "the data's values or their order, or the weights in the loss"
        if name == "data"
        else f"{name} ({theirs.get(name)} in the checkpoint, {value} here)"
        for name, value in identity(run).items()
        if theirs.get(name) != value
    ]
    if differences:
        listed = "; ".join(differences)
        raise ValueError(f"the checkpoint is from another problem. It differs in {listed}")


def restore(run: Run, saved: Stored) -> None:
    """Nothing changes unless all of it is sound."""
    state, basis = restored_state(saved["state"]), restored(saved["basis"])
    seed, idle_steps = saved["seed"], saved["idle_steps"]
    maps, model, neuron = saved.get("standardisation"), run.model, kind_of(run.model.neuron)
    standard = Standard.restored(maps) if maps else None
    inputs = len(standard.maps.input_factor) if standard else model.in_features
    width = (
        neuron.num_parameters(inputs, model.out_features)
        + neuron.has_output_weights * model.out_features
    )
    width -= 0 if basis is None else len(basis) - basis.shape[1]
    state = _restored_rows(run, state, saved["rows"]) if neuron.has_output_weights else state
    shapes = {
        "duals": (state.duals, run.state.duals.shape),
        "positions": (state.positions, (state.active, width if state.active else 0)),
        "log_weights": (state.weights.values, (state.active,)),
    }
    for name, (values, shape) in shapes.items():
        if values.shape != shape or not values.isfinite().all():
            raise ValueError(f"the state_dict is damaged: its {name} are misshapen or not finite")
    if standard or run.source.backbone is not None:
        run.restandardise(standard)
    run.restore(state, basis, seed, idle_steps)
    run.fingerprint = Fingerprint(saved.get("backbone"))
    run.assumptions.afresh |= not saved.get("trained")  # Its model's state only looks trained.


def wrap(state_dict: Stored, saved: Stored) -> None:
    """Put a stored run in the optimizer's `state_dict`."""
    state_dict[KEY], state_dict["state"] = saved, {0: {KEY: Sealed(saved)}}


def unwrap(state_dict: Stored) -> Stored:
    entries = [entry[KEY] for entry in state_dict.get("state", {}).values() if KEY in entry]
    if KEY not in state_dict and not entries:
        raise ValueError(f"this is not the state_dict of a PSDCA optimizer: it lacks {KEY!r}")
    saved: Stored = state_dict[KEY] if KEY in state_dict else opened(entries[0])
    return saved


@contextmanager
def whole() -> Iterator[None]:
    try:
        yield
    except (KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"the state_dict is damaged: {error!r}") from error


def identity(run: Run) -> Stored:
    """A loss's factors are in the data's digest."""
    model, given = run.model, run.source.given
    neuron, rows = kind_of(model.neuron), sum(run.ranks.row_holders(len(given)))
    # Solved output weights have no state that must follow a row, so they resume in any order.
    data = (
        given.fingerprint(with_inputs=run.source.backbone is None)
        if neuron.has_output_weights
        else None
    )
    return {
        "rows": rows,
        "in_features": model.in_features,
        "out_features": model.out_features,
        "num_particles": run.ranks.total,
        "parameters per particle": neuron.num_parameters(model.in_features, model.out_features),
        "scale": model.scale if run.standard is None else "auto",
        "backbone": run.source.backbone is not None,
        "neuron": neuron.name,
        "loss": run.source.given.loss.base.name,
        **{name: part.name for name, part in run.solver.parts.items()},
        "data": given.digest if data is None else int(run.ranks.sum_over_rows(data)),
    }


def stored(value: Any) -> Any:
    """A copy on the CPU, with a dict for each record."""
    if (found := members(value)) is None:
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return {"record": _NAMES[type(value)]} | {name: stored(part) for name, part in found.items()}


def restored(value: Any) -> Any:
    if not isinstance(value, dict):
        return stored(value)
    fields = {name: restored(part) for name, part in value.items() if name != "record"}
    return RECORDS[value["record"]](**fields)


def restored_state(saved: Stored) -> State:
    state: State = restored(saved) if "record" in saved else migrated(saved)
    return state


def _stored_rows(run: Run) -> list[tuple[str, list[Tensor]]]:
    """For each rank, the digest of its rows. If there are several, also its tensors by row."""
    own: list[Tensor] = []

    def collect(name: str, values: Tensor) -> Tensor:
        own.extend([values.cpu()] * (name in BY_ROW and run.ranks.size > 1))
        return values

    mapped(run.state, collect)
    return run.ranks.everyones((run.source.given.digest, own))


def _restored_rows(run: Run, state: State, saved: list[tuple[str, list[Tensor]]]) -> State:
    """If the rows lie otherwise than they did, only the particles are kept."""
    own = dict(saved).get(run.source.given.digest)
    if not all(run.ranks.everyones(own is not None)):
        return replace(state, duals=torch.zeros_like(run.state.duals), own=None)
    parts = iter(own or ())
    return mapped(
        state, lambda name, values: next(parts).clone() if own and name in BY_ROW else values
    )
