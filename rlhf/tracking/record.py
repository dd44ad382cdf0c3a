"""What a step reports, and the interface of the dashboards that receive it."""

from dataclasses import dataclass
from typing import Any, Protocol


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
