"""The progress bar and TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torch_psdca.progress import progress
from torch_psdca.solvers.state import State
from torch_psdca.training.record import Record
from torch_psdca.training.run import Run

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

# The tag by which a folder's epochs are recognised. It is written first, and no user logs it.
MARK = "gap_floor"


class Report(NamedTuple):
    """`epoch` shows and logs a new record, `log` only logs one, and `flush` writes the log out."""

    epoch: Callable[[Record], None]
    log: Callable[[Record], None]
    flush: Callable[[], None]


@contextmanager
def reporter(
    run: Run, shown: bool, writer: "SummaryWriter | None" = None, logbook: "Logbook | None" = None
) -> Iterator[Report]:
    """Only rank 0 reports."""
    leads = run.ranks.rank == 0

    def log(record: Record) -> None:
        if leads and writer is not None and logbook is not None:
            logbook.write(writer, run.state, record)

    def flush() -> None:
        if leads and writer is not None:
            writer.flush()

    # A fit stops by itself, so a bar towards max_epochs would promise the wrong time.
    with progress(shown and leads, desc="PSDCA", unit=" epochs") as bar:

        def epoch(record: Record) -> None:
            held_out = record.validation_loss
            bar.set_postfix_str(
                f"{record.phase}, gap={record.duality_gap:.1e}, floor={record.gap_floor:.1e}, "
                f"loss={record.loss:.3g}, "
                + ("" if held_out is None else f"held-out loss={held_out:.3g}, ")
                + f"particles={record.active_particles}",
                refresh=False,
            )
            bar.update()
            log(record)

        yield Report(epoch=epoch, log=log, flush=flush)
    flush()


class _Folder(NamedTuple):
    """What a writer's folder held: the steps and values of MARK, and all its tags and steps."""

    marks: frozenset[tuple[int, float]] = frozenset()
    entries: frozenset[tuple[str, int]] = frozenset()

    @staticmethod
    def of(writer: "SummaryWriter") -> "_Folder":
        # Imported here, because TensorBoard is slow to import and most runs never read it back.
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        writer.flush()
        everything = {"scalars": 0, "histograms": 0}
        events = EventAccumulator(str(writer.log_dir), everything, purge_orphaned_data=False)
        tags = events.Reload().Tags()
        scalars = {tag: events.Scalars(tag) for tag in tags["scalars"]}
        histograms = {tag: events.Histograms(tag) for tag in tags["histograms"]}
        series = [*scalars.items(), *histograms.items()]
        return _Folder(
            marks=frozenset((event.step, event.value) for event in scalars.get(MARK, [])),
            entries=frozenset((tag, event.step) for tag, found in series for event in found),
        )

    def entries_of(self, record: Record) -> set[tuple[str, int]]:
        """The tags that this very epoch has here already, each with its step."""
        if (record.epoch, float(np.float32(record.gap_floor))) not in self.marks:
            return set()
        return {(tag, step) for tag, step in self.entries if step == record.epoch}


class Logbook:
    """Writes a run to TensorBoard, at most once for each writer, tag and epoch.

    A resumed run skips the epochs that the writer's folder holds already with the same values.
    Purging them instead would also hide the user's own curves, whose steps are not epochs.
    """

    def __init__(self, resumed: bool = False) -> None:
        self.resumed = resumed
        self._writer: SummaryWriter | None = None
        self._folder = _Folder()
        self._logged: set[tuple[str, int]] = set()

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Logbook, (self.resumed,)  # A writer cannot be copied.

    def write(self, writer: "SummaryWriter", state: State, record: Record) -> None:
        if writer is not self._writer:
            self._writer = writer
            self._folder = _Folder.of(writer) if self.resumed else _Folder()
            self._logged = set()
        self._logged |= self._folder.entries_of(record)
        self._add(writer.add_scalar, MARK, record.gap_floor, record.epoch)
        for tag, value in record.scalars().items():
            self._add(writer.add_scalar, tag, value, record.epoch)
        if record.epoch:
            self._add(writer.add_histogram, "weights", state.weights.values, record.epoch)
        self._add(writer.add_histogram, "duals", state.duals, record.epoch)

    def _add(self, add: Callable[..., None], tag: str, value: object, step: int) -> None:
        if (tag, step) not in self._logged:
            add(tag, value, step)
            self._logged.add((tag, step))
