"""The progress bar and TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torch_psdca.progress import progress
from torch_psdca.training.record import Record, Validated
from torch_psdca.training.run import Run

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

MARK = "gap_floor"  # Written first in each epoch. A user may log a `loss` too, but not this.


class Report(NamedTuple):
    """`epoch` shows and logs a new record, `log` only logs one, and `flush` writes the log out."""

    epoch: Callable[[Record | Validated], None]
    log: Callable[[Record | Validated], None]
    flush: Callable[[], None]


@contextmanager
def reporter(
    run: Run, shown: bool, writer: "SummaryWriter | None" = None, logbook: "Logbook | None" = None
) -> Iterator[Report]:
    """Only rank 0 reports."""
    leads = run.ranks.rank == 0

    def log(record: Record | Validated) -> None:
        if leads and writer is not None and logbook is not None:
            logbook.write(writer, run, record)

    def flush() -> None:
        if leads and writer is not None:
            writer.flush()

    # A fit stops by itself, so a bar towards max_epochs would promise the wrong time.
    with progress(shown and leads, desc="PSDCA", unit=" epochs") as bar:

        def epoch(record: Record | Validated) -> None:
            bar.set_postfix_str(
                f"{record.phase}, gap={record.duality_gap:.1e}, floor={record.gap_floor:.1e}, "
                f"loss={record.loss:.3g}, particles={record.active_particles}",
                refresh=False,
            )
            bar.update()
            log(record)

        yield Report(epoch, log, flush)
    flush()


class Logbook:
    """Writes a run to TensorBoard, at most once for each writer, tag and epoch.

    A resumed run skips the epochs that the writer's folder holds already with the same values.
    Purging them instead would also hide the user's own curves, whose steps are not epochs.
    """

    def __init__(self, resumed: bool = False) -> None:
        self.resumed = resumed
        self._writer: SummaryWriter | None = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Logbook, (self.resumed,)  # A writer cannot be copied.

    def write(self, writer: "SummaryWriter", run: Run, record: Record | Validated) -> None:
        if writer is not self._writer:
            self._writer, self._logged = writer, set[tuple[str, int]]()
            self._marks, self._earlier = _logged(writer) if self.resumed else (set(), set())
        scalars, step = {MARK: None} | record._asdict() | {"epoch": None}, record.epoch
        if (step, float(np.float32(record.gap_floor))) in self._marks:
            self._logged |= {entry for entry in self._earlier if entry[1] == step}
        weights = {"weights": run.state.weights.values} if step else {}
        histograms = weights | {"duals": run.state.duals}
        for add, entries in ((writer.add_scalar, scalars), (writer.add_histogram, histograms)):
            for tag, value in entries.items():
                if value is not None and (tag, step) not in self._logged:
                    add(tag, value, step)
                    self._logged.add((tag, step))


def _logged(writer: "SummaryWriter") -> tuple[set[tuple[int, float]], set[tuple[str, int]]]:
    """The steps and values of MARK in the writer's folder, and all its tags and steps."""
    # Imported here, because TensorBoard is slow to import and most runs never read it back.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    writer.flush()
    everything = {"scalars": 0, "histograms": 0}
    events = EventAccumulator(str(writer.log_dir), everything, purge_orphaned_data=False).Reload()
    found = {
        (tag, event.step)
        for kind, read in (("scalars", events.Scalars), ("histograms", events.Histograms))
        for tag in events.Tags()[kind]
        for event in read(tag)
    }
    marks = events.Scalars(MARK) if MARK in events.Tags()["scalars"] else []
    return {(event.step, event.value) for event in marks}, found
