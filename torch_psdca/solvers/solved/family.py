"""ReLU and `Readout` neurons, whose output weights are solved for."""

import math
from dataclasses import replace
from functools import partial
from operator import methodcaller

from torch import Tensor

from torch_psdca.core import rotation
from torch_psdca.core.process_group import RowRanks
from torch_psdca.core.ranks import Ranks
from torch_psdca.core.sparse import SparseRows, with_ones
from torch_psdca.data import origins
from torch_psdca.data.blocks import Blocks
from torch_psdca.data.memory import workplace
from torch_psdca.data.sample import sample_of_all_ranks
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.neurons import Kind
from torch_psdca.solvers.automatic import EvidenceFit, Scaled, TrialRows
from torch_psdca.solvers.family import Family
from torch_psdca.solvers.second_run import SecondRun
from torch_psdca.solvers.solved import automatic
from torch_psdca.solvers.solved.batches.state import Batching, BeforeBatches, Solved
from torch_psdca.solvers.solved.dynamics import Particles
from torch_psdca.solvers.solved.hidden import Hidden
from torch_psdca.solvers.solved.memory import SolvedBudget
from torch_psdca.solvers.solved.phases import Pooling, Travelling
from torch_psdca.solvers.solved.problem import SolvedProblem
from torch_psdca.solvers.solved.solver import SolvedWeights
from torch_psdca.solvers.solved.split import Rows, Split
from torch_psdca.solvers.solved.state import SolvedInfo, SolvedState
from torch_psdca.solvers.solved.tuning import SolvedTuning
from torch_psdca.solvers.state import Start

# A second run has shorter steps, which show the bias of the first one's. It must also drift less,
# which shows a slow approach. Either takes more epochs.
SECOND_RUN = SolvedTuning(pace=0.6, drift=0.5)


