"""Keeps a solver's state, the training set and the user's model in step with one another."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.data.backbone import Fingerprint
from torch_psdca.data.memory import Budget, alike, workplace
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet, columns_of, is_trained, with_particles
from torch_psdca.solvers.base import Solver
from torch_psdca.solvers.bounded.transitions import Event
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.tables.tensors import require_same_columns
from torch_psdca.training import binding
from torch_psdca.training.assumptions import Assumptions
from torch_psdca.training.context import require_full_precision
from torch_psdca.training.record import Record
from torch_psdca.training.writing import Writer


class Hyperparameters(NamedTuple):
    """What a user may change between steps, in `param_groups`."""

    lambda1: float
    lambda2: float
    lr: float = 1.0


class Run:
    """The one mutable object of a training run.

    Attributes:
        data: The rows as the solver sees them: after the backbone, and under `standard`.
        fingerprint: That of the backbone which `state` was last brought up to.
        basis: The rotation in which `state` holds its positions, or None if there is none (yet).
        idle_steps: The steps left before the next epoch, in a DataLoader's pass.
        lambdas: Every pair that the run has had. With the seed, they tell its own checkpoints.
    """

    def __init__(
        self,
        budget: Budget,
        source: Source,
        rows: TrainingSet,
        standard: Standard | None,
        solver: Solver,
        warm: bool = False,
    ) -> None:
        self.model, self.budget, self.source, self.solver = budget.model, budget, source, solver
        self.ranks, self.warm = solver.ranks, warm
        self.assumptions = Assumptions(self.model, source.model_columns.names)
        self.lambdas: set[tuple[float, float]] = set()
        self.standard, self.data = standard, source.checked(rows, standard)
        self.fingerprint = self._rows_at = self.present_backbone()
        duals = rows.loss.targets.new_zeros(len(rows), self.model.out_features)
        self.restore(State.initial(duals), None, solver.seed, 0)

    @property
    def scale(self) -> float:
        return self.model.scale if self.standard is None else self.standard.scale

    def restore(self, whole: State, basis: Tensor | None, seed: int, idle_steps: int) -> None:
        """Go on from a state of all ranks' particles. The model changes at the next commit."""
        self.state, self.basis, self.idle_steps = self.own(whole), basis, idle_steps
        self.solver = replace(self.solver, seed=seed)
        self.lambdas.add(whole.lambdas)
        self.writer = Writer(self.model, self.source.model_columns)
        self._bound: Problem[Any] | None = None
        self._loss: Tensor | None = None

    def present_backbone(self) -> Fingerprint:
        return Fingerprint.of(self.source.backbone, self.source.given.inputs, self.model)

    def sample(self, rows: TrainingSet) -> TrainingSet:
        """Of all ranks' rows, in memory."""
        return sample_of_all_ranks(rows, self.budget, self.ranks)

    def restandardise(self, standard: Standard | None) -> None:
        """Take the rows again, under this standardisation and the backbone as it is."""
        rows = self.source.rows()
        self.standard, self.data = standard, rows if standard is None else standard.apply(rows)
        self._rows_at, self._bound = self.present_backbone(), None

    def prepare(
        self, lambda1: float, lambda2: float, lr: float, follow: bool = True
    ) -> Problem[Any]:
        """The problem for the next step, with the state brought up to it."""
        self.start_warm(lambda1, lambda2)
        if not self.state.active:
            self.assumptions.before_start()
        if follow:
            self.follow_backbone(lambda1, lambda2, lr)
        problem = self.problem(lambda1, lambda2)
        self.assumptions.before_step(problem, self.data, self.state)
        return problem

    def follow_backbone(
        self, lambda1: float, lambda2: float, lr: float, rescale: bool = True
    ) -> None:
        """If the backbone has changed, move the run to its new outputs."""
        if self.source.backbone is None:
            return
        present = self.present_backbone()
        if self.ranks.on_first(lambda: present.matches(self.fingerprint)):
            # It may have been loaded after us.
            if self.ranks.on_first(lambda: not present.matches(self._rows_at)):
                self.restandardise(self.standard)
            return
        rows, following = self.source.rows(), copy.copy(self)  # An error must leave us as we are.
        self.ranks.require_same({"the backbone": present.digest})
        following.fingerprint = following._rows_at = present
        if self.standard is not None and rescale:
            following.standard = self.standard.sharing(self.sample(rows).inputs.whole())
        rows = rows if following.standard is None else following.standard.apply(rows)
        following.data, following.basis, following._bound = rows, None, None
        problem, state = following.problem(lambda1, lambda2), following.state
        if state.active and self.basis is not None and following.basis is not None:
            turn = self.basis.T @ following.basis.to(self.basis)
            state = state.map_particles(partial(_turned, turn))
        if state.active:
            following.state = self.solver.entered(problem, state, lr, Event.NEW_INPUTS)
        vars(self).update(vars(following))

    def start_warm(self, lambda1: float, lambda2: float) -> None:
        """Adopt the model's particles, if that was asked for and the run has none."""
        model = self.model
        if self.state.active or not (self.warm and is_trained(model)):
            return
        require_same_columns(self.source.model_columns.names, columns_of(model).names, "x")
        self.restandardise(Standard.of(model))  # It may have been loaded since we were built.
        self.basis, self.fingerprint = None, self._rows_at
        problem, like = self.problem(lambda1, lambda2), workplace(model)
        positions = problem.feature_map.positions(model.particles.detach().to(like))
        if not bool(positions.isfinite().all() & ~model.log_weights.to(like).isnan().any()):
            raise ValueError("warm_start needs a sound model, but this one holds NaN or infinity")
        log_weights = self.ranks.gather(model.log_weights.to(like).double(), self.ranks.total)
        weights = Weights(log_weights.log_softmax(0))
        self.state = self.solver.adopt(problem, self.state, positions, weights)

    def own(self, whole: State) -> State:
        if 0 < whole.active < self.ranks.fewest:
            raise ValueError(f"{whole.active} active particles are too few for these ranks")
        return whole.map_particles(lambda values: self.ranks.own(values).clone())

    def whole(self, own: State) -> State:
        return own.map_particles(self.ranks.gather)

    def whole_model(self) -> MeanFieldNet:
        """A model with the particles of all ranks. In one process it shares the user's tensors."""
        own = self.model.particles.detach(), self.model.log_weights
        return with_particles(self.model, *(self.ranks.gather(t, self.ranks.total) for t in own))

    def problem(self, lambda1: float, lambda2: float) -> Problem[Any]:
        """The problem on the model's present device and dtype. The state follows it there."""
        like, bound = workplace(self.model), self._bound.feature_map if self._bound else None
        if bound is None or not alike(bound.inputs, like) or bound.scale != self.scale:
            require_full_precision(self.model)
            self.budget.require_room(len(self.data))
            if self.basis is None and self.solver.rotates:
                self.basis = self._directions()
            self._bound = binding.bind(
                self.budget, self.ranks, self.data, self.standard, self.basis
            )
            self.state = self.state.to(like)
        assert self._bound is not None
        problem = replace(self._bound, lambda1=lambda1, lambda2=lambda2)
        if self.state.active and self.state.own is None:  # It was stored with its rows elsewhere.
            stored = self.state
            adopted = self.solver.adopt(problem, stored, stored.positions, stored.weights)
            self.state = replace(adopted, work=stored.work, info=stored.info._replace(level=False))
        return problem

    def commit(self, problem: Problem[Any], state: State, idle_steps: int = 0) -> None:
        """Make `state` the current one, and show it in the model."""
        # Exchanged now, so that a loop may log on one rank alone.
        loss = self._mean_loss(problem, state) if self.ranks.size > 1 else None
        generator = stream(self.solver.seed, Purpose.UNSEEN_DIRECTIONS, state.epoch, problem.device)
        weights = Weights(self.ranks.own(state.weights.log))

        def write() -> None:
            self.writer.write(
                problem, state.positions, weights, self.standard, self.ranks.own_stream(generator)
            )
            self.lambdas.add(problem.lambdas)
            self.state, self.idle_steps, self._loss = state, idle_steps, loss

        try:
            write()
        except BaseException:
            write()  # Ctrl-C must not leave new particles with old weights.
            raise

    def obstacle(self, problem: Problem[Any]) -> str | None:
        """Why a state that looks converged cannot be trusted, and what to change."""
        self.assumptions.bounded(problem, self.state)
        cause = self.solver.obstacle(problem, self.state)
        return self.assumptions.unexplorable(problem, self.data) or cause

    def record(self, problem: Problem[Any]) -> Record:
        state = self.state if self.state.active else self.solver.at_prior(problem, self.state)
        loss = self._mean_loss(problem, state) if self._loss is None else self._loss
        mean, sample_size = torch.stack(
            [loss.to(state.duals), state.weights.effective_size]
        ).tolist()
        return Record(
            epoch=state.epoch,
            duality_gap=state.info.gap,
            gap_floor=state.info.floor,
            loss=mean,
            dual_rise=state.info.rise,
            effective_sample_size=sample_size,
            active_particles=self.state.active,
            acceptance_rate=state.info.acceptance,
            gradient_evaluations=state.work,
            phase=state.phase,
        )

    def _mean_loss(self, problem: Problem[Any], state: State) -> Tensor:
        return problem.mean(problem.loss.value(self.solver.predictions(problem, state)))

    def _directions(self) -> Tensor:
        if not self.solver.tuning.rotation:
            return torch.eye(self.model.in_features + 1, device="cpu")
        kind = self.standard is not None, self.source.backbone is not None
        return binding.directions(self.budget, self.ranks, self.data, *kind)


def _turned(turn: Tensor, values: Tensor) -> Tensor:
    heads, tails = values.tensor_split([len(turn)], 1)
    return torch.cat([heads @ turn.to(values), tails], 1)
