"""A TensorBoard writer that adds the measures of feature learning to what `fit` logs."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from torch_psdca.diagnostics import kernel_alignment, singular_values
from torch_psdca.mnist.digits import Split
from torch_psdca.network.model import MeanFieldNet

RANKS = (1, 2, 3, 4, 5, 10, 100)  # Those of the singular values that are logged.
CHART = "gap_and_floor"


class FeatureLog(SummaryWriter):
    """They cost more than an epoch, so they follow the gap only at epochs 1, 2, 4, 8 and so on."""

    def __init__(self, folder: Path, model: MeanFieldNet, splits: dict[str, Split]) -> None:
        super().__init__(str(folder))
        self._model = model
        self._splits = splits
        self._last_epoch = 0
        # TensorBoard gives each folder one colour, so the floor is drawn from a second one.
        self._floor = SummaryWriter(str(folder / "floor"))
        layout = {"Convergence": {"duality gap and its floor": ["Multiline", [CHART]]}}
        self.add_custom_scalars(layout)

    def add_scalar(self, tag: str, value: float, epoch: int) -> None:  # type: ignore[override]
        super().add_scalar(tag, value, epoch)
        if tag == "gap_floor":
            self._floor.add_scalar(CHART, value, epoch)
        if tag == "duality_gap":
            super().add_scalar(CHART, value, epoch)
            is_power_of_two = epoch.bit_count() == 1
            if is_power_of_two:
                self.add_features(epoch)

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
