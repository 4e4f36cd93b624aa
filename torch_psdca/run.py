"""Keeps a solver's state, the training set and the user's model in step with one another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_psdca import monitor
from torch_psdca.certificate import Certificate, certify
from torch_psdca.chunks import Chunked
from torch_psdca.feature_maps import Autograd, ClosedForm, FeatureMap, principal_directions
from torch_psdca.features import Features
from torch_psdca.memory import Budget
from torch_psdca.model import MeanFieldNet
from torch_psdca.neurons import BuiltIn
from torch_psdca.potential import Cloud, Potential
from torch_psdca.problem import Problem
from torch_psdca.randomness import Purpose, stream
from torch_psdca.record import Record
from torch_psdca.samplers.momentum import Momentum
from torch_psdca.scouts import Scouts
from torch_psdca.solver import Solver
from torch_psdca.state import State
from torch_psdca.training_set import TrainingSet
from torch_psdca.weights import Weights

WRITTEN_AT_ONCE = 512  # Particles. Fewer take less memory, in more operations.

T = TypeVar("T")


@contextmanager
def plain_mode(model: MeanFieldNet) -> Iterator[None]:
    """Shut out the caller's grad mode, inference mode and autocast."""
    device_type = model.particles.device.type
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device_type, enabled=False):
        yield


def require_full_precision(model: MeanFieldNet) -> None:
    if model.particles.dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"PSDCA needs float32 or float64 particles, got {model.particles.dtype}: half "
            "precision is too coarse for its Metropolis test. Call model.float(), and use "
            "autocast for a fast forward pass"
        )


