"""Send metrics to TensorBoard."""

from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.tracking.record import StepRecord

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardLog:
    """Writes event files to `tensorboard/` in the run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: SummaryWriter | None = None

    def log(self, record: StepRecord) -> None:
        step = record.metrics["step"]
        if self._writer is None:  # A command that logs nothing makes no event file.
            from torch.utils import tensorboard

            # TensorBoard then hides the steps that a resume repeats.
            self._writer = tensorboard.SummaryWriter(self._folder, purge_step=step)
        for name, value in record.metrics.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, step)

    def conclude(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
