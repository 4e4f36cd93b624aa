"""Brings a stored state of any earlier format up to today's.

Each step maps plain dicts to plain dicts, so none depends on today's classes.
"""

import math
from typing import Any

import torch

Stored = dict[str, Any]


def migrated(state: Stored, saved_run: Stored) -> Stored:
    """A `state` that was stored along with `saved_run`. Neither is changed."""
    version = saved_run["version"]
    if version <= 2:
        state = _format_3(state)
    if version <= 3:
        state = _format_4(state)
    if version <= 4:
        # Only solved output weights stored the digests of their rows.
        state = _solved_5(state) if saved_run.get("rows") else _bounded_5(state)
    return state


def kinds_of_format_4(saved_run: Stored) -> tuple[str, ...] | None:
    """Those of its table's columns, which only the encoding shows. None if it had no table."""
    maps = saved_run.get("standardisation") or {}
    if "encoding.number_column" not in maps:
        return None
    uses = maps["encoding.number_column"].tolist()  # A date gave several numbers, and a text none.
    columns = range(saved_run["identity"]["in_features"])
    return tuple({0: "text", 1: "number"}.get(uses.count(column), "date") for column in columns)


def _format_3(old: Stored) -> Stored:
    """Formats 1 and 2 had a descent, in the objective's units. It goes on as travel."""
    descent = old["descent"]
    if not descent:
        return old | {"transport": None}
    decay = 2 * old["lambdas"][0]
    zeros = torch.zeros_like(old["duals"])
    steps_an_epoch = 8
    transport = descent | {
        "count": len(old["positions"]),
        "positions": old["positions"],
        "velocity": descent["velocity"] / math.sqrt(decay),
        "stiffness": 1 + descent["stiffness"] / decay,
        "trend": zeros,
        "offset": zeros,
        "metric": None,
        "drift": None,
        "steps": steps_an_epoch * old["epoch"],
        "noise": old["reading"]["floor"],
    }
    return old | {"transport": transport}


def _format_4(old: Stored) -> Stored:
    """Format 3 held the fields of all phases side by side. Its features are left behind."""
    transport = old["transport"]
    zeros = torch.zeros_like(old["duals"])
    ratio = 0 if old["plateau"]["level"] else math.inf
    drift: Stored = {"record": "drift", "total": zeros, "squares": zeros, "ratio": ratio}
    if not len(old["log_weights"]):
        own = None
    elif not transport:
        own = {
            "record": "reweighting",
            "drift": drift,
            "step_size": old["step_size"],
            "pending": old["pending"],
            "effort": old.get("effort", 1),
            "origin": old["origin"],
        }
    elif not transport["drift"]:
        level_epochs = transport["level_epochs"]
        own = {"record": "travelling", "motion": _motion(transport), "level_epochs": level_epochs}
    else:
        drift = _window(transport)
        own = {"record": "pooling", "motion": _motion(transport), "drift": drift}
    floor = old["reading"]["floor"]
    return {
        "positions": old["positions"],
        "weights": {"record": "weights", "log": old["log_weights"]},
        "duals": old["duals"],
        "own": own,
        "held": False,
        "epoch": old["epoch"],
        "lambdas": tuple(old["lambdas"]),
        "work": old["work"],
        "info": old["reading"]
        | {
            "noise": transport["noise"] if transport else floor,
            "resolution": floor,
            "rise": old["rise"],
            "level": drift["ratio"] <= 1,
        },
        "verdict": {"record": "verdict", "lost": old["lost"], "clear_until": old["clear_until"]},
    }


def _motion(transport: Stored) -> Stored:
    same = "positions velocity trend stiffness offset steps expiry pace energy".split()  # noqa: SIM905
    motion = {"record": "motion", "size": transport["count"], "metric": None}
    motion |= {name: transport[name] for name in same if name in transport}
    old = transport["metric"]
    if old:
        motion["metric"] = {
            "record": "metric",
            "steps": old["steps"],
            "roots": old["roots"],
            "inverse": {"record": "nystrom", "basis": old["basis"], "rest": old["rest"]},
            "gain": old["gain"],
        }
    return motion


def _window(transport: Stored) -> Stored:
    window = _renamed(transport["drift"], steps="samples", time="renewal")
    time_to_renew = 5.0
    renewal = window["renewal"] / time_to_renew
    return window | {"record": "drift", "age": transport["steps"], "renewal": renewal}


def _bounded_5(old: Stored) -> Stored:
    """Format 4 had one state and one info for both families, with the fields of both."""
    state = _shared_5(old)
    state = _renamed(state, held="is_held")
    info = _renamed(state["info"], noise="independent_floor", resolution="fitted_floor")
    info.pop("response", None)
    phase = state["phase_state"]
    if phase["record"] == "reweighting":
        phase = _renamed(phase, pending="pending_rows", origin="fewest_since_prior")
    return state | {
        "record": "bounded_state",
        "info": info | {"record": "bounded_info"},
        "phase_state": phase,
    }


def _solved_5(old: Stored) -> Stored:
    """In format 4 both of this family's phases had the same record."""
    state = _without(_shared_5(old), "held", "verdict")
    info = _without(state["info"], "noise", "resolution", "rise")
    phase = state["phase_state"]
    if phase["record"] == "solved":
        name = "solved_pooling" if old["phase"] == "pool" else "solved_travelling"
        phase = phase | {"record": name, "particles": _without(phase["particles"], "mean_square")}
    return state | {
        "record": "solved_state",
        "info": info | {"record": "solved_info"},
        "phase_state": phase,
    }


def _shared_5(old: Stored) -> Stored:
    info = _renamed(old["info"], judged="ends_stretch", level="has_plateaued", steady="is_steady")
    phase_state = old["own"] or {"record": "start"}
    return _without(old, "own", "phase") | {"info": info, "phase_state": phase_state}


def _renamed(record: Stored, **new_names: str) -> Stored:
    return {new_names.get(name, name): value for name, value in record.items()}


def _without(record: Stored, *names: str) -> Stored:
    return {name: value for name, value in record.items() if name not in names}