class Run:
    """The one mutable object of a training run.

    Attributes:
        basis: The rotation in which `state` holds its positions, or None if there is none (yet).
        idle_steps: The steps left in a DataLoader's present pass.
        leads: Whether this process shows progress and writes files. `sharding/` has other ones.
    """

    leads = True

    def __init__(self, budget: Budget, data: TrainingSet, solver: Solver) -> None:
        self.model, self.budget, self.data, self.solver = budget.model, budget, data, solver
        duals = data.targets.new_zeros(len(data.inputs), self.model.out_features)
        self.restore(State.initial(duals, solver.sampler.step_size), None, solver.seed, 0)

    def restore(self, state: State, basis: Tensor | None, seed: int, idle_steps: int) -> None:
        """Go on from another state. The model changes at the next commit."""
        self.state, self.basis, self.idle_steps = state, basis, idle_steps
        self.solver = replace(self.solver, seed=seed)
        self._bound: tuple[FeatureMap, Tensor] | None = None
        self._written: tuple[Cloud, Tensor] | None = None

    def lead(self, compute: Callable[[], T]) -> T:
        """What the leading process computes."""
        return compute()

    def require_same(self, values: dict[str, Any]) -> None:
        """Raise if another process of the run has other values."""

    def show_loaded(self, problem: Callable[[], Problem]) -> None:
        """Called after a load. One process's user loads the model's own state."""

    def whole(self, state: State) -> State:
        """With the particles of all processes."""
        return state

    def whole_model(self) -> MeanFieldNet:
        """With the particles of all processes. Here that is the user's own."""
        return self.model

    def problem(self, lambda1: float, lambda2: float) -> Problem:
        """The problem on the model's present device and dtype. The state follows it there."""
        like = self.model.particles
        if self._bound is None or not _alike(self._bound[0].inputs, like):
            require_full_precision(self.model)
            self.budget.require_room(len(self.data.inputs))
            whole = self._feature_map(self.data.inputs.to(like))
            chunk = self.budget.chunk(len(self.data.inputs))
            feature_map = whole if chunk is None else Chunked(whole, chunk)
            # Rounded as the inputs are, so float64 data gives what its float32 form gives.
            targets = self.data.targets.to(like).double()
            self.state, self._bound = self.placed(self.state, feature_map), (feature_map, targets)
        return Problem(*self._bound, self.data.loss, lambda1, lambda2)

    def placed(self, state: State, feature_map: FeatureMap) -> State:
        like = feature_map.inputs
        positions, features = state.cloud.positions.to(like), state.cloud.features
        held = isinstance(features, Features) and features.num_rows > 0
        wanted = state.cloud.positions.dtype == like.dtype and not isinstance(feature_map, Chunked)
        if held and wanted:
            features = features.like(part.to(like) for part in features)
        elif state.epoch:
            features = feature_map.features(positions)
        return replace(
            state.with_duals_on(like.device),
            cloud=Cloud(positions, features),
            descent=state.descent and state.descent.to(like),
        )

    def commit(self, problem: Problem, state: State, idle_steps: int = 0) -> None:
        """Make `state` the current one, and show it in the model."""
        model = self.model
        log_weights = self._own_weights(state).shared(model.num_particles)
        log_weights = log_weights.to(model.log_weights.dtype)
        moved = self._written is None or self._written[0] is not state.cloud

        def write() -> None:
            if moved:
                self._write_particles(problem, state)
            model.log_weights.copy_(log_weights)
            self.state, self.idle_steps = state, idle_steps
            self._written = (state.cloud, log_weights)
            torch.clear_autocast_cache()

        try:
            write()
        except BaseException:
            write()  # Ctrl-C must not leave new particles with old weights.
            raise

    def require_own_weights(self) -> None:
        """Catch DistributedDataParallel, which copies rank 0's buffers to the other ranks."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and torch.distributed.get_world_size() > 1 and self._written is not None:
            weights = self.model.log_weights
            if not torch.equal(weights.float(), self._written[1].to(weights).float()):
                raise RuntimeError(
                    "the model's log_weights were overwritten between steps, as "
                    "DistributedDataParallel does with another rank's. PSDCA gains nothing from "
                    "it: train without the wrapper, or give every rank the same data and seed"
                )

    def record(self, problem: Problem) -> Record:
        state = self.state if self.state.epoch else self._at_prior(problem)
        return Record(
            epoch=state.epoch,
            duality_gap=state.reading.gap,
            gap_floor=state.reading.floor,
            loss=float(problem.loss.value(self._predictions(state), problem.targets).mean()),
            dual_rise=state.rise,
            effective_sample_size=float(state.weights.effective_size),
            active_particles=self.state.active,
            acceptance_rate=state.reading.acceptance,
            gradient_evaluations=state.work,
        )

    def certify(self, problem: Problem) -> Certificate:
        return self._certify(problem, self.state)

    def _certify(self, problem: Problem, state: State) -> Certificate:
        state = state if state.epoch else self._at_prior(problem)
        generator = stream(self.solver.seed, Purpose.CERTIFICATE, state.epoch, state.duals.device)
        scouts = Scouts(problem, state.duals, generator)
        shares = self.data.weighted(state.duals.new_ones(self.data.given_rows, 1))
        return certify(scouts, state.cloud, state.weights, self.solver.num_particles, shares)

    def _predictions(self, state: State) -> Tensor:
        return state.cloud.features.combine(state.weights.values)

    def _own_weights(self, state: State) -> Weights:
        return state.weights

    def _own(self, generator: torch.Generator) -> torch.Generator:
        return generator

    def _write_particles(self, problem: Problem, state: State) -> None:
        """The active particles in the user's coordinates, and then copies of them in turn."""
        rows, positions = self.model.particles, state.cloud.positions
        generator = stream(self.solver.seed, Purpose.UNSEEN_DIRECTIONS, state.epoch, rows.device)
        generator = self._own(generator)
        for start in range(0, len(positions), WRITTEN_AT_ONCE):
            part = positions[start : start + WRITTEN_AT_ONCE]
            particles = problem.feature_map.particles(part, problem.prior_std, generator)
            rows[start : start + len(part)] = particles
        whole, rest = divmod(len(rows), len(positions))
        rounds = rows[: len(rows) - rest].unflatten(0, (whole, -1))
        rounds[1:] = rounds[0]
        rows[len(rows) - rest :] = rows[:rest]

    def _at_prior(self, problem: Problem) -> State:
        """A stand-in for the state before the first step, which has no particles to measure."""
        duals, count = self.state.duals, self.solver.num_particles
        generator = stream(self.solver.seed, Purpose.PRIOR_GAP, 0, duals.device)
        cloud = Potential(problem, duals).draw_prior(count, generator)
        weights = Weights.equal(count, duals.device)
        gap, floor = monitor.gap_and_floor(problem, cloud.features, weights, duals)
        reading = self.state.reading._replace(gap=float(gap), floor=float(floor))
        return replace(self.state, cloud=cloud, weights=weights, reading=reading)

    def _feature_map(self, inputs: Tensor) -> Autograd | ClosedForm:
        model = self.model
        if not (isinstance(model.neuron, BuiltIn) and isinstance(self.solver.sampler, Momentum)):
            return Autograd(model.neuron, inputs, model.out_features, model.scale)
        if self.basis is None:
            self.basis = principal_directions(inputs).to(inputs.dtype)
        basis = self.basis.to(inputs.device)
        return ClosedForm.rotate(model.neuron, inputs, basis, model.out_features, model.scale)


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.dtype == second.dtype
