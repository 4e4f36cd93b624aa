"""The stored format. `docs/checkpoints.md` describes it.

It holds only tensors and plain Python values, so that default `torch.load` opens it. A release
that changes it raises VERSION, and migrates the older versions in `restore`.
"""

import copy
import os
import pickle
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from torch_psdca.descent import Descent
from torch_psdca.features import Features, no_features
from torch_psdca.losses import Loss
from torch_psdca.losses.regression import Huber
from torch_psdca.losses.scaled import base_of
from torch_psdca.plateau import Plateau
from torch_psdca.potential import Cloud
from torch_psdca.run import Run
from torch_psdca.state import Reading, State
from torch_psdca.training import Progress
from torch_psdca.weights import Weights

VERSION = 2
KEY = "psdca"

Stored = dict[str, Any]


def store(run: Run) -> Stored:
    """A copy of the run, to go under KEY in the optimizer's `state_dict`."""
    return {
        "version": VERSION,
        "identity": identity(run),
        "seed": run.solver.seed,
        "idle_steps": run.idle_steps,
        "basis": None if run.basis is None else run.basis.clone(),
        "state": _store_state(run.whole(run.state)),
    }


def check(run: Run, state_dict: Stored) -> None:
    """Raise unless this optimizer `state_dict` belongs to a run like `run`."""
    if KEY not in state_dict:
        raise ValueError(f"this is not the state_dict of a PSDCA optimizer: it lacks {KEY!r}")
    stored = state_dict[KEY]
    if stored["version"] > VERSION:
        raise ValueError(
            f"the checkpoint has format version {stored['version']}, but this torch-psdca reads "
            f"up to version {VERSION}. Upgrade it"
        )
    saved = stored["identity"]
    differences = [
        "the data's values or their order, or the weights in the loss"
        if name == "data"
        else f"{name} ({saved[name]} in the checkpoint, {value} here)"
        for name, value in identity(run).items()
        if saved[name] != value
    ]
    if differences:
        listed = "; ".join(differences)
        raise ValueError(f"the checkpoint is from another problem. It differs in {listed}")


def restore(run: Run, stored: Stored) -> None:
    basis = None if stored["basis"] is None else stored["basis"].clone()
    run.restore(_restore_state(stored["state"]), basis, stored["seed"], stored["idle_steps"])


def epoch(state_dict: Stored) -> int:
    return int(state_dict[KEY]["state"]["epoch"])


def write_file(path: Path, model: Stored, optimizer: Stored, progress: Progress) -> None:
    """Replace the file at `path` atomically."""
    marks = [_store_state(mark) for mark in progress.marks]
    fit = {"epochs": progress.epochs, "marks": marks, "finished": progress.finished}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"model": model, "optimizer": optimizer, "fit": fit}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the real one.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise cause or error from None
        message = f"{cause.strerror or cause}. The last checkpoint is intact"
        raise OSError(cause.errno, message, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read_file(path: Path, run: Run) -> tuple[Stored, Stored, Progress]:
    """The model's and the optimizer's `state_dict`, and how far the saving call had come."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            model, optimizer, fit = saved["model"], saved["optimizer"], saved["fit"]
        except (
            pickle.UnpicklingError,
            EOFError,
            OSError,
            RuntimeError,
            LookupError,
            TypeError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint written by fit. Choose another path"
            ) from error
    check(run, optimizer)
    marks = tuple(_restore_state(mark) for mark in fit["marks"])
    return model, optimizer, Progress(fit["epochs"], marks, fit["finished"])


def identity(run: Run) -> Stored:
    model = run.model
    return {
        "rows": len(run.data.inputs),
        "in_features": model.in_features,
        "out_features": model.out_features,
        "num_particles": run.solver.num_particles,
        "parameters per particle": model.particles.shape[1],
        "scale": model.scale,
        "neuron": type(model.neuron).__name__.lower(),
        "loss": _loss_name(run.data.loss),
        "sampler": type(run.solver.sampler).__name__.lower(),
        "dual_update": type(run.solver.dual_update).__name__.lower(),
        "data": run.data.digest,
    }


def _loss_name(loss: Loss) -> str:
    """Its factors are in the data's digest."""
    base = base_of(loss)
    return f"huber({base.delta})" if isinstance(base, Huber) else type(base).__name__.lower()


def _store_state(state: State) -> Stored:
    stored = {field.name: getattr(state, field.name) for field in fields(state)}
    cloud, weights = stored.pop("cloud"), stored.pop("weights")
    features = cloud.features if isinstance(cloud.features, Features) else no_features()
    return stored | {
        "positions": cloud.positions.clone(),
        # Recomputed features can differ in the last bit, which would change a resumed run.
        "activations": features.activations.clone(),
        "gates": features.gates.clone(),
        "log_weights": weights.log.clone(),
        "duals": state.duals.clone(),
        "reading": state.reading._asdict(),
        "plateau": state.plateau._asdict(),
        "descent": None if state.descent is None else copy.deepcopy(state.descent._asdict()),
    }


def _restore_state(stored: Stored) -> State:
    values: Stored = copy.deepcopy(stored)
    descent = values.pop("descent")
    features = Features(values.pop("activations"), values.pop("gates"))
    return State(
        cloud=Cloud(values.pop("positions"), features),
        weights=Weights(values.pop("log_weights")),
        lambdas=tuple(values.pop("lambdas")),
        reading=Reading(**values.pop("reading")),
        plateau=Plateau(**values.pop("plateau")),
        descent=None if descent is None else Descent(**descent),
        **values,
    )
