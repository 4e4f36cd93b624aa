"""The file that `fit` saves to and resumes from."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from torch_psdca.data.memory import workplace
from torch_psdca.storage import files, schema
from torch_psdca.storage.migrations import Stored
from torch_psdca.training.endings import Progress
from torch_psdca.training.run import Run


@dataclass(frozen=True)
class Checkpoint:
    """Rank 0 alone reads and writes `path`, but every rank must make the calls."""

    path: Path
    run: Run
    optimizer: torch.optim.Optimizer

    def save(self, progress: Progress) -> None:
        run = self.run
        marks = [schema.stored_state(run, mark) for mark in progress.marks]
        content = {
            "model": run.whole_model().state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "fit": {"epochs": progress.epochs, "marks": marks, "finished": progress.finished},
        }
        run.ranks.on_first(partial(files.write, self.path, content))

    def resume(self, given: set[str]) -> Progress:
        """Load the file if it is ahead of the run. Return how far the saving call had come.

        Settings that the caller has not `given` yield to the stored ones.
        """
        run = self.run
        if not run.ranks.on_first(self.path.exists):
            return Progress()
        read = partial(files.read, self.path, ("model", "optimizer", "fit"))
        model, optimizer, fit = run.ranks.on_first(read)
        with schema.damage_explained():
            schema.check(run, optimizer)
            saved_run = schema.unwrap(optimizer)
            saved = optimizer["param_groups"][0] | {"seed": saved_run["seed"]}
            is_ahead = saved_run["state"]["epoch"] > run.state.epoch
        if not is_ahead:
            self._require_own(saved)
            return Progress()
        self._require_same(saved, given & {"lambda1", "lambda2"})
        self._warn_of_replaced(saved, {"lr"} | (given & {"seed"}))
        self.optimizer.load_state_dict(optimizer)
        if run.ranks.size == 1:
            run.model.load_state_dict(model)
        whole_marks = (schema.restored_state(run, mark, saved_run) for mark in fit["marks"])
        marks = tuple(run.own(mark).to(workplace(run.model)) for mark in whole_marks)
        return Progress(epochs=fit["epochs"], marks=marks, finished=fit["finished"])

    @property
    def _present(self) -> Stored:
        return self.optimizer.param_groups[0] | {"seed": self.run.solver.seed}

    def _require_own(self, saved: Stored) -> None:
        """A file that is about to be overwritten must come from this run's own past."""
        if (saved["lambda1"], saved["lambda2"]) not in self.run.past_lambdas:
            self._require_same(saved, {"lambda1", "lambda2"})
        self._require_same(saved, {"seed"})

    def _require_same(self, saved: Stored, names: set[str]) -> None:
        for name in sorted(names):
            if saved[name] != self._present[name]:
                raise ValueError(
                    f"{self.path} was saved with {name}={saved[name]:g}, but this optimizer has "
                    f"{self._present[name]:g}. Choose another path, or resume with the saved "
                    "value. You can then change a lambda in param_groups"
                )

    def _warn_of_replaced(self, saved: Stored, names: set[str]) -> None:
        for name in sorted(names):
            if saved[name] != self._present[name]:
                warnings.warn(
                    f"fit resumes the run in {self.path}, whose {name}={saved[name]} replaces this "
                    f"optimizer's {self._present[name]}. For a new run, choose another path",
                    stacklevel=4,
                )
