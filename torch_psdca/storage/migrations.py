"""Opens the states of formats 1 to 3. Their features are left behind, and made again."""

import copy
import math
from typing import Any

import torch

from torch_psdca.core.weights import Weights
from torch_psdca.solvers.bounded.modes.watch import Verdict
from torch_psdca.solvers.bounded.reweighting import Reweighting
from torch_psdca.solvers.bounded.transitions import POOL, REWEIGHT, START, TRAVEL
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.metric import Metric
from torch_psdca.solvers.bounded.transport.nystrom import Nystrom
from torch_psdca.solvers.bounded.transport.phases import LEAST_TIME, Pooling, Travelling
from torch_psdca.solvers.state import Info, State
from torch_psdca.solvers.stopping import Drift

Stored = dict[str, Any]


def migrated(old: Stored) -> State:
    old = copy.deepcopy(old)
    transport = old["transport"] if "transport" in old else old["descent"] and _transport(old)
    drift = Drift.start(old["duals"])._replace(ratio=0 if old["plateau"]["level"] else math.inf)
    own: Any = Reweighting(
        drift, old["step_size"], old["pending"], old.get("effort", 1), old["origin"]
    )
    phase = REWEIGHT if len(old["log_weights"]) else START
    if transport:
        phase, own = TRAVEL, Travelling(_motion(transport), transport["level_epochs"])
    if window := transport and transport["drift"]:
        samples, renewal = window.pop("steps"), window.pop("time") / LEAST_TIME
        drift = Drift(**window, age=transport["steps"], samples=samples, renewal=renewal)
        phase, own = POOL, Pooling(own.motion, drift)
    noise = transport["noise"] if transport else old["reading"]["floor"]
    return State(
        positions=old["positions"],
        weights=Weights(old["log_weights"]),
        duals=old["duals"],
        phase=phase,
        own=own,
        epoch=old["epoch"],
        lambdas=tuple(old["lambdas"]),
        work=old["work"],
        info=Info(
            **old["reading"],
            noise=noise,
            resolution=old["reading"]["floor"],
            rise=old["rise"],
            level=drift.level,
        ),
        verdict=Verdict(old["lost"], old["clear_until"]),
    )


def _motion(transport: Stored) -> Motion:
    same = {name: transport[name] for name in Motion._fields if name in transport}
    if old := transport["metric"]:
        inverse = Nystrom(old["basis"], old["rest"])
        same["metric"] = Metric(old["steps"], old["roots"], inverse, old["gain"])
    return Motion(size=transport["count"], **same)


def _transport(old: Stored) -> Stored:
    """Formats 1 and 2 had a descent, in the objective's units. It goes on as travel."""
    descent: Stored = old["descent"]
    decay, zeros = 2 * old["lambdas"][0], torch.zeros_like(old["duals"])
    return descent | {
        "count": len(old["positions"]),
        "positions": old["positions"],
        "velocity": descent["velocity"] / math.sqrt(decay),
        "stiffness": 1 + descent["stiffness"] / decay,
        "trend": zeros,
        "offset": zeros,
        "metric": None,
        "drift": None,
        "steps": 8 * old["epoch"],
        "noise": old["reading"]["floor"],
    }
