"""One call of `fit`: what it does around each epoch of the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from torch_psdca.core.deadline import Deadline
from torch_psdca.solvers import loop
from torch_psdca.solvers.problem import Problem
from torch_psdca.solvers.state import State
from torch_psdca.solvers.stopping import Stop
from torch_psdca.training.endings import LastIterate, Progress
from torch_psdca.training.record import FitResult, Record
from torch_psdca.training.reporting import Report
from torch_psdca.training.run import Hyperparameters, Run


class Ended(NamedTuple):
    """A result that fell short of what was asked comes with a `warning`."""

    result: FitResult
    warning: str | None


class _Cost(NamedTuple):
    """Of an epoch. The `work` is in gradient evaluations."""

    seconds: float
    work: float


@dataclass(kw_only=True)
class Fit:
    """One call of `fit`, which goes on from `progress`. That is empty unless a checkpoint gave it.

    Attributes:
        step: Runs an epoch. Its hooks may change the `hyperparameters`, so those are read anew.
        commit: Makes a state the run's, with any λ that it has chosen.
        to_optimum: Whether to go on past a stop on held-out rows.
        save: Writes a checkpoint, if there is to be one.
    """

    run: Run
    step: Callable[[], object]
    commit: Callable[[Problem, State], None]
    hyperparameters: Callable[[], Hyperparameters]
    max_epochs: int
    deadline: Deadline
    tol: float | None
    to_optimum: bool
    ending: LastIterate
    report: Report
    save: Callable[[Progress], None] | None
    progress: Progress
    history: list[Record] = field(default_factory=list)
    _last_epoch: _Cost = field(init=False)

    def train(self) -> Ended:
        run = self.run
        reason = self._own_stop()
        if reason is Stop.HELD_OUT or (reason and self.progress.finished):
            return self._ended(reason)
        epochs_before = self.progress.epochs
        if epochs_before:  # The call that saved this epoch may have died before it logged it.
            self.report.log(self._record())
        state, reason = loop.run(
            self._advance,
            run.state,
            most_epochs=self.max_epochs - epochs_before,
            stop=self._stop,
            observe=self._observe,
        )
        problem = self._problem()
        lr = self.hyperparameters().lr
        chosen = self.ending.choose(run.solver, problem, state, self.progress.marks, lr)
        self.commit(problem, run.solver.finish(problem, chosen, lr))
        if self.progress.epochs > epochs_before:
            # The last record is that of the model that the call returns.
            self.history.append(self._record())
            self.report.epoch(self.history[-1])
        self._save(Progress(finished=True))
        return self._ended(self._own_stop() or reason)

    def _advance(self, state: State) -> State:
        run = self.run
        start = perf_counter()
        marks = self.ending.marks(run.solver, self._problem(), state, self.progress.marks)
        # Every step of a fit is an epoch, and so is the next step after it.
        run.idle_steps = 0
        self.step()
        run.idle_steps = 0
        was_upset = run.verify(self._problem(), self.hyperparameters().lr, self.tol)
        if was_upset or not run.solver.can_replay(run.state):
            marks = ()
        self._last_epoch = _Cost(seconds=perf_counter() - start, work=run.state.work - state.work)
        self.progress = Progress(epochs=self.progress.epochs + 1, marks=marks)
        return run.state

    def _stop(self, state: State) -> Stop | None:
        reason = self._own_stop()
        if reason is None and self.deadline.exists and self.run.ranks.on_first(self._is_late):
            return Stop.SECONDS
        return reason

    def _own_stop(self) -> Stop | None:
        reason = self.run.stop(self._problem(), self.tol)
        return None if reason is Stop.HELD_OUT and self.to_optimum else reason

    def _is_late(self) -> bool:
        """Whether one more epoch and the finish would pass the deadline, at the last one's pace."""
        last = self._last_epoch
        work = self.run.solver.work_to_end(self._problem(), self.run.state, last.work)
        epochs = work / last.work if last.work else 1
        return epochs * last.seconds > self.deadline.seconds_left

    def _observe(self, state: State) -> None:
        self.history.append(self._record())
        self._save(self.progress)  # First, or a run killed before its checkpoint would log twice.
        self.report.epoch(self.history[-1])

    def _save(self, progress: Progress) -> None:
        if self.save is not None:
            self.report.flush()  # The log may lack only the epoch that is being saved.
            self.save(progress)

    def _problem(self) -> Problem:
        return self.run.problem(self.hyperparameters())

    def _record(self) -> Record:
        return self.run.scored(self.run.record(self._problem()))

    def _ended(self, reason: Stop) -> Ended:
        obstacle = self._obstacle()
        if obstacle and reason.is_convergence:
            reason = Stop.STALLED
        result = FitResult(
            converged=reason.is_convergence,
            reason=reason.value,
            epochs=len(self.history),
            gap=self.run.state.info.gap,
            history=self.history,
        )
        return Ended(result, self._warning(reason, obstacle))

    def _obstacle(self) -> str | None:
        if not self.hyperparameters().lr:
            return "lr=0 leaves the duals alone. Set it to 1"
        return self.run.obstacle(self._problem())

    def _warning(self, reason: Stop, obstacle: str | None) -> str | None:
        """A budget of time is no limit that the user may have overlooked, so it gets none."""
        if reason is Stop.STALLED:
            return f"fit did not converge, though its progress has ended. {obstacle}"
        if reason is not Stop.EPOCHS:
            return None
        state = self.run.state
        lr = self.hyperparameters().lr
        advice = obstacle or self.run.solver.advice(state, self.tol, self.max_epochs, lr)
        return (
            f"fit did not converge in max_epochs={self.max_epochs}: the duality gap is "
            f"{state.info.gap:.2g} and its Monte Carlo floor is {state.info.floor:.2g}. {advice}"
        )
