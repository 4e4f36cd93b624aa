"""The seam between training and a family of neurons.

A family has its own problem, state and solver. It also knows all else that depends on them: the
options that it allows, its memory, its automatic scale, its records and its second run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic

from torch import Tensor
from torch import distributed as dist

from torch_psdca.core.deadline import Deadline
from torch_psdca.core.ranks import Ranks
from torch_psdca.data.memory import Budget
from torch_psdca.data.source import Source
from torch_psdca.data.standard import Standard
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.network.model import MeanFieldNet
from torch_psdca.network.neurons import Kind, kind_of
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.solvers.automatic import EvidenceFit, Scaled, TrialRows
from torch_psdca.solvers.base import P, S, Solver
from torch_psdca.solvers.second_run import SecondRun
from torch_psdca.solvers.state import Start
from torch_psdca.tables.frames import Names


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `PSDCA` that a family either honours or refuses.

    Attributes:
        held_out: The share of the rows to stop on, or None to choose it. The estimators set this.
        deadline: That of their budget, which covers the constructor and `fit`. They set this too.
        tuning: Changes to the family's own `Tuning`, for the ablation and the tests.
    """

    sampler: Langevin | None = None
    dual_update: str = "newton"
    resample_every: int | None = None
    particle_schedule: Callable[[int], float] | None = None
    memory_limit: float | None = None
    process_group: "dist.ProcessGroup | None" = None
    shard: str = "particles"
    draws: int | None = None
    held_out: float | None = None
    deadline: Deadline = field(default_factory=Deadline)
    tuning: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.shard not in ("particles", "rows"):
            raise ValueError(f'shard must be "particles" or "rows", got {self.shard!r}')
        if self.sampler is not None and not isinstance(self.sampler, Langevin):
            raise TypeError(
                f"sampler must be None or come from torch_psdca.samplers, such as "
                f"ULA(step_size, steps), got {self.sampler!r}"
            )
        if self.particle_schedule is not None and not callable(self.particle_schedule):
            raise TypeError(
                "particle_schedule must be a function from the epoch to a particle count"
            )
        if self.dual_update not in ("newton", "coordinate"):
            raise ValueError(
                f'dual_update must be "newton" or "coordinate", got {self.dual_update!r}'
            )
        if self.resample_every is not None and self.dual_update != "coordinate":
            raise ValueError(
                'resample_every counts coordinate steps. It needs dual_update="coordinate"'
            )


class Family(ABC, Generic[P, S]):
    """How one model is trained. Building it checks the options, and is collective among ranks.

    Attributes:
        shard: What several ranks share out: "particles" or "rows".
        records: The records that its state can hold, by the names that they are stored under.
    """

    shard: ClassVar[str]
    records: ClassVar[Mapping[str, type]]

    def __init__(self, model: MeanFieldNet, options: Options) -> None:
        self.model = model
        self.neuron = kind_of(model.neuron)
        self.options = options
        self._refuse_foreign_options()
        self.ranks = self._join_ranks()
        self.budget = self._plan_memory()

    @abstractmethod
    def _refuse_foreign_options(self) -> None: ...

    @abstractmethod
    def _join_ranks(self) -> Ranks: ...

    @abstractmethod
    def _plan_memory(self) -> Budget: ...

    # Training

    @abstractmethod
    def solver(self, seed: int) -> Solver[P, S]: ...

    @abstractmethod
    def directions(
        self, rows: TrainingSet, standard: Standard | None, from_backbone: bool
    ) -> Tensor | None:
        """The basis to rotate the inputs to, on the CPU, or None to leave them as they are."""

    @abstractmethod
    def bind(self, rows: TrainingSet, standard: Standard | None, basis: Tensor | None) -> P:
        """The problem on these standardised rows, with both λ at 1."""

    def with_validation(self, problem: P, rows: TrainingSet) -> P:
        """With the user's own held-out rows, standardised, for a phase that stops on such."""
        return problem

    @abstractmethod
    def second_run(
        self, problem: P, rows: TrainingSet, standard: Standard | None, seed: int
    ) -> SecondRun[P, S]:
        """An independent run for the certificate."""

    # What its mathematics assumes

    def output_bound(self, scale: float) -> float | None:
        """The size that the outputs cannot exceed, if there is one."""
        return None

    def unexplorable(self, problem: P, rows: TrainingSet, columns: Names) -> str | None:
        """Why the particles cannot explore these rows, if so. No gap can then be believed."""
        return None

    def broken_promise(self, problem: P, state: S) -> str | None:
        """How a user's neuron has broken what the family relies on, if it has."""
        return None

    @property
    def integrated_parameters(self) -> int:
        """So many of a particle's last parameters are means, of Gaussians as wide as the prior."""
        return 0

    # Automatic settings

    @abstractmethod
    def trial_neuron(self) -> Kind:
        """The neuron, with output weights, whose random features the evidence is taken on."""

    def has_many_rows(self, rows: TrainingSet, total: int, originals: int) -> bool:
        """Whether a run goes on choosing its automatic settings, on a `total` of such rows."""
        return False

    def directions_of_trial(self, rows: TrialRows) -> Tensor | None:
        """What `directions` would give, if the trial has found that already."""
        return None

    def most_dimensions(self) -> float:
        """The effective dimensions that the particles can fit."""
        return float("inf")

    def ridge(self, fit: EvidenceFit) -> float:
        """nλ2/R², before any easing."""
        return fit.ridge

    @abstractmethod
    def choose_scale(self, standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Scaled: ...

    def first_phase(self, standard: Standard, fit: EvidenceFit, rows: TrialRows) -> Start:
        """That of a run whose settings are all automatic. It may go on choosing its λ."""
        return Start()

    # Storing

    @abstractmethod
    def data_identity(self, source: Source) -> str | int:
        """What the data of a stored run and of this one must agree on."""

    def position_width(self, inputs: int) -> int:
        """The length of a position for so many inputs, before any rotation."""
        return self.neuron.num_parameters(inputs, self.model.out_features)
