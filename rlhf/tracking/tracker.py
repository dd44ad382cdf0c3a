"""Send each step's results to the run folder, the terminal and the dashboards."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.checkpoint.manager import CheckpointManager
from rlhf.comparison.parting import JudgeWatch
from rlhf.config.schema import Config
from rlhf.config.secrets import stored_form
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.tracking import console
from rlhf.tracking.diagnosis import DiagnosisSettings, Diagnostician
from rlhf.tracking.html_report import render_report
from rlhf.tracking.record import Dashboard, StepRecord, TensorBoardLog
from rlhf.tracking.rows import json_safe, reward_metric
from rlhf.tracking.run_summary import RunSummary, read_run, read_samples
from rlhf.tracking.wandb_log import WandbLog, choose_mode, uploads_terminal
from rlhf.utils.files import write_text
from rlhf.utils.plugins import require_package
from rlhf.utils.progress import Progress

logger = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass
class Tracker:
    """Reports on a run. Every rank must call `record` and `conclude`, and only rank 0 writes."""

    folder: Path
    world: World
    steps: int
    reward_terms: list[str]
    progress: Progress
    diagnostician: Diagnostician
    append_logs: Callable[[dict[str, list[Row]]], None]
    dashboards: list[Dashboard]
    judges: JudgeWatch | None = None
    prints_samples: bool = True

    def record(self, metrics: Row, rows: list[Row]) -> None:
        """Report one step. `rows` holds its samples, its traces and its scored examples."""
        metrics = json_safe(metrics)
        samples = [row for row in rows if row["split"] in ("train", "eval")]
        record = StepRecord(
            metrics=metrics,
            samples=samples,
            traces=[row for row in rows if row["split"] == "trace"],
            diagnoses=self.diagnostician.diagnose(metrics)
            + (self.judges.check(metrics, samples) if self.judges else []),
        )
        # The metrics go last, so a step that has them has all of its other rows.
        self.append_logs(
            {
                "samples": record.samples,
                "traces": record.traces,
                "examples": [row for row in rows if row["split"] == "example"],
                "diagnoses": record.diagnoses,
                "metrics": [metrics],
            }
        )
        for dashboard in self.dashboards:
            dashboard.log(record)
        self._print(record)

    def conclude(self) -> None:
        """Write the report of a finished run, and show how its responses have changed."""
        self.world.on_main(self._conclude_on_main)

    def close(self, failed: bool) -> None:
        """Close the dashboards. A run that failed still gets its report."""
        if failed and self.world.is_main:
            # The error that stopped the run is the one to tell, not one that follows from it.
            with suppress(RunError):
                self._write_report()
        for dashboard in self.dashboards:
            dashboard.close(failed)

    def _print(self, record: StepRecord) -> None:
        self.progress.end_step(record.metrics["step"], self.steps)
        terms = {term: reward_metric(term) for term in self.reward_terms}
        lines = console.step_lines(record.metrics, self.steps, self.progress.time_left, terms)
        logger.info("%s", lines)
        for finding in record.diagnoses:
            logger.warning("%s", finding["message"])

    def _conclude_on_main(self) -> None:
        evaluated_steps = self._write_report().evaluated_steps
        if len(evaluated_steps) > 1 and self.prints_samples:
            first = read_samples(self.folder, evaluated_steps[0], "eval")
            last = read_samples(self.folder, evaluated_steps[-1], "eval")
            if comparison := console.before_and_after(first, last):
                logger.info("%s\n", comparison)
        for dashboard in self.dashboards:
            dashboard.conclude()

    def _write_report(self) -> RunSummary:
        summary = read_run(self.folder)
        write_text(self.folder / "report.html", render_report([summary]))
        return summary


def check_tracking(config: Config, world: World) -> str:
    """Check the dashboards' settings, and return the W&B mode. Every rank must call this."""
    if config.run.tensorboard:
        require_package("tensorboard", "run.tensorboard=true")
    return world.on_main(lambda: choose_mode(config.wandb))


def open_tracker(
    config: Config,
    world: World,
    checkpoints: CheckpointManager,
    wandb_mode: str,
    expects_an_end: bool,
) -> Tracker:
    """Open the tracker, once the logs have been cut back to the checkpoint."""
    folder = checkpoints.path
    diagnostician = Diagnostician(_diagnosis_settings(config, expects_an_end))
    dashboards: list[Dashboard] = []
    if world.is_main:
        diagnostician.resume(folder)
        if config.run.tensorboard:
            dashboards.append(TensorBoardLog(folder))
        if wandb_mode != "disabled":
            run_id = checkpoints.run_id
            stored_config = stored_form(config)
            dashboards.append(WandbLog(config.wandb, wandb_mode, run_id, folder, stored_config))
    return Tracker(
        folder=folder,
        world=world,
        steps=config.run.steps,
        reward_terms=list(config.reward.terms),
        progress=world.progress,
        diagnostician=diagnostician,
        append_logs=checkpoints.append_logs,
        dashboards=dashboards,
        judges=JudgeWatch(folder) if world.is_main and config.eval.rewards else None,
        prints_samples=config.wandb.samples or not uploads_terminal(),
    )


def _diagnosis_settings(config: Config, expects_an_end: bool) -> DiagnosisSettings:
    return DiagnosisSettings(
        is_choice_policy=config.model.kind == "choice",
        uses_16_bits=config.model.precision in ("bf16", "fp16"),
        uses_vllm=config.vllm.is_used,
        uses_gspo=config.algorithm.loss.get("name") == "gspo",
        kl_target=config.kl.target,
        max_new_tokens=config.rollout.max_new_tokens,
        expects_an_end=expects_an_end,
        steps=config.run.steps,
        idle_steps=max(config.optim.warmup_of(config.run.steps), config.critic.warmup_steps),
        has_auto_rate=config.optim.lr == "auto",
        has_kl_horizon=config.kl.horizon is not None,
        resets_reference=bool(config.kl.reset_every),
    )
