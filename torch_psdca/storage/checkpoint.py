"""The file that `fit` saves to and resumes from."""

import os
import pickle
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from torch_psdca.data.memory import workplace
from torch_psdca.storage import schema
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
        marks = [schema.stored(run.whole(mark)) for mark in progress.marks]
        content = {
            "model": run.whole_model().state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "fit": {"epochs": progress.epochs, "marks": marks, "finished": progress.finished},
        }
        run.ranks.on_first(partial(write, self.path, content))

    def resume(self, given: set[str]) -> Progress:
        """Load the file if it is ahead of the run. Return how far the saving call had come.

        Settings that the caller has not `given` yield to the stored ones.
        """
        run = self.run
        if not run.ranks.on_first(self.path.exists):
            return Progress()
        model, optimizer, fit = run.ranks.on_first(partial(_read, self.path))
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


def write(path: Path, content: Stored) -> None:
    """Replace the file at `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.psdca-partial")
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the real one.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise cause or error from None
        message = f"{cause.strerror or cause}. The last checkpoint is intact"
        raise OSError(cause.errno, message, str(path)) from error
    finally:
        torch.serialization.set_crc32_options(checksums)
        draft.unlink(missing_ok=True)


def _read(path: Path) -> tuple[Stored, Stored, Stored]:
    unreadable = pickle.UnpicklingError, EOFError, OSError, RuntimeError, LookupError, TypeError
    unreadable += zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError  # type: ignore[assignment]
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:  # torch.load does not read the checksums.
                if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                    raise zipfile.BadZipFile(f"{entry} fails its checksum")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
            return saved["model"], saved["optimizer"], saved["fit"]
        except unreadable as error:
            raise ValueError(
                f"{path} is damaged, or is not a checkpoint written by fit. Choose another path"
            ) from error
