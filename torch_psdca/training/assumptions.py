"""Warns, once each, where a run has left what its mathematics or its user assumes."""

import warnings

from torch_psdca.core.randomness import fixed_stream, normal
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.tables.frames import Names


class Assumptions:
    check_every = 8  # Epochs between checks of a user's neuron. Fewer wait more for a GPU.

    def __init__(self, family: Family, columns: Names = None) -> None:
        self._family = family
        self._columns = columns
        self._said: set[str] = set()
        self._checked_lambdas: tuple[float, float] | None = None

    def before_step(self, problem: Problem, data: TrainingSet, state: State) -> None:
        is_first_step = self._checked_lambdas is None
        if is_first_step and not self._is_pointwise(problem, data):
            self._say(
                "mixed",
                "the neuron's value for one particle and one row depends on the others, or is "
                "random, as with batch norm or dropout. The gap means nothing for such a neuron",
            )
        if self._checked_lambdas != problem.lambdas:
            self._checked_lambdas = problem.lambdas
            self._say("steep", self.unexplorable(problem, data))
        if state.active and state.epoch % self.check_every == 0:
            self.check_promise(problem, state)

    def unexplorable(self, problem: Problem, data: TrainingSet) -> str | None:
        return self._family.unexplorable(problem, data, self._columns)

    def check_promise(self, problem: Problem, state: State, warn_again: bool = False) -> bool:
        """Whether the neuron has kept, all through the run, to what its family relies on."""
        message = self._family.broken_promise(problem, state)
        if message and warn_again:
            self._said.discard("promise")
        self._say("promise", message)
        return "promise" not in self._said

    def _is_pointwise(self, problem: Problem, data: TrainingSet) -> bool:
        """Whether a user's neuron gives some particles and rows the same among others as alone."""
        neuron = self._family.neuron
        if neuron.closed_form:
            return True
        together = 24
        alone = 16
        outputs = self._family.model.out_features
        inputs = next(iter(data.inputs))[:together].to(problem.like)
        shape = (together, neuron.num_parameters(inputs.shape[1], outputs))
        draws = problem.prior_std * normal(shape, inputs, fixed_stream(inputs.device))
        among_others = neuron.factors(draws, inputs, outputs).dense()[:alone, :alone]
        by_themselves = neuron.factors(draws[:alone], inputs[:alone], outputs).dense()
        differs = (among_others - by_themselves).abs() > 1e-3 * among_others.abs().max()
        # Rounding can flip a few values of a neuron that has jumps.
        return not differs.float().mean() > 0.05

    def _say(self, kind: str, message: str | None) -> None:
        if message and kind not in self._said:
            self._said.add(kind)
            warnings.warn(message, stacklevel=4)
