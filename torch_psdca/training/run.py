"""Keeps a solver's state, the training set and the user's model in step with one another."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_psdca.core.randomness import Purpose, stream
from torch_psdca.core.weights import Weights
from torch_psdca.data.backbone import Fingerprint
from torch_psdca.data.memory import alike, workplace
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet, columns_of, is_trained, with_particles
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop
from torch_psdca.tables.tensors import require_same_columns
from torch_psdca.training.assumptions import Assumptions
from torch_psdca.training.context import require_full_precision
from torch_psdca.training.record import Record
from torch_psdca.training.validation import Validation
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
        starts_warm: Whether it adopts the model's particles, if the model is trained.
        has_open_scale: Whether the model was given none, and so leaves it to the run.
        fingerprint: That of the backbone which `state` was last brought up to.
        basis: The rotation in which `state` holds its positions, or None if there is none (yet).
        idle_steps: The steps left before the next epoch, in a DataLoader's pass.
        past_lambdas: Every pair that the run has had. With the seed, they tell its own checkpoints.
        validation: The user's own held-out rows, during a fit that has any.
    """

    def __init__(
        self,
        family: Family,
        source: Source,
        rows: TrainingSet,
        standard: Standard | None,
        *,
        seed: int,
        starts_warm: bool,
    ) -> None:
        self.family = family
        self.model = family.model
        self.ranks = family.ranks
        self.solver = family.solver(seed)
        self.source = source
        self.standard = standard
        self.data = source.checked(rows, standard, family.output_bound(self.scale))
        self.starts_warm = starts_warm
        self.has_open_scale = False
        self.validation: Validation | None = None
        self.assumptions = Assumptions(family, source.model_columns.names)
        self.past_lambdas: set[tuple[float, float]] = set()
        self.fingerprint = self._present_backbone()
        self._data_fingerprint = self.fingerprint  # That of the backbone which gave `data`.
        duals = rows.loss.targets.new_zeros(len(rows), self.model.out_features)
        self.restore(self.solver.init(duals), basis=None, seed=seed, idle_steps=0)

    @property
    def scale(self) -> float:
        return self.model.scale if self.standard is None else self.standard.scale

    def restore(self, whole: State, *, basis: Tensor | None, seed: int, idle_steps: int) -> None:
        """Go on from a state of all ranks' particles. The model changes at the next commit."""
        self.state = self.own(whole)
        self.basis = basis
        self.idle_steps = idle_steps
        self.solver = replace(self.solver, seed=seed)
        self.past_lambdas.add(whole.lambdas)
        self.writer = Writer(self.model, self.source.model_columns)
        self._bound: Problem | None = None
        self._exchanged_loss: Tensor | None = None

    def restandardise(self, standard: Standard | None) -> None:
        """Take the rows again, under this standardisation and the backbone as it is."""
        self._take(self.source.rows(), standard, self._present_backbone())

    def standardise(self, rows: TrainingSet, standard: Standard | None) -> None:
        """Take the `rows` that it was built on again, under this standardisation."""
        self._take(rows, standard, self._data_fingerprint)

    @contextmanager
    def validated_on(self, source: Source | None) -> Iterator[None]:
        self.validation = None if source is None else Validation(source)
        try:
            yield
        finally:
            self.validation = None

    def sample(self, rows: TrainingSet) -> TrainingSet:
        """Of all ranks' rows, in memory."""
        return sample_of_all_ranks(rows, self.family.budget, self.ranks)

    # Steps

    def problem(self, hyperparameters: Hyperparameters) -> Problem:
        """The problem on the model's present device and dtype. The state follows it there."""
        problem = self.bound()
        if self.validation is not None:
            problem = self.validation.joined(self.family, problem, self.standard)
        problem = problem.with_lambdas(hyperparameters.lambda1, hyperparameters.lambda2)
        if self.state.awaits_adoption:  # It was stored while its rows lay otherwise.
            stored = self.state
            adopted = self.solver.adopt(problem, stored, stored.positions, stored.weights)
            self.state = replace(adopted, work=stored.work, info=stored.info.in_new_phase())
        return problem

    def bound(self) -> Problem:
        """The family's problem, which is bound anew if the model has moved or changed its scale."""
        like = workplace(self.model)
        bound = self._bound
        if bound is not None and alike(bound.like, like) and bound.scale == self.scale:
            return bound
        require_full_precision(self.model)
        self.family.budget.require_room(len(self.data))
        if self.basis is None:
            from_backbone = self.source.backbone is not None
            self.basis = self.family.directions(self.data, self.standard, from_backbone)
        self._bound = self.family.bind(self.data, self.standard, self.basis)
        self.state = self.state.to(like)
        return self._bound

    def prepare(self, hyperparameters: Hyperparameters) -> Problem:
        """The problem for the next step, with the state brought up to it."""
        self._start_warm(hyperparameters)
        self._follow_backbone(hyperparameters, rescale=True)
        return self._checked_problem(hyperparameters)

    def prepare_for_rows(self, hyperparameters: Hyperparameters) -> Problem:
        """As `prepare`, but an epoch that has begun ends on the inputs that it began with."""
        if self.solver.is_mid_epoch(self.state) and not self.writer.finds_changes():
            return self._checked_problem(hyperparameters)
        return self.prepare(hyperparameters)

    def present(self, hyperparameters: Hyperparameters) -> "Run":
        """A copy, with the model as it would start and the backbone as it is now."""
        run = copy.copy(self)
        run._start_warm(hyperparameters)
        run._follow_backbone(hyperparameters, rescale=False)
        return run

    def commit(self, problem: Problem, state: State, idle_steps: int = 0) -> None:
        """Make `state` the current one, and show it in the model."""
        standard = self.standard
        if standard is not None and self.has_chosen_lambdas(problem, state):
            # A warm start reads them from the model's deviation.
            problem = problem.with_lambdas(*state.lambdas)
            standard = standard.changed(deviation=problem.prior_std)
        # Exchanged now, so that a loop may log on one rank alone.
        loss = self.solver.mean_loss(problem, state) if self.ranks.size > 1 else None
        generator = stream(self.solver.seed, Purpose.UNSEEN_DIRECTIONS, state.epoch, problem.device)
        own_weights = Weights(self.ranks.own(state.weights.log))

        def write() -> None:
            own_generator = self.ranks.own_stream(generator)
            self.writer.write(problem, state.positions, own_weights, standard, own_generator)
            self.past_lambdas.add(problem.lambdas)
            self.standard = standard
            self.state = state
            self.idle_steps = idle_steps
            self._exchanged_loss = loss

        try:
            write()
        except BaseException:
            write()  # Ctrl-C must not leave new particles with old weights.
            raise

    def has_chosen_lambdas(self, problem: Problem, state: State) -> bool:
        """Whether the solver has left the problem's λ on its way to this next state."""
        return state.lambdas not in (problem.lambdas, self.state.lambdas)

    def verify(self, problem: Problem, lr: float, tol: float | None) -> bool:
        """Make any check that is due before a stop. Returns whether it found a fault."""
        verified = self.solver.verify(problem, self.state, lr, tol)
        if verified is None:
            return False
        self.commit(problem, verified.state, self.idle_steps)
        return verified.was_upset

    # Readings

    def stop(self, problem: Problem, tol: float | None) -> Stop | None:
        """Why a fit of this problem may stop here, if it may."""
        if not self.state.active or self.state.lambdas != problem.lambdas:
            return None
        if self.writer.finds_changes():
            return None
        return self.solver.stop(self.state, tol)

    def measurable_state(self, problem: Problem) -> State:
        """The state, or before the first step a stand-in at the prior."""
        return self.state if self.state.active else self.solver.at_prior(problem, self.state)

    def obstacle(self, problem: Problem) -> str | None:
        """Why a state that looks converged cannot be trusted, and what to change."""
        self.assumptions.check_promise(problem, self.state)
        of_solver = self.solver.obstacle(problem, self.state)
        return self.assumptions.unexplorable(problem, self.data) or of_solver

    def record(self, problem: Problem) -> Record:
        state = self.measurable_state(problem)
        loss = self._exchanged_loss
        if loss is None:
            loss = self.solver.mean_loss(problem, state)
        both = torch.stack([loss.to(state.duals), state.weights.effective_size])
        mean_loss, sample_size = both.tolist()
        return Record(
            epoch=state.epoch,
            phase=state.phase,
            duality_gap=state.info.gap,
            gap_floor=state.info.floor,
            loss=mean_loss,
            effective_sample_size=sample_size,
            active_particles=self.state.active,
            gradient_evaluations=state.work,
            **state.info.further_scalars(),
        )

    def scored(self, record: Record) -> Record:
        """With the model's scores on the user's held-out rows, if there are any."""
        if self.validation is None:
            return record
        model = self.model if self.ranks.size == 1 else self.whole_model()
        return self.validation.scored(model, record)

    # This rank's particles, and those of all ranks

    def own(self, whole: State) -> State:
        if 0 < whole.active < self.ranks.fewest:
            raise ValueError(f"{whole.active} active particles are too few for these ranks")
        return whole.map_particles(lambda values: self.ranks.own(values).clone())

    def whole(self, own: State) -> State:
        return own.map_particles(self.ranks.gather)

    def whole_model(self) -> MeanFieldNet:
        """A model with the particles of all ranks. In one process it shares the user's tensors."""
        particles = self.ranks.gather(self.model.particles.detach(), self.ranks.total)
        log_weights = self.ranks.gather(self.model.log_weights, self.ranks.total)
        return with_particles(self.model, particles, log_weights)

    def _checked_problem(self, hyperparameters: Hyperparameters) -> Problem:
        problem = self.problem(hyperparameters)
        self.assumptions.before_step(problem, self.data, self.state)
        return problem

    def _start_warm(self, hyperparameters: Hyperparameters) -> None:
        """Adopt a trained model's particles, if the run has none or they have been changed."""
        model = self.model
        if self.writer.finds_changes():
            blank = self.solver.init(torch.zeros_like(self.state.duals))
            self.state = replace(blank, epoch=self.state.epoch, work=self.state.work)
            self.writer = Writer(model, self.source.model_columns)
            self.starts_warm = True
        if self.state.active or not (self.starts_warm and is_trained(model)):
            return
        require_trained_columns(self.source, model)
        # It may have been loaded since we were built.
        self.source = self.source.read_as(columns_of(model))
        self.writer = Writer(model, self.source.model_columns)
        standard = Standard.of(model)
        self.restandardise(standard and standard.with_means_of(self.source.given, self.ranks))
        if not self.state.epoch:  # Later, the standardisation has yet to follow the backbone.
            self.fingerprint = self._data_fingerprint
        self.basis = None
        problem = self.problem(hyperparameters)
        positions = problem.positions(model.particles.detach().to(problem.like))
        own_log_weights = model.log_weights.to(problem.like)
        if not positions.isfinite().all() or own_log_weights.isnan().any():
            raise ValueError(
                "the model holds NaN or infinity. To start afresh, pass warm_start=False"
            )
        log_weights = self.ranks.gather(own_log_weights.double(), self.ranks.total)
        weights = Weights(log_weights.log_softmax(0))
        self.state = self.solver.adopt(problem, self.state, positions, weights)

    def _follow_backbone(self, hyperparameters: Hyperparameters, rescale: bool) -> None:
        """If the backbone has changed, move the run to its new outputs.

        With `rescale`, an automatic standardisation follows them too.
        """
        if self.source.backbone is None:
            return
        present = self._present_backbone()
        if self.ranks.on_first(lambda: present.matches(self.fingerprint)):
            # The backbone may have been loaded after the state was, and so after `data` was taken.
            if not self.ranks.on_first(lambda: present.matches(self._data_fingerprint)):
                self.restandardise(self.standard)
            return
        rows = self.source.rows()
        self.ranks.require_same({"the backbone": present.digest})
        standard = self.standard
        if standard is not None and rescale:
            standard = standard.for_backbone(self.sample(rows).inputs.whole())
        following = copy.copy(self)  # An error must leave this run as it is.
        following._take(rows, standard, present)
        following.fingerprint = present
        following.basis = None
        problem = following.problem(hyperparameters)
        state = following.state
        if state.active:
            if self.basis is not None and following.basis is not None:
                turn = self.basis.T @ following.basis.to(self.basis)
                state = state.map_particles(partial(_turned, turn))
            following.state = self.solver.follow_inputs(problem, state, hyperparameters.lr)
        vars(self).update(vars(following))

    def _take(self, rows: TrainingSet, standard: Standard | None, backbone: Fingerprint) -> None:
        self.data = rows if standard is None else standard.apply(rows)
        self.standard = standard
        self._data_fingerprint = backbone
        self._bound = None

    def _present_backbone(self) -> Fingerprint:
        return Fingerprint.of(self.source.backbone, self.source.given.inputs, self.model)


def require_trained_columns(source: Source, model: MeanFieldNet) -> None:
    try:
        require_same_columns(source.model_columns.names, columns_of(model).names, "x")
    except ValueError as error:
        raise ValueError(f"{error}. To start afresh on others, pass warm_start=False") from error


def _turned(turn: Tensor, values: Tensor) -> Tensor:
    """From one basis to another. Only a position's first entries are in the basis."""
    heads, tails = values.tensor_split([len(turn)], 1)
    return torch.cat([heads @ turn.to(values), tails], 1)
