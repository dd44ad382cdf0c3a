"""Send metrics to TensorBoard."""

from pathlib import Path

from rlhf.checkpoint.logs import last_step
from rlhf.tracking.record import StepRecord


class TensorBoardLog:
    """Writes event files to `tensorboard/` in the run folder."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard then hides the steps that a resume is about to repeat.
        next_step = last_step(folder / "metrics.jsonl") + 1
        self._writer = SummaryWriter(folder / "tensorboard", purge_step=next_step)

    def log(self, record: StepRecord) -> None:
        for name, value in record.metrics.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, record.metrics["step"])

    def conclude(self) -> None:
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()
