"""PSDCA: the `torch.optim` face of a run."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from torch_psdca.arguments import count, non_negative, positive
from torch_psdca.core.deadline import Deadline
from torch_psdca.core.precision import ROUNDING
from torch_psdca.core.randomness import resolve_seed
from torch_psdca.data import loaders
from torch_psdca.data.arrays import row_indices
from torch_psdca.data.draws import Draws
from torch_psdca.data.source import Source
from torch_psdca.deployment.calibration import predictive
from torch_psdca.deployment.compression import compress
from torch_psdca.deployment.predictive import Predictive
from torch_psdca.losses import LossChoice
from torch_psdca.losses.criteria import at_quantile
from torch_psdca.network.misuse import require_fixed_inputs
from torch_psdca.network.model import MeanFieldNet, expect_gradients, is_trained, settle_scale
from torch_psdca.samplers.langevin import Langevin
from torch_psdca.solvers.certificate import Certificate
from torch_psdca.solvers.families import family_of
from torch_psdca.solvers.family import Options
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop
from torch_psdca.storage import schema
from torch_psdca.storage.agreement import require_one_problem_on_all_ranks
from torch_psdca.storage.checkpoint import Checkpoint
from torch_psdca.training.certification import certificate
from torch_psdca.training.context import plain_mode, require_unfrozen, trainable
from torch_psdca.training.endings import ENDINGS, Progress
from torch_psdca.training.fit import Fit
from torch_psdca.training.path import Walk
from torch_psdca.training.postponing import PostponingOptimizer
from torch_psdca.training.record import FitResult, PathResult, Record
from torch_psdca.training.reporting import Logbook, reporter
from torch_psdca.training.run import Hyperparameters, Run
from torch_psdca.training.start import start

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class PSDCA(PostponingOptimizer):
    """Trains a `MeanFieldNet` by Particle-SDCA.

    It minimises (1/n) Σ ℓ_i(f_i) + λ1·E‖θ‖² + λ2·E[log p] over the distribution p of the particles.
    It works from its own copy of `data`, and ignores `.grad`.

    Args:
        model: The network. Training runs on its device.
        data: A pair `(x, y)`, a map-style `Dataset` or a `DataLoader`.
        loss: `"squared"`, `"huber"`, `"poisson"`, `"quantile"`, `"logistic"`, `"smoothed_hinge"`,
            `"cross_entropy"`, a criterion such as `torch.nn.MSELoss()`, or a smooth convex function
            of predictions and targets.
        lambda1: λ1, the weight decay. By default the prior's deviation is 2/√in_features.
        lambda2: λ2, the weight of the entropy. By default 0.01·scale²/n, or in that ratio to λ1.
            Without either, and without a numeric `scale`, both are chosen from the data.
        lr: Scales the step. It needs no tuning, and 0 leaves the duals alone. A schedule may
            lower it for `step`, but not for `fit`.
        seed: Seeds the private random stream. None draws it once from the global generator.
        sampler: None for the tuned sampler, or one from `torch_psdca.samplers`.
        dual_update: `"newton"`, or the paper's `"coordinate"`.
        resample_every: ñ, the coordinate steps in an epoch. n by default.
        particle_schedule: Maps the epoch, from 0, to the number of active particles.
        sample_weight: A weight for each row. The loss is their weighted mean.
        memory_limit: The bytes that training may take. A larger problem runs in blocks of rows.
            By default half of the device's memory, or 2 GiB for bounded neurons on a CPU.
        process_group: Its ranks train one model together.
        warm_start: Whether to go on from a trained or loaded model, or else to start afresh.
        backbone: The layers before the model, which your own optimizer trains. `data` then holds
            their inputs, and each epoch fits the model to their present outputs.
        shard: What the ranks share. With `"particles"` each holds all the data, and a model with
            its share of the particles. With `"rows"` each has its own rows, and the whole model.
        draws: Trains on so many draws of a data set that augments its rows at random.
        groups: A label for each row. Rows of one group are not independent, and the settings, the
            stop and the band are then for new groups.
        quantile: The level of `loss="quantile"`, or a list with one for each output.
    """

    _options: ClassVar[Mapping[str, Any]] = {}  # Those of `Options` that are no arguments.
    _report_shortfall: Callable[[str], None] = staticmethod(partial(warnings.warn, stacklevel=2))
    _setup_seconds = 0.0  # The constructor's, until a fit has counted them in its budget.
    _least_lr = 0.0  # Within a fit, the one that the run was built with.

    def __init__(
        self,
        model: MeanFieldNet,
        data: loaders.Data,
        *,
        loss: LossChoice,
        lambda1: float | None = None,
        lambda2: float | None = None,
        lr: float = 1.0,
        seed: int | None = None,
        sampler: Langevin | None = None,
        dual_update: str = "newton",
        resample_every: int | None = None,
        particle_schedule: Callable[[int], float] | None = None,
        sample_weight: Any = None,
        memory_limit: float | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        warm_start: bool = True,
        backbone: nn.Module | None = None,
        shard: str = "particles",
        draws: int | None = None,
        groups: Any = None,
        quantile: float | Sequence[float] = 0.5,
    ) -> None:
        began = perf_counter()
        model = trainable(model, "PSDCA")
        lambda1 = None if lambda1 is None else positive("lambda1", lambda1)
        lambda2 = None if lambda2 is None else positive("lambda2", lambda2)
        lr = non_negative("lr", lr)
        loss = at_quantile(loss, quantile)
        warm_start = bool(warm_start)
        optional = {"lambda1": lambda1, "lambda2": lambda2, "seed": seed}
        self._given = {name for name, value in optional.items() if value is not None}
        options = Options(
            sampler=sampler,
            dual_update=dual_update,
            resample_every=resample_every,
            particle_schedule=particle_schedule,
            memory_limit=None if memory_limit is None else positive("memory_limit", memory_limit),
            process_group=process_group,
            shard=shard,
            draws=draws,
            **self._options,
        )
        has_open_scale = settle_scale(model, has_lambda=lambda1 is not None or lambda2 is not None)
        family = family_of(model, options)
        ranks = family.ranks
        shared = {"lambda1": lambda1, "lambda2": lambda2, "warm_start": warm_start}
        shared["whether there are groups"] = groups is not None
        shared["whether the model is trained"] = warm_start and is_trained(model)
        ranks.require_same(shared)
        own_seed = resolve_seed(seed)
        with plain_mode(model):
            seeded_draws = None if draws is None else Draws.of(draws, seed, ranks.rank)
            with ranks.reading() as summed:
                source = Source.read(
                    family.budget,
                    data,
                    loss,
                    sample_weight,
                    groups=groups,
                    backbone=backbone,
                    draws=seeded_draws,
                    summed=summed,
                )
            self._run, settings, complete = start(
                family,
                source,
                lambda1=lambda1,
                lambda2=lambda2,
                seed=ranks.on_first(lambda: own_seed),
                warm_start=warm_start,
            )
            self._run.has_open_scale = has_open_scale
            if process_group is not None:
                require_one_problem_on_all_ranks(self._run)
                self._run.bound()  # Binding is collective, and a loop may log on one rank alone.
        expect_gradients(model, from_layers=backbone is not None)
        self._logbook = Logbook()
        self._first_lr = lr
        defaults = {"lambda1": settings.lambda1, "lambda2": settings.lambda2, "lr": lr}
        super().__init__([model.particles], defaults)
        self.defaults["momentum"] = 0.0  # It has no effect. OneCycleLR and CyclicLR ask for one.
        self.state[model.particles] = {schema.KEY: ()}  # Tools take a step to fill an empty one.
        if complete is not None:
            self._postpone(complete)
        self._setup_seconds = perf_counter() - began

    @property
    def duals(self) -> Tensor:
        """A copy of g, like the model's outputs: `[n]` for one output, `[n, K]` for several."""
        run = self._run
        return run.data.unweighted(run.state.duals).squeeze(1).to(run.model.particles, copy=True)

    @property
    def converged(self) -> bool:
        """Whether `fit` would stop here, for a loop of your own. Every rank must ask."""
        run = self._run
        if not run.state.active:
            return False
        hyperparameters = self._hyperparameters()
        with plain_mode(run.model):
            problem = run.problem(hyperparameters)
            if run.model.particles.requires_grad and not run.writer.finds_changes():
                run.verify(problem, hyperparameters.lr, tol=None)
            return run.stop(problem, tol=None) is not None and not run.obstacle(problem)

    @property
    def gradient_evaluations(self) -> float:
        """The work so far. One is ∇U for `num_particles` particles on all rows."""
        return self._run.state.work

    def step(self, closure: Callable[[], Any] | None = None, *, indices: Any = None) -> Any:
        """Run one epoch. With a `DataLoader`, `len(loader)` steps share one: the first runs it.

        Args:
            closure: Called once, with gradients on. Its value is returned.
            indices: Update only these rows' duals. The particles move once for every n rows
                updated, or for every `resample_every`.
        """
        run = self._run
        rows = None
        if indices is not None:
            rows = run.data.own_rows(row_indices(indices, run.data.given_rows))
        value = None
        if closure is not None:
            with torch.enable_grad():
                value = closure()
        if not run.model.particles.requires_grad:
            return value
        run.writer.require_own_weights()
        require_fixed_inputs(run.model)
        # Ranks with rows of their own may differ in the length of a pass, and so in idle steps.
        if not run.ranks.share_rows:
            self._require_same(indices=rows, batches=run.source.batches)
        elif not run.idle_steps:
            self._require_same(indices=rows)
        if rows is not None:
            self._update_rows(rows)
        elif run.idle_steps:
            run.idle_steps -= 1
        else:
            self._run_epoch()
        return value

    def fit(
        self,
        *,
        until: str | None = None,
        max_epochs: int = 1000,
        max_seconds: float | None = None,
        tol: float | None = None,
        writer: "SummaryWriter | None" = None,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        iterate: str = "last",
        validation: loaders.Data | None = None,
    ) -> FitResult:
        """Train until converged. A second call goes on from where the first ended.

        Args:
            until: With None, a run with automatic settings on many rows stops once held-out rows
                stop gaining, and any other at the optimum. `"optimum"` takes every run there.
            max_epochs: The most epochs for this call. Reaching it gives a warning.
            max_seconds: A budget of wall time, which leaves the best model so far. That of the
                first call covers choosing the settings too. At least one epoch is run.
            tol: Stop when the duality gap is under this. With None, stop when progress is lost in
                Monte Carlo noise. Either way, a search for a lost mode must find none.
            writer: Gets what `log` writes, after every epoch.
            progress: Whether to show a progress bar.
            checkpoint: A file to save to after every epoch. If it is ahead of this optimizer,
                training resumes from it, and finishes the call that was interrupted.
            iterate: `"last"` ends on the final model, and `"random"` on a recent one at random.
            validation: Held-out rows, in any form that `data` takes, to score after every epoch.
                A run that stops on held-out rows takes these, and trains on all its own.
        """
        deadline = Deadline.after(max_seconds, spent=self._setup_seconds)
        if until not in (None, "optimum"):
            raise ValueError(f'until must be None or "optimum", got {until!r}')
        max_epochs = count("max_epochs", max_epochs)
        tol = None if tol is None else non_negative("tol", tol)
        if iterate not in ENDINGS:
            raise ValueError(f"iterate must be one of {list(ENDINGS)}, got {iterate!r}")
        path = None if checkpoint is None else Path(checkpoint).expanduser().resolve()
        done = Progress()
        with self._provisionally(), plain_mode(self._run.model):
            require_unfrozen(self._run.model, "fit")
            self._require_same(
                until=until,
                max_epochs=max_epochs,
                max_seconds=max_seconds is None,
                tol=tol,
                iterate=iterate,
                checkpoint=checkpoint is None,
                validation=validation is None,
            )
            if path is not None:
                done = Checkpoint(path, self._run, self).resume(self._users_settings())
        run = self._run
        deadline = min(deadline, run.family.options.deadline)
        with plain_mode(run.model):
            held_out = None if validation is None else run.source.other(validation)
            self._setup_seconds = 0.0
            run.prepare(self._hyperparameters())
            with (
                self._unscheduled(),
                run.validated_on(held_out),
                reporter(run, progress, writer, self._logbook) as report,
            ):
                result, warning = Fit(
                    run=run,
                    step=self.step,
                    commit=self._commit,
                    hyperparameters=self._hyperparameters,
                    max_epochs=max_epochs,
                    deadline=deadline,
                    tol=tol,
                    to_optimum=until == "optimum" or tol is not None,
                    ending=ENDINGS[iterate],
                    report=report,
                    save=None if path is None else Checkpoint(path, run, self).save,
                    progress=done,
                ).train()
        if warning:
            self._report_shortfall(warning)
        return result

    def fit_path(
        self,
        validation: loaders.Data,
        *,
        factors: Iterable[float] | None = None,
        validation_weight: Any = None,
        progress: bool = True,
    ) -> PathResult:
        """Choose the regularisation on held-out rows, with each fit starting from the last.

        It leaves the model and `param_groups` at the best point. Call `fit` to converge there.

        Args:
            validation: The held-out rows, in any form that `data` takes.
            factors: What to multiply both λ1 and λ2 by, in turn. By default they fall from 100 to
                0.01, and stop once the held-out loss has clearly turned.
            validation_weight: The held-out rows' `sample_weight`.
            progress: Whether to show a progress bar.
        """
        run = self._run
        require_unfrozen(run.model, "fit_path")
        factors = None if factors is None else list(factors)
        self._require_same(factors=factors)
        with plain_mode(run.model), self._unscheduled():
            source = run.source.other(validation, validation_weight)
            hyperparameters = self._hyperparameters()
            problem = run.prepare(hyperparameters)
            walk = Walk(run, problem, hyperparameters.lr, source.held_out(run.standard), factors)
            with reporter(run, progress) as report:
                result = walk.follow(report.epoch)
        self.param_groups[0].update(lambda1=result.best.lambda1, lambda2=result.best.lambda2)
        return result

    def duality_gap(self) -> float:
        """The gap's first term, as the last epoch measured it, or at the prior before that."""
        state = self._run.state
        return state.info.gap if state.active else self._record().duality_gap

    def certify(self) -> Certificate:
        """Estimate the whole duality gap, and how far the predictions are from the optimum's.

        It works on copies and on fresh particles, so the run goes on as if it had not been called.
        """
        with plain_mode(self._run.model):
            hyperparameters = self._hyperparameters()
            run = self._run.present(hyperparameters)
            return certificate(run, run.problem(hyperparameters))

    def predictive(self, validation: loaders.Data | None = None) -> Predictive:
        """A module from inputs to `(mean, std)`, or for labels to `(probabilities, std)`.

        The `std` of a real target includes the noise, which may depend on the input.

        Args:
            validation: Held-out rows, in any form that `data` takes, to calibrate the noise on.
                By default each training row's residual is taken as if it had been left out.
        """
        with plain_mode(self._run.model):
            return predictive(self._trained("predictive"), self._hyperparameters(), validation)

    def compress(self, width: int) -> nn.Sequential:
        """Stock layers with only `width` hidden units, fitted to the model on the training rows."""
        with plain_mode(self._run.model):
            return compress(self._trained("compress"), count("width", width))

    def log(self, writer: "SummaryWriter") -> None:
        """Write the current values to TensorBoard, with the epoch as the step, once an epoch."""
        if self._run.ranks.rank == 0:
            self._logbook.write(writer, self._run.state, self._record())

    def gather(self) -> MeanFieldNet:
        """A new model with the particles of all ranks. Every rank must call it, and gets one."""
        with plain_mode(self._run.model):
            return copy.deepcopy(self._run.whole_model())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "PSDCA trains one MeanFieldNet. Use a second optimizer for other parameters"
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole run, which default `torch.load` opens."""
        # Ours goes first among the hooks, so that the others see the run.
        with self.register_state_dict_post_hook(lambda _, saved: self._store(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved run. Load the model's `state_dict` as well."""
        # Ours goes last, so that the others can migrate what it reads.
        hook = self.register_load_state_dict_pre_hook(lambda _, saved: self._restore(saved))
        with hook, self._provisionally():
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_run", "_given", "_logbook", "_first_lr")}
        return super().__getstate__() | own

    def _store(self, state_dict: dict[str, Any]) -> None:
        with plain_mode(self._run.model):
            schema.wrap(state_dict, schema.store(self._run) | {"first_lr": self._first_lr})
        for group in state_dict["param_groups"]:
            # NumPy scalars, which a scheduler or a grid of λ leaves here, would not load.
            for name, value in group.items():
                if hasattr(value, "item"):
                    group[name] = value.item()

    def _restore(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Return what is left for `torch.optim` to load."""
        run = self._run
        with plain_mode(run.model):
            with schema.damage_explained():
                schema.check(run, state_dict)
                (group,) = state_dict["param_groups"]
                stored = Hyperparameters(*(float(group[name]) for name in Hyperparameters._fields))
                saved = schema.unwrap(state_dict)
                schema.restore(run, saved)
            # Formats before 4 did not store it, but a scheduler leaves it in the group.
            self._first_lr = saved.get("first_lr", group.get("initial_lr", stored.lr))
            run.idle_steps = min(run.idle_steps, run.source.batches - 1)
            self._logbook = Logbook(resumed=run.state.epoch > 0)
            if run.ranks.size > 1 and run.state.active:  # No rank has its model's state.
                problem = run.problem(stored)
                run.commit(problem, run.state, run.idle_steps)
        return {"state": {group["params"][0]: {schema.KEY: ()}}, "param_groups": [group]}

    def _run_epoch(self) -> None:
        run = self._run
        hyperparameters = self._hyperparameters()
        with plain_mode(run.model):
            problem = run.prepare(hyperparameters)
            idle_steps = run.source.batches - 1
            if run.source.backbone is not None and run.state.epoch == 0:
                # A head's later epochs each end a pass, which leaves it fitted to the backbone.
                idle_steps = max(idle_steps - 1, 0)
            state = run.solver.step(problem, run.state, hyperparameters.lr)
            self._commit(problem, state, idle_steps)

    def _commit(self, problem: Problem, state: State, idle_steps: int = 0) -> None:
        """`param_groups` follows a solver that chooses its own λ."""
        run = self._run
        has_chosen = run.has_chosen_lambdas(problem, state)
        try:
            run.commit(problem, state, idle_steps)
        finally:
            if has_chosen and run.state is state:
                lambda1, lambda2 = state.lambdas
                self.param_groups[0].update(lambda1=lambda1, lambda2=lambda2)

    def _update_rows(self, rows: Tensor) -> None:
        if not len(rows):
            return
        run = self._run
        hyperparameters = self._hyperparameters()
        with plain_mode(run.model):
            problem = run.prepare_for_rows(hyperparameters)
            rows = rows.to(problem.device)
            state = run.solver.update_rows(problem, run.state, rows, hyperparameters.lr)
            run.commit(problem, state)

    def _hyperparameters(self) -> Hyperparameters:
        in_group = _checked(self.param_groups[0])
        return in_group._replace(lr=max(in_group.lr, self._least_lr))

    def _users_settings(self) -> set[str]:
        """The names of those that were passed, or have been changed since."""
        present = _checked(self.param_groups[0])._asdict()
        changed = {name for name, value in present.items() if value != self.defaults[name]}
        if (present["lambda1"], present["lambda2"]) == self._run.state.chosen_lambdas:
            changed -= {"lambda1", "lambda2"}
        return self._given | changed

    @contextmanager
    def _unscheduled(self) -> Iterator[None]:
        """A fit goes to the optimum, which an `lr` that a schedule has used up would not reach."""
        self._least_lr = self._first_lr
        try:
            yield
        finally:
            self._least_lr = 0.0

    def _problem(self) -> Problem:
        return self._run.problem(self._hyperparameters())

    def _trained(self, method: str) -> Run:
        if not is_trained(self._run.model):
            raise RuntimeError(f"{method} needs a trained model. Call fit first")
        return self._run

    def _require_same(self, **arguments: Any) -> None:
        """Raise unless all ranks make this call alike."""
        settings = _checked(self.param_groups[0])._asdict()
        run = self._run
        settings["the epoch"] = run.state.epoch
        settings["changes to the particles"] = run.writer.finds_changes()
        run.ranks.require_same(settings | arguments)

    def _record(self) -> Record:
        with plain_mode(self._run.model):
            if self._run.state.active:
                return self._run.record(self._problem())
            hyperparameters = self._hyperparameters()
            run = self._run.present(hyperparameters)
            return run.record(run.problem(hyperparameters))


def so_far(optimizer: PSDCA) -> FitResult:
    """For a first call of `fit` that was interrupted."""
    with optimizer._provisionally():
        state = optimizer._run.state
    reason = Stop.INTERRUPTED.value
    return FitResult(
        converged=False, reason=reason, epochs=state.epoch, gap=state.info.gap, history=[]
    )


def kept_shortfalls(optimizer: PSDCA) -> list[str]:
    """From now on, why a fit did not converge goes in this list, and gives no warning."""
    shortfalls: list[str] = []
    optimizer._report_shortfall = shortfalls.append
    return shortfalls


def with_options(**options: Any) -> type[PSDCA]:
    """A PSDCA with these `Options`, which its constructor does not take."""
    return type("PSDCA", (PSDCA,), {"_options": options})


def with_tuning(**changes: Any) -> type[PSDCA]:
    """A PSDCA with these changes to its family's tuning, for the ablation and the tests."""
    return with_options(tuning=changes)


def _checked(group: dict[str, Any]) -> Hyperparameters:
    lr = group["lr"]
    if isinstance(lr, (float, Tensor)) and -ROUNDING < lr < 0:  # As a schedule's arithmetic leaves.
        lr = 0.0
    return Hyperparameters(
        lambda1=positive("lambda1", group["lambda1"]),
        lambda2=positive("lambda2", group["lambda2"]),
        lr=non_negative("lr", lr),
    )
