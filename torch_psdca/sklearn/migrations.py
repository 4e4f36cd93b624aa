"""Opens the estimators that formats 2 to 4 pickled.

They had no `neuron`. Unless their model encoded its own columns, it took standardised rows, and
scalers beside it held the standardisation.
"""

import copy
import math
from typing import Any

import numpy as np
import torch

from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.standardisation import Standardisation, two_parts

State = dict[str, Any]


def migrated(state: State, defaults: State) -> State:
    """`defaults` are the estimator's parameters, some of which are newer than the pickle."""
    if "neuron" in state:
        return defaults | state
    old = state
    state = defaults | old
    for name in ("scaler_", "target_scaler_", "_raw", "_reach", "_varied", "_target_varied"):
        state.pop(name, None)
    if any(state[name] is not None for name in ("scale", "lambda1", "lambda2")):
        state["neuron"] = None  # They chose tanh for one output, and gated for several.
    if "classes_" in state:
        state.setdefault("_weighted", np.arange(len(state["classes_"])))
    if "_target_shape" in state:
        state.setdefault("_predictive", None)
    if "model_" in old and not old.get("_raw"):
        maps = _standardisation(old)
        state["model_"].standardisation = maps
        predictive = state.get("_predictive")
        if predictive is not None:
            predictive.model.standardisation = copy.deepcopy(maps)
            predictive.noise.mul_(maps.output_spread)
    return state


def _standardisation(old: State) -> Standardisation:
    """The scalers' maps. A column or a target that never varied has a factor of 0."""
    model: MeanFieldNet = old["model_"]
    maps = Standardisation(model.in_features, model.out_features, model.log_weights)
    reach = old.get("_reach", 2.0)
    scaler = old["scaler_"]
    factor = old.get("_varied", 1.0) * reach / math.sqrt(model.in_features) / scaler.scale_
    maps.input_centre.copy_(two_parts(torch.from_numpy(scaler.mean_)))
    maps.input_factor.copy_(torch.from_numpy(factor))
    maps.deviation.fill_(math.sqrt(old["lambda2_"] / (2 * old["lambda1_"])))
    if "target_scaler_" in old:
        scaler = old["target_scaler_"]
        maps.output_centre.copy_(torch.from_numpy(scaler.mean_))
        maps.output_spread.copy_(torch.from_numpy(old.get("_target_varied", 1.0) * scaler.scale_))
    return maps
