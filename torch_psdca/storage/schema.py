"""The stored format. `docs/reference/format.md` describes it.

It holds only tensors and plain Python values, so that default `torch.load` opens it. A record is
stored by the names of its fields. A release that renames one raises VERSION, and migrates the older
versions in `migrations.py`.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_psdca.core import records
from torch_psdca.core.records import Role
from torch_psdca.core.weights import Weights
from torch_psdca.data.backbone import Fingerprint
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.losses import Loss
from torch_psdca.losses.quantile import Quantile
from torch_psdca.network.model import is_trained
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.state import Start, State
from torch_psdca.solvers.stopping import Drift
from torch_psdca.storage.agreement import digits, identity, require_same_problem
from torch_psdca.storage.migrations import Stored, kinds_of_format_4, migrated
from torch_psdca.storage.sealed import Sealed, opened
from torch_psdca.tables.columns import Columns
from torch_psdca.training.run import Run

VERSION = 5
KEY = "psdca"


def record_types(family: Family | type[Family]) -> dict[str, type]:
    """All that a state of this family can hold, by the names that they are stored under."""
    return {"weights": Weights, "start": Start, "drift": Drift, **family.records}


def store(run: Run) -> Stored:
    """A copy of the run, to go under KEY in the optimizer's `state_dict`."""
    return {
        "version": VERSION,
        "identity": identity(run),
        "digits": digits(run),
        "seed": run.solver.seed,
        "idle_steps": run.idle_steps,
        "trained": is_trained(run.model),
        "standardisation": None if run.standard is None else run.standard.stored(),
        "columns": run.source.columns._replace(levels=()).stored(),
        "rows_a_seed": run.source.draws and run.source.draws.rows_a_seed,
        "smoothing": _smoothing(run.source.given.loss.base),
        "backbone": run.fingerprint.digest,
        "basis": _copied(run.basis),
        "state": stored_state(run, run.state),
        "rows": _stored_rows(run),
    }


def check(run: Run, state_dict: Stored) -> None:
    """Raise unless this optimizer `state_dict` belongs to a run like `run`."""
    saved = unwrap(state_dict)
    if saved["version"] > VERSION:
        raise ValueError(
            f"the checkpoint has format version {saved['version']}, but this torch-psdca reads "
            f"up to version {VERSION}. Upgrade it"
        )
    rereading = copy.copy(run)
    rereading.source = _source(run, saved)
    require_same_problem(rereading, saved["identity"], saved.get("digits"))


def restore(run: Run, saved: Stored) -> None:
    """Nothing changes unless all of it is sound."""
    source = _source(run, saved)
    base = source.given.loss.base
    if isinstance(base, Quantile):
        source = source.smoothed_as(replace(base, **saved["smoothing"]))
    state = restored_state(run, saved["state"], saved)
    if saved.get("rows"):
        state = _with_own_rows(run, state, saved["rows"], source.given.digest)
    basis = _copied(saved["basis"])
    seed = saved["seed"]
    idle_steps = saved["idle_steps"]
    maps = saved.get("standardisation")
    standard = Standard.restored(maps) if maps else None
    _require_sound(run, state, standard, basis)

    run.source = source
    run.restandardise(standard)
    run.restore(state, basis=basis, seed=seed, idle_steps=idle_steps)
    run.fingerprint = Fingerprint(saved.get("backbone"))
    if not saved.get("trained"):  # The model that comes with it will only look trained.
        run.starts_warm = False


def stored_state(run: Run, state: State) -> Stored:
    """With the particles of all ranks."""
    names = {kind: name for name, kind in record_types(run.family).items()}
    stored: Stored = _stored(run.whole(state), names)
    return stored


def restored_state(run: Run, stored: Stored, saved_run: Stored) -> State:
    """A state that was `stored` along with this run, in whichever format that has."""
    state: State = _restored(migrated(stored, saved_run), record_types(run.family))
    return state


def wrap(state_dict: Stored, saved: Stored) -> None:
    """Put a stored run in the optimizer's `state_dict`."""
    state_dict[KEY] = saved
    state_dict["state"] = {0: {KEY: Sealed(saved)}}


def unwrap(state_dict: Stored) -> Stored:
    if KEY in state_dict:
        return dict(state_dict[KEY])
    for entry in state_dict.get("state", {}).values():  # Some tools keep only this key.
        if KEY in entry:
            return dict(opened(entry[KEY]))
    raise ValueError(f"this is not the state_dict of a PSDCA optimizer: it lacks {KEY!r}")


@contextmanager
def damage_explained() -> Iterator[None]:
    try:
        yield
    except (KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"the state_dict is damaged: {error!r}") from error


def _source(run: Run, saved: Stored) -> Source:
    """The run's, with its table read and its rows drawn as the stored run did."""
    if run.source.table is None:
        return run.source.drawn_by(saved.get("rows_a_seed"))
    if "columns" in saved:
        columns = Columns.restored(saved["columns"])
    else:
        columns = Columns(kinds=kinds_of_format_4(saved))
    try:
        return run.source.read_as(columns)
    except ValueError as error:
        raise ValueError(f"the checkpoint is from another problem: {error}") from error


def _smoothing(loss: Loss) -> Stored | None:
    return {"width": loss.width, "tilts": loss.tilts} if isinstance(loss, Quantile) else None


def _stored(value: Any, names: Mapping[type, str]) -> Any:
    fields = records.members(value)
    if fields is None:
        return _copied(value)
    stored_fields = {name: _stored(part, names) for name, part in fields.items()}
    return {"record": names[type(value)], **stored_fields}


def _restored(value: Any, types: Mapping[str, type]) -> Any:
    if not isinstance(value, dict):
        return _copied(value)
    fields = {name: _restored(part, types) for name, part in value.items() if name != "record"}
    return types[value["record"]](**fields)


def _copied(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _require_sound(run: Run, state: State, standard: Standard | None, basis: Tensor | None) -> None:
    inputs = run.model.in_features if standard is None else len(standard.maps.input_factor)
    width = run.family.position_width(inputs)
    if basis is not None:
        width -= len(basis) - basis.shape[1]
    expected = {
        "duals": (state.duals, run.state.duals.shape),
        "positions": (state.positions, (state.active, width if state.active else 0)),
        "log_weights": (state.weights.values, (state.active,)),
    }
    for name, (values, shape) in expected.items():
        if values.shape != shape or not values.isfinite().all():
            raise ValueError(f"the state_dict is damaged: its {name} are misshapen or not finite")


def _is_by_row(role: Role) -> bool:
    return Role.BY_ROW in role


def _stored_rows(run: Run) -> list[tuple[str, list[Tensor]]]:
    """The digest of each rank's rows. If the ranks differ in them, also its tensors by row."""
    own = []
    if run.ranks.share_rows:
        own = [_copied(values) for values in records.tensors(run.state, _is_by_row)]
    return run.ranks.row_holders((run.source.given.digest, own))


def _with_own_rows(
    run: Run, state: State, saved: list[tuple[str, list[Tensor]]], digest: str
) -> State:
    """If the rows lie otherwise than they did, only what holds nothing by row is kept."""
    own = dict(saved).get(digest)
    if not all(run.ranks.row_holders(own is not None)):
        phase_state = (
            Start() if records.tensors(state.phase_state, _is_by_row) else state.phase_state
        )
        return replace(state, duals=torch.zeros_like(run.state.duals), phase_state=phase_state)
    if not own:
        return state
    return records.with_tensors(state, _is_by_row, map(_copied, own))
