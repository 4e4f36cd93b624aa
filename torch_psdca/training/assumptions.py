"""Warns, once each, where a run has left what its mathematics or its user assumes."""

import warnings
from typing import Any

import torch

from torch_psdca.core.randomness import normal
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet, is_trained
from torch_psdca.network.neurons import kind_of
from torch_psdca.solvers.bounded.exploration import steepest_column
from torch_psdca.solvers.bounded.feature_maps import Autograd
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.tables.tensors import Names

BOUND_EVERY = 8  # Epochs between checks of a user's neuron. Fewer wait more for a GPU.


class Assumptions:
    def __init__(self, model: MeanFieldNet, columns: Names) -> None:
        self._model, self._columns, self._neuron = model, columns, kind_of(model.neuron)
        self.afresh = False  # Whether the run knows that it replaces a trained model's particles.
        self._said: set[str] = set()
        self._lambdas: tuple[float, float] | None = None

    def before_start(self) -> None:
        if not self.afresh and is_trained(self._model):
            self._say(
                "afresh",
                "this optimizer starts afresh, and replaces the trained or loaded particles with "
                "draws from the prior. To go on training, pass warm_start=True, or load the "
                "optimizer's state_dict too",
            )

    def before_step(self, problem: Problem, data: TrainingSet, state: State) -> None:
        if not self._model.particles.requires_grad:
            self._say(
                "frozen",
                "the model's particles have requires_grad=False, but PSDCA uses no autograd on "
                "them and moves them all the same. To freeze the model, do not call step or fit",
            )
        if self._lambdas is None:
            self._check_independence(problem, data)
        if self._lambdas != problem.lambdas:
            self._lambdas = problem.lambdas
            self._say("steep", self.unexplorable(problem, data))
        if state.active and state.epoch % BOUND_EVERY == 0:
            self.bounded(problem, state)

    def unexplorable(self, problem: Problem, data: TrainingSet) -> str | None:
        if (
            self._neuron.has_output_weights
            or (column := steepest_column(problem, inputs := data.inputs.whole())) is None
        ):
            return None
        name = f"{column} ({self._columns[column]!r})" if self._columns else column
        size = float(inputs[:, column].double().square().mean().sqrt())
        return (
            f"The inputs are too large for the particles to explore, so the gap may be far too "
            f"small. The largest is column {name}, counted from 0, with values of about {size:.2g} "
            f"against a prior deviation of {problem.prior_std:.2g}. Give MeanFieldNet "
            'scale="auto", standardise the inputs, or lower lambda2/lambda1'
        )

    def bounded(self, problem: Problem, state: State, always: bool = False) -> bool:
        """Whether the neuron has stayed within ±1. It warns the first time, or `always`."""
        if self._neuron.closed_form or self._neuron.has_output_weights:
            return True
        blocks = problem.cloud(state.positions).features.blocks()
        peak = float(torch.stack([block.activations.abs().max() for _, block in blocks]).max())
        if peak > 1 + 1e-6:
            if always:
                self._said.discard("bound")
            self._say(
                "bound",
                f"the neuron has left its bound of ±1, and reaches {peak:.3g}. The certificate "
                "relies on that bound, so it gives no prediction_error. Bound the neuron and use "
                "the model's scale for larger outputs, or pass Readout(neuron)",
            )
        return "bound" not in self._said

    def _check_independence(self, problem: Problem[Any], data: TrainingSet) -> None:
        if self._neuron.closed_form:
            return
        inputs = next(iter(data.inputs))[:24].to(problem.feature_map.inputs)
        feature_map = Autograd(self._neuron, inputs, self._model.out_features, 1.0)
        generator = torch.Generator(feature_map.inputs.device).manual_seed(0)
        draws = problem.prior_std * normal((24, feature_map.width), feature_map.inputs, generator)
        whole = feature_map.features(draws).dense()[:16, :16]
        part = feature_map.on_rows(slice(16)).features(draws[:16]).dense()
        # Rounding can flip a few values of a neuron that has jumps.
        if ((whole - part).abs() > 1e-3 * whole.abs().max()).float().mean() > 0.05:
            self._say(
                "mixed",
                "the neuron's value for one particle and one row depends on the others, or is "
                "random, as with batch norm or dropout. The gap means nothing for such a neuron",
            )

    def _say(self, kind: str, message: str | None) -> None:
        if message and kind not in self._said:
            self._said.add(kind)
            warnings.warn(message, stacklevel=4)
