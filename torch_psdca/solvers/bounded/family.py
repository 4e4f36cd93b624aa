"""Neurons that stay within ±1: tanh, gated and a user's own. The paper's algorithms take these."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_psdca.core import rotation
from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.process_group import ParticleRanks
from torch_psdca.core.ranks import Ranks
from torch_psdca.data.memory import workplace
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.neurons import Kind, Readout
from torch_psdca.samplers.stochastic import SAGALD
from torch_psdca.solvers.automatic import EvidenceFit, Scaled, TrialRows
from torch_psdca.solvers.bounded import automatic
from torch_psdca.solvers.bounded.duals import Coordinate, Newton
from torch_psdca.solvers.bounded.exploration import steepest_column
from torch_psdca.solvers.bounded.feature_maps import Autograd, ClosedForm
from torch_psdca.solvers.bounded.memory import BoundedBudget
from torch_psdca.solvers.bounded.modes.watch import Verdict
from torch_psdca.solvers.bounded.moves.explicit import Explicit
from torch_psdca.solvers.bounded.moves.momentum import Momentum
from torch_psdca.solvers.bounded.potential import activation_range
from torch_psdca.solvers.bounded.problem import BoundedProblem
from torch_psdca.solvers.bounded.reweighting import Reweighting
from torch_psdca.solvers.bounded.solver import ParticleSDCA
from torch_psdca.solvers.bounded.state import BoundedInfo, BoundedState, Method
from torch_psdca.solvers.bounded.transport.dynamics import Motion
from torch_psdca.solvers.bounded.transport.metric import Metric
from torch_psdca.solvers.bounded.transport.nystrom import Nystrom
from torch_psdca.solvers.bounded.transport.phases import Pooling, Travelling
from torch_psdca.solvers.bounded.tuning import BoundedTuning
from torch_psdca.solvers.family import Family, Options
from torch_psdca.solvers.second_run import SecondRun
from torch_psdca.tables.frames import Names


class BoundedFamily(Family[BoundedProblem, BoundedState]):
    shard = "particles"
    records = {  # noqa: RUF012
        "bounded_state": BoundedState,
        "bounded_info": BoundedInfo,
        "verdict": Verdict,
        "reweighting": Reweighting,
        "travelling": Travelling,
        "pooling": Pooling,
        "motion": Motion,
        "metric": Metric,
        "nystrom": Nystrom,
    }
    budget: BoundedBudget

    def _refuse_foreign_options(self) -> None:
        if self.options.shard != self.shard:
            raise ValueError(
                'shard="rows" needs solved output weights, as neuron="relu" and Readout have. A '
                "bounded neuron needs all the rows on every rank"
            )
        if self.options.draws is not None:
            raise ValueError('draws needs solved output weights, as neuron="relu" and Readout have')

    def _join_ranks(self) -> Ranks:
        if self.options.process_group is None:
            return Ranks(self.model.num_particles)
        return ParticleRanks(self.options.process_group, self.model.num_particles)

    def _plan_memory(self) -> BoundedBudget:
        stores_gradients = isinstance(self.options.sampler, SAGALD)
        limit = self.options.memory_limit
        return BoundedBudget(self.model, self.ranks.total, limit, stores_gradients)

    @property
    def tuning(self) -> BoundedTuning:
        return BoundedTuning(**self.options.tuning)

    def solver(self, seed: int) -> ParticleSDCA:
        return ParticleSDCA(
            ranks=self.ranks,
            seed=seed,
            schedule=self.options.particle_schedule,
            method=self._method(self.options),
            tuning=self.tuning,
        )

    def directions(
        self, rows: TrainingSet, standard: Standard | None, from_backbone: bool
    ) -> Tensor | None:
        """Explicit samplers keep the user's coordinates, in which their step size is given."""
        if not self.neuron.closed_form or self.options.sampler is not None:
            return None
        if not self.tuning.rotation:
            return torch.eye(self.model.in_features + 1, device="cpu")
        like = workplace(self.model)

        def find() -> Tensor:
            if not from_backbone:
                return rotation.principal_directions(rows.inputs.whole().to(like))
            # A backbone's outputs may later reach any direction.
            products = rotation.products(part.to(like) for part in rows.inputs)
            return rotation.eigenvectors(products / len(rows), least=-math.inf)

        # Eigenvectors are not unique, so only one rank finds them.
        return self.ranks.on_first(lambda: find().to("cpu", like.dtype))

    def bind(
        self, rows: TrainingSet, standard: Standard | None, basis: Tensor | None
    ) -> BoundedProblem:
        like = workplace(self.model)
        inputs = rows.inputs.whole().to(like)
        outputs = self.model.out_features
        scale = (standard or self.model).scale
        whole: Autograd | ClosedForm
        if basis is None:
            whole = Autograd(self.neuron, inputs, outputs, scale)
        else:
            neuron = self.neuron.built_in("rotation")
            whole = ClosedForm.rotate(neuron, inputs, basis.to(like.device), outputs, scale)
        return BoundedProblem(feature_map=self.budget.chunked(whole), loss=rows.loss.to(like))

    def second_run(
        self, problem: BoundedProblem, rows: TrainingSet, standard: Standard | None, seed: int
    ) -> SecondRun[BoundedProblem, BoundedState]:
        """It takes the tuned path, whichever the first run took, on one rank."""
        if self.neuron.closed_form and self.options.sampler is not None:
            basis = rotation.principal_directions(problem.feature_map.inputs)
            problem = problem.through(self.bind(rows, standard, basis).feature_map)
        # Its predictions are averaged, so half the particles will do.
        total = self.ranks.total
        particles = max(total // 2, min(total, 2 * ParticleSDCA.fewest_moving))
        solver = ParticleSDCA(
            ranks=Ranks(particles),
            seed=seed,
            method=self._method(Options()),
            # The first run has searched for lost modes, and so does the certificate.
            tuning=replace(self.tuning, searches=False),
        )
        return SecondRun(
            solver=solver,
            problem=problem,
            shares=rows.shares.to(problem.loss.targets),
            most_epochs=self.tuning.second_run_epochs,
        )

    def output_bound(self, scale: float) -> float:
        return scale

    def unexplorable(
        self, problem: BoundedProblem, rows: TrainingSet, columns: Names
    ) -> str | None:
        inputs = rows.inputs.whole()
        column = steepest_column(problem, inputs)
        if column is None:
            return None
        name = f"{column} ({columns[column]!r})" if columns else column
        size = float(inputs[:, column].double().square().mean().sqrt())
        return (
            f"The inputs are too large for the particles to explore, so the gap may be far too "
            f"small. The largest is column {name}, counted from 0, with values of about {size:.2g} "
            f"against a prior deviation of {problem.prior_std:.2g}. Give MeanFieldNet "
            'scale="auto", standardise the inputs, or lower lambda2/lambda1'
        )

    def broken_promise(self, problem: BoundedProblem, state: BoundedState) -> str | None:
        if not self.neuron.may_break_bound:
            return None
        low, high = activation_range(problem.cloud(state.positions).features)
        peak = max(-low, high)
        if not peak > 1 + ROUNDING:
            return None
        return (
            f"the neuron has left its bound of ±1, and reaches {peak:.3g}. The certificate "
            "relies on that bound, so it gives no prediction_error. Bound the neuron and use "
            "the model's scale for larger outputs, or pass Readout(neuron)"
        )

    def trial_neuron(self) -> Kind:
        return Readout(automatic.FirstOutput(self.neuron, self.model.out_features))

    def most_dimensions(self) -> float:
        """A user's neuron cannot travel, so re-weighting is all that fits it."""
        if self.neuron.closed_form:
            return math.inf
        return self.ranks.total / BoundedTuning.plenty

    def ridge(self, fit: EvidenceFit) -> float:
        """These neurons have no intercept."""
        return min(fit.ridge, fit.most_ridge)

    def choose_scale(self, standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Scaled:
        loss = rows.sample.loss
        return Scaled(automatic.scaled(standard, fit, self.ridge(fit), loss, self.ranks.total))

    def data_identity(self, source: Source) -> str:
        """Each row has its dual, so the rows must come in the same order."""
        return source.given.digest

    def _method(self, options: Options) -> Method:
        """With an explicit sampler and coordinate updates, it is the paper's Algorithm 2."""
        tuning = self.tuning
        is_tuned = options.sampler is None
        is_newton = options.dual_update == "newton"
        return Method(
            sampler=(
                Momentum(leapfrog_steps=tuning.leapfrog_steps)
                if options.sampler is None
                else Explicit(options.sampler)
            ),
            dual_update=Newton() if is_newton else Coordinate(options.resample_every),
            carries_weights=is_tuned or is_newton,
            calibrates=is_newton and tuning.calibration,
            may_travel=is_tuned and is_newton and self.neuron.closed_form and tuning.transport,
            rescues=is_tuned,
        )