class SolvedFamily(Family[SolvedProblem, SolvedState]):
    shard = "rows"
    records = {  # noqa: RUF012
        "solved_state": SolvedState,
        "solved_info": SolvedInfo,
        "before_batches": BeforeBatches,
        "batching": Batching,
        "solved": Solved,
        "solved_travelling": Travelling,
        "solved_pooling": Pooling,
        "particles": Particles,
    }
    budget: SolvedBudget

    def _refuse_foreign_options(self) -> None:
        options = self.options
        if options.process_group is not None and options.shard != self.shard:
            raise ValueError(
                f"{self.neuron!r} solves for all output weights together, so its particles cannot "
                'be shared out. Pass shard="rows", and give each rank its own rows'
            )
        if options.sampler is not None or options.dual_update != "newton":
            raise ValueError(
                f"sampler and dual_update cannot apply to {self.neuron!r}: its duals are solved "
                "exactly at every step, between moves of its own. The paper's algorithms need a "
                'bounded neuron, such as "tanh"'
            )

    def _join_ranks(self) -> Ranks:
        if self.options.process_group is None:
            return Ranks(self.model.num_particles)
        return RowRanks(self.options.process_group, self.model.num_particles)

    def _plan_memory(self) -> SolvedBudget:
        return SolvedBudget(self.model, self.ranks.total, self.options.memory_limit)

    @property
    def tuning(self) -> SolvedTuning:
        return SolvedTuning(**self.options.tuning)

    def solver(self, seed: int) -> SolvedWeights:
        schedule = self.options.particle_schedule
        return SolvedWeights(ranks=self.ranks, seed=seed, schedule=schedule, tuning=self.tuning)

    def directions(
        self, rows: TrainingSet, standard: Standard | None, from_backbone: bool
    ) -> Tensor | None:
        if not self.neuron.closed_form or any(self.ranks.row_holders(rows.inputs.is_sparse)):
            return None
        like = workplace(self.model)
        if standard is not None and not from_backbone:  # Automatic settings leave out the least.
            sample = sample_of_all_ranks(rows, self.budget, self.ranks)
            find = partial(rotation.leading_directions, sample.inputs.whole().to(like))
        elif from_backbone or self.ranks.size > 1 or len(rows) > self.model.particles.shape[1]:
            own = rotation.products(part.to(like) for part in rows.inputs)
            products = self.ranks.sum_over_rows(own)
            # A backbone's outputs may later reach any direction.
            least = -math.inf if from_backbone else rotation.UNSEEN
            find = partial(rotation.eigenvectors, products / products[-1, -1], least)
        else:
            find = partial(rotation.principal_directions, rows.inputs.whole().to(like))
        # Eigenvectors are not unique, so only one rank finds them.
        return self.ranks.on_first(lambda: find().to("cpu", like.dtype))

    def bind(
        self, rows: TrainingSet, standard: Standard | None, basis: Tensor | None
    ) -> SolvedProblem:
        like = workplace(self.model)
        basis = None if basis is None else basis.to(like)
        if basis is not None:
            most = self.budget.block_plan(len(rows), basis.shape[1]).rows_at_once
            rows = replace(rows, inputs=rows.inputs.split(most))
        blocks = self._placed(rows, basis)
        first_block = next(iter(blocks))
        no_rows = like.new_empty(0, first_block.shape[1])
        plan = self.budget.block_plan(len(rows), no_rows.shape[1])
        self.budget.require_room_for_outputs(rows.loss)
        if plan.holds_inputs or isinstance(first_block, SparseRows):
            blocks = Blocks.held([blocks.whole()])
        hidden = Hidden(
            neuron=self.neuron,
            parts=blocks,
            like=no_rows,
            basis=basis,
            outputs=self.model.out_features,
            ranks=self.ranks,
            block_size=plan.block_size,
            kept_size=plan.kept_size,
        )
        loss = rows.loss.to(like)
        total = sum(self.ranks.row_holders(len(rows)))
        independent = origins.count(rows.origins, self.ranks)
        share = automatic.held_out_share(independent, self.options.held_out)
        is_held_out = origins.held_out(rows.origins, independent, share)
        return SolvedProblem(
            hidden=hidden,
            loss=loss,
            split=Split.without_held_out(hidden, loss).holding_out(is_held_out),
            output_scale=(standard or self.model).scale,
            has_intercept=standard is not None,
            rows_elsewhere=total - len(rows),
        )

    def with_validation(self, problem: SolvedProblem, rows: TrainingSet) -> SolvedProblem:
        def read() -> Rows:
            inputs = self._placed(rows, problem.hidden.basis).whole()
            return Rows(inputs, rows.loss.to(problem.like))

        return replace(problem, split=problem.split.with_validation(read))

    def second_run(
        self, problem: SolvedProblem, rows: TrainingSet, standard: Standard | None, seed: int
    ) -> SecondRun[SolvedProblem, SolvedState]:
        tuning = replace(self.tuning, pace=SECOND_RUN.pace, drift=SECOND_RUN.drift)
        return SecondRun(
            solver=SolvedWeights(ranks=self.ranks, seed=seed, tuning=tuning),
            problem=problem,
            shares=rows.shares.to(problem.loss.targets),
            most_epochs=tuning.second_run_epochs,
        )

    @property
    def integrated_parameters(self) -> int:
        return self.model.out_features

    def trial_neuron(self) -> Kind:
        return self.neuron

    def directions_of_trial(self, rows: TrialRows) -> Tensor | None:
        return None if rows.basis is None else rows.basis.cpu()

    def choose_scale(self, standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Scaled:
        if rows.are_many:
            return Scaled(automatic.for_many_rows(standard, fit, rows))
        hidden = Hidden.held(self.neuron, rows.inputs, rows.basis, self.model.out_features)
        loss = standard.loss(rows.sample.loss).to(hidden.like)
        search = automatic.FewRows(fit, hidden, rows.sample, loss)
        return search.scaled(standard, self.options.deadline.for_share(0.5))

    def first_phase(self, standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Start:
        if rows.are_many:
            most = automatic.first_decay(rows)
            least = 1 / (self.options.draws or 1)  # Draws may tell as much as so many rows.
            return automatic.plan(fit, standard.scale, rows.total, least=least, most=most)
        return Start()

    def has_many_rows(self, rows: TrainingSet, total: int, originals: int) -> bool:
        options = self.options
        if options.held_out == 0 or options.particle_schedule is not None:
            return False
        if rows.inputs.is_sparse:  # In so many directions, the optimum is mostly noise.
            return True
        if rows.loss.base.levels:
            return originals >= automatic.MANY_FOR_QUANTILES
        # Draws teach what their original does not, and copies nothing.
        distinct_rows = total if options.draws else originals
        return distinct_rows >= automatic.MANY_ROWS and originals >= automatic.MANY_ORIGINALS

    def data_identity(self, source: Source) -> int:
        """No part of the state must follow a row, so the rows may come in any order."""
        own = source.given.fingerprint(with_inputs=source.backbone is None)
        return int(self.ranks.sum_over_rows(own))

    def position_width(self, inputs: int) -> int:
        intercepts = self.model.out_features
        return super().position_width(inputs) + intercepts

    def _placed(self, rows: TrainingSet, basis: Tensor | None) -> Blocks:
        """The inputs on the device, as a `Hidden` takes them."""
        if basis is not None:
            return rows.inputs.times(basis)
        blocks = rows.inputs.map(methodcaller("to", workplace(self.model)))
        return blocks.map(with_ones) if self.neuron.closed_form else blocks
