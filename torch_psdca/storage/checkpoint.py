"""The file that `fit` saves to and resumes from."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from torch_psdca.data.memory import workplace
from torch_psdca.storage import files, schema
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
        marks = [schema.stored(run.whole(mark)) for mark in progress.marks]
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
        model, optimizer, fit = run.ranks.on_first(
            partial(files.read, self.path, ("model", "optimizer", "fit"))
        )
        with schema.whole():
            schema.check(run, optimizer)
            saved = optimizer["param_groups"][0] | {"seed": optimizer[schema.KEY]["seed"]}
            here = self.optimizer.param_groups[0] | {"seed": run.solver.seed}
            ahead = optimizer[schema.KEY]["state"]["epoch"] > run.state.epoch
            lambdas = ("lambda1", "lambda2")
        ours = not ahead and (saved["lambda1"], saved["lambda2"]) in run.lambdas
        fixed = (
            [name for name in lambdas if name in given]
            if ahead
            else [*lambdas * (not ours), "seed"]
        )
        for name in fixed:
            if saved[name] != here[name]:
                raise ValueError(
                    f"{self.path} was saved with {name}={saved[name]:g}, but this optimizer has "
                    f"{here[name]:g}. Choose another path, or resume with the saved value. "
                    "You can then change a lambda in param_groups"
                )
        if not ahead:
            return Progress()
        for name in ("lr", *["seed"] * ("seed" in given)):
            if saved[name] != here[name]:
                warnings.warn(
                    f"fit resumes the run in {self.path}, whose {name}={saved[name]} replaces this "
                    f"optimizer's {here[name]}. For a new run, choose another path",
                    stacklevel=3,
                )
        self.optimizer.load_state_dict(optimizer)
        if run.ranks.size == 1:
            run.model.load_state_dict(model)
        marks = (run.own(schema.restored_state(mark)) for mark in fit["marks"])
        placed = tuple(mark.to(workplace(run.model)) for mark in marks)
        return Progress(fit["epochs"], placed, fit["finished"])
