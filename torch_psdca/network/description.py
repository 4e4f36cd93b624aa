"""What a model's `state_dict` says beyond its tensors, and how a model takes that on."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_psdca.arguments import positive
from torch_psdca.network.standardisation import Standardisation
from torch_psdca.tables.columns import Columns

if TYPE_CHECKING:
    from torch_psdca.network.model import MeanFieldNet


def describe(model: "MeanFieldNet", state: dict[str, Any], prefix: str, _: Any) -> None:
    state[prefix + "scale"] = torch.tensor(model.scale, dtype=torch.float64, device="cpu")
    state[prefix + "layout"] = torch.tensor(model.layout, device="cpu")
    if model._columns != Columns():
        state[prefix + "columns"] = model._columns.stored()
    if model._levels:
        state[prefix + "quantiles"] = torch.tensor(model._levels, dtype=torch.float64, device="cpu")


def adopt_description(model: "MeanFieldNet", state: dict[str, Any], prefix: str, *_: Any) -> None:
    scale = _taken(state, prefix + "scale")
    layout = _taken(state, prefix + "layout")
    columns = _taken(state, prefix + "columns")
    levels = _taken(state, prefix + "quantiles")
    particles = state.get(prefix + "particles")
    start = prefix + "standardisation."
    maps = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
    is_encoded = any(name.startswith("encoding.") and maps[name].numel() for name in maps)
    if particles is None or not _can_hold(model, particles, is_encoded):
        return  # PyTorch reports that, and the model must stay as it is.
    saved = model.layout if layout is None else layout.round().long().tolist()
    if saved != model.layout:
        raise RuntimeError(
            f"the state_dict has in_features, out_features and a neuron's code of {saved}, but "
            f"this model has {model.layout}. Use MeanFieldNet.from_state_dict"
        )
    if scale is not None:
        model.scale = positive("the state_dict's scale", scale)
    elif model.standardisation is not None and not model._has_open_scale:
        warnings.warn(
            f'this state_dict holds no scale, so a model with scale="auto" takes {model.scale:g}. '
            "Build the model with the scale that it was trained with",
            stacklevel=2,
        )
    restored = Standardisation.of(maps) if maps else None
    if restored is not None:
        for name in maps:
            del state[start + name]
        state.update(restored.state_dict(prefix=start))
        restored.to(model.particles.device, model.particles.dtype)
    model.standardisation = restored
    model._has_open_scale &= restored is not None and not restored.is_filled
    model._signature = torch.zeros_like(model._signature)
    model._columns = Columns() if columns is None else Columns.restored(columns)
    model._levels = () if levels is None else tuple(levels.tolist())
    resize(model, particles.shape[1])


def _taken(state: dict[str, Any], key: str) -> Any:
    """Its value, or None if it has none or a stand-in."""
    value = state.pop(key, None)
    return None if isinstance(value, Tensor) and not value.numel() else value


def _can_hold(model: "MeanFieldNet", particles: Tensor, is_encoded: bool) -> bool:
    if is_encoded or model._columns.kinds:  # An encoding sets the length of a particle.
        return particles.shape[:1] == model.particles.shape[:1]
    return particles.shape[:2] == model.particles.shape


def resize(model: "MeanFieldNet", width: int) -> None:
    """For another encoding."""
    if width != model.particles.shape[1]:
        model.particles.data = model.particles.new_zeros(model.num_particles, width)
        model.particles.grad = None
