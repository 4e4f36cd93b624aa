"""One call of `fit`: what it does around each epoch of the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from torch_psdca.data.source import Source
from torch_psdca.data.training_set import TrainingSet
from torch_psdca.solvers import loop
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.storage.checkpoint import Checkpoint
from torch_psdca.training.endings import LastIterate, Progress
from torch_psdca.training.record import FitResult, Record
from torch_psdca.training.reporting import Report
from torch_psdca.training.run import Run


@dataclass(frozen=True)
class Fit:
    """One call of `fit`. `step` runs an epoch. Its hooks may change the `settings`: λ and lr."""

    run: Run
    step: Callable[[], object]
    settings: Callable[[], tuple[Problem, float]]
    max_epochs: int
    tol: float | None
    ending: LastIterate
    validation: Source | None = None
    _held_out: dict[object, TrainingSet] = field(default_factory=dict)

    def train(
        self, progress: Progress, report: Report, checkpoint: Checkpoint | None
    ) -> tuple[FitResult, str | None]:
        """Go on from `progress`, which is empty unless it came from the checkpoint.

        A result that has not converged comes with a warning.
        """

        def save(done: Progress) -> None:
            if checkpoint is not None:
                report.flush()  # The log may lack only the epoch that is being saved.
                checkpoint.save(done)

        run, solver, history, first = self.run, self.run.solver, [], progress.epochs

        def advance(state: State) -> State:
            nonlocal progress
            marks = self.ending.marks(solver, self.settings()[0], state, progress)
            run.idle_steps = 0
            self.step()
            run.idle_steps, (problem, lr) = 0, self.settings()
            if (checked := solver.verified(problem, run.state, lr, self.tol)) is not run.state:
                run.commit(problem, checked)
                marks = () if checked.verdict.lost else marks  # A replay would omit the rescue.
            progress = Progress(progress.epochs + 1, marks)
            return run.state

        def observe(state: State) -> None:
            history.append(self._record())
            save(progress)  # First, or a run killed before it has a checkpoint would log twice.
            report.epoch(history[-1])

        converged = partial(solver.converged, tol=self.tol)
        if progress.finished and converged(run.state):
            return self._result([])
        progress = replace(progress, finished=False)
        if first:
            report.log(self._record())
        state = loop.run(advance, run.state, converged, self.max_epochs - first, observe)
        problem, lr = self.settings()
        chosen = self.ending.choose(solver, problem, state, progress, lr)
        run.commit(problem, solver.finish(problem, chosen, lr))
        if progress.epochs > first:  # The last record is that of the model that the call returns.
            history.append(self._record())
            report.epoch(history[-1])
        save(Progress(finished=True))
        return self._result(history)

    def _record(self) -> Record:
        run, record = self.run, self.run.record(self.settings()[0])
        if self.validation is None:
            return record
        key = run.fingerprint.digest, id(run.standard)
        if key not in self._held_out:
            self._held_out.clear()
            self._held_out[key] = self.validation.held_out(run.standard)
        rows = self._held_out[key]
        predictions = rows.predicted(run.model if run.ranks.size == 1 else run.whole_model())
        return replace(
            record,
            validation_loss=rows.mean_loss(predictions),
            validation_accuracy=rows.accuracy(predictions),
        )

    def _result(self, history: list[Record]) -> tuple[FitResult, str | None]:
        state, solver, (problem, lr) = self.run.state, self.run.solver, self.settings()
        cause = self.run.obstacle(problem) if lr else "lr=0 leaves the duals alone. Set it to 1"
        if solver.converged(state, self.tol):
            warning = cause and f"fit did not converge, though its progress has ended. {cause}"
        else:
            warning = (
                f"fit did not converge in max_epochs={self.max_epochs}: the duality gap is "
                f"{state.info.gap:.2g} and its Monte Carlo floor is {state.info.floor:.2g}. "
                + (cause or solver.advice(state, self.tol, self.max_epochs, lr))
            )
        return FitResult(
            converged=warning is None, epochs=len(history), gap=state.info.gap, history=history
        ), warning
