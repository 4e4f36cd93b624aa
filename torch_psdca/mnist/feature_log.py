"""A TensorBoard writer that adds the measures of feature learning to what `fit` logs."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from torch_psdca.diagnostics import kernel_alignment, singular_values
from torch_psdca.mnist.digits import Split
from torch_psdca.network.model import MeanFieldNet

RANKS = (1, 2, 3, 4, 5, 10, 100)
CHART, CHARTED = "gap_and_floor", ("duality_gap", "gap_floor")


class FeatureLog(SummaryWriter):
    """They cost more than an epoch, so they follow the gap only at epochs 1, 2, 4, 8 and so on."""

    def __init__(self, folder: Path, model: MeanFieldNet, splits: dict[str, Split]) -> None:
        super().__init__(str(folder))
        self._model, self._splits, self._last_epoch = model, splits, 0
        # TensorBoard gives each folder one colour, so the floor is drawn from a second one.
        self._floor = SummaryWriter(str(folder / "floor"))

    def add_scalar(self, tag: str, *args: Any, **kwargs: Any) -> None:
        super().add_scalar(tag, *args, **kwargs)
        if tag in CHARTED:
            write = self._floor.add_scalar if tag == "gap_floor" else super().add_scalar
            write(CHART, *args, **kwargs)
        if tag == "duality_gap" and args[1].bit_count() == 1:
            self.add_features(args[1])

    def flush(self) -> None:
        super().flush()
        self._floor.flush()

    def close(self) -> None:
        super().close()
        self._floor.close()

    def add_features(self, epoch: int) -> None:
        if epoch == self._last_epoch:
            return
        self._last_epoch = epoch
        for name, split in self._splits.items():
            alignment = kernel_alignment(self._model, *split)
            self.add_scalar(f"kernel_alignment/{name}", alignment, epoch)
        for rank, value in enumerate(singular_values(self._model).tolist(), 1):
            if rank in RANKS:
                self.add_scalar(f"singular_values/{rank}", value, epoch)
