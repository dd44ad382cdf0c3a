"""Sends each step's results to the run folder, the terminal, W&B and TensorBoard."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlhf.checkpoint.manager import CheckpointManager
from rlhf.checkpoint.run_folder import read_log
from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.tracking import console
from rlhf.tracking.diagnosis import Diagnostician
from rlhf.tracking.html_report import render_report
from rlhf.tracking.progress import Progress
from rlhf.tracking.rows import json_safe
from rlhf.tracking.wandb_log import WandbLog
from rlhf.utils.files import write_text

logger = logging.getLogger(__name__)


class Tracker:
    """Every method but `close` is collective, and acts on rank 0."""

    def __init__(
        self,
        config: Config,
        store: CheckpointManager,
        progress: Progress,
        wandb_mode: str,
        expects_an_end: bool,
    ) -> None:
        self._steps, self._store, self._progress = config.run.steps, store, progress
        self._diagnostician = Diagnostician(config, expects_an_end)
        self.listeners: list[Callable[[dict[str, Any]], object]] = []
        self._wandb = self._board = None
        if not store.world.is_main:
            return
        last_step = -1
        for row in read_log(store.path / "metrics.jsonl"):  # a resumed run has said these already
            self._diagnostician.see(row)
            last_step = row["step"]
        if wandb_mode != "disabled":
            self._wandb = WandbLog(config, wandb_mode, store.folder.id, store.path)
        if config.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(store.path / "tensorboard", purge_step=last_step + 1)

    def record(self, metrics: dict[str, Any], rows: list[dict[str, Any]]) -> None:
        """`rows` are the step's samples and traces."""
        metrics = json_safe(metrics)
        samples, traces = (
            [row for row in rows if (row["split"] == "trace") == wanted] for wanted in (False, True)
        )
        findings = self._diagnostician.see(metrics)
        self._store.append_logs(
            {"samples": samples, "traces": traces, "diagnoses": findings, "metrics": [metrics]}
        )
        if self._wandb is not None:
            self._wandb.log(metrics, samples, traces, findings)
        for name, value in metrics.items():
            if self._board and name != "step" and value is not None:
                self._board.add_scalar(name, value, metrics["step"])
        self._progress.end_step(metrics["step"], self._steps)
        logger.info("%s", console.step_lines(metrics, self._steps, self._progress.time_left))
        for finding in findings:
            logger.warning("%s", finding["message"])
        for listener in self.listeners:
            listener(dict(metrics))

    def conclude(self) -> None:
        """Write the report, and show what has changed."""
        path = self._store.path

        def conclude() -> None:
            self._write_report()
            if comparison := console.before_and_after(
                read_log(path / "samples.jsonl", b'"split": "eval"')
            ):
                logger.info("%s\n", comparison)
            if self._wandb is not None:
                self._wandb.conclude(path)

        self._store.world.on_main(conclude)

    def close(self, failed: bool) -> None:
        if failed and self._store.world.is_main:
            with suppress(RunError):  # the first failure is the one to tell
                self._write_report()
        if self._board is not None:
            self._board.close()
        if self._wandb is not None:
            self._wandb.close(int(failed))

    def _write_report(self) -> None:
        write_text(self._store.path / "report.html", render_report([self._store.path]))
