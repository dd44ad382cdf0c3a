"""What a dashboard is given of each step, and the one that writes it for TensorBoard."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


@dataclass(frozen=True)
class StepRecord:
    """One step's rows of metrics.jsonl, samples.jsonl, traces.jsonl and diagnoses.jsonl."""

    metrics: dict[str, Any]
    samples: list[dict[str, Any]]
    traces: list[dict[str, Any]]
    diagnoses: list[dict[str, Any]]


class Dashboard(Protocol):
    """A place outside the run folder's logs where results are sent. Only rank 0 has any."""

    def log(self, record: StepRecord) -> None:
        """Send one step's results."""

    def conclude(self) -> None:
        """Send what is known only once the run has finished and exported its model."""

    def close(self, failed: bool) -> None:
        """Flush what has been sent, however the run ended."""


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
