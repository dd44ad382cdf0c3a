"""Results to Weights & Biases, on our own step axis so that a resume can repeat a step."""

import logging
import netrc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from rlhf.checkpoint.run_folder import read_log
from rlhf.config.schema import Config
from rlhf.errors import UserError, first_line
from rlhf.tracking.rows import is_showcased

logger = logging.getLogger(__name__)

Row = dict[str, Any]
_TABLE_ROWS = 16


def choose_mode(asked: str) -> str:
    """Never prompts, and never touches the network."""
    if asked == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    if asked == "auto":
        return "online" if is_logged_in() else "disabled"
    if asked == "online" and not is_logged_in():
        raise UserError(
            "wandb.mode=online, but you are not logged in. Run `wandb login`, or set wandb.mode=offline."
        )
    return asked


def is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class WandbLog:
    def __init__(self, config: Config, mode: Any, run_id: str, folder: Path) -> None:
        import wandb  # a second that a run without W&B need not wait

        def start(mode: Any) -> Any:
            return wandb.init(
                id=os.environ.get("WANDB_RUN_ID")
                if "WANDB_SWEEP_ID" in os.environ
                else run_id,  # an agent names its runs
                name=folder.resolve().name,
                project=config.wandb.project,
                entity=config.wandb.entity,
                config=asdict(config),
                dir=folder,
                mode=mode,
                resume="allow" if mode == "online" else None,
                allow_val_change=True,
                settings=wandb.Settings(
                    init_timeout=20,
                    finish_timeout=600 if config.wandb.upload_model else 60,
                    console="off",
                    silent=True,
                ),
            )

        self._wandb, self._uploads_model = wandb, config.wandb.upload_model
        self._findings: list[Row] = list(read_log(folder / "diagnoses.jsonl"))
        self._has_warned = False
        self._run: Any = None
        with self._outage_tolerated():
            try:
                self._run = start(mode)
            except wandb.Error as error:
                logger.warning(
                    "W&B did not start (%s). Logging offline, for `wandb sync`.", first_line(error)
                )
                wandb.teardown()
                self._run = start("offline")
            self._run.define_metric("*", step_metric="step")
            logger.info("W&B: %s", self._run.dir if self._run.offline else self._run.url)

    def log(self, metrics: Row, samples: list[Row], traces: list[Row], findings: list[Row]) -> None:
        values = {name: value for name, value in metrics.items() if value is not None}
        trained, evaluated = (
            [row for row in samples if row["split"] == split] for split in ("train", "eval")
        )
        self._findings += findings
        with self._outage_tolerated():
            for name in ("reward", "length"):
                if numbers := [row[name] for row in trained if row[name] is not None]:
                    values[f"histograms/{name}"] = self._wandb.Histogram(numbers, num_bins=32)
            tables = {
                "samples/train": traces or trained[:_TABLE_ROWS] * is_showcased(metrics["step"]),
                "samples/eval": evaluated[:_TABLE_ROWS],
            }
            values |= {name: self._table(rows) for name, rows in tables.items() if rows}
            if findings:
                rows = [
                    [finding["step"], finding["name"], finding["message"]]
                    for finding in self._findings
                ]
                values["diagnoses"] = self._wandb.Table(["step", "name", "message"], rows)
            self._run.log(values)
            for finding in findings:
                self._run.summary[f"diagnosis/{finding['name']}"] = finding["message"]

    def conclude(self, folder: Path) -> None:
        """Beside each metric's last value, which W&B keeps itself, the summary gets the first and best evaluation."""
        evaluations = list(read_log(folder / "metrics.jsonl", b'"eval/'))
        with self._outage_tolerated():
            for name in ("reward", "accuracy", "loss"):
                if found := [
                    row[f"eval/{name}"]
                    for row in evaluations
                    if row.get(f"eval/{name}") is not None
                ]:
                    best = min(found) if name == "loss" else max(found)
                    self._run.summary.update({f"first/{name}": found[0], f"best/{name}": best})
            if self._uploads_model:
                self._run.log_artifact(
                    str(folder / "final"), name=f"model-{self._run.id}", type="model"
                )

    def close(self, exit_status: int) -> None:
        with self._outage_tolerated():
            self._run.finish(exit_status)

    def _table(self, rows: list[Row]) -> Any:
        terms = sorted(
            {
                name
                for row in rows
                for name, value in row["extras"].items()
                if isinstance(value, float)
            }
        )
        own = ["step", "prompt", "response", "reward", "kl", "length", "ending"]
        cells = [[*map(row.get, own), *map(row["extras"].get, terms)] for row in rows]
        return self._wandb.Table(
            [*own, *(f"reward/{name}" for name in terms)], cells, allow_mixed_types=True
        )

    @contextmanager
    def _outage_tolerated(self) -> Iterator[None]:
        try:
            yield
        except (
            Exception
        ) as error:  # its own process may have died, and that shows as any kind of error
            if not self._has_warned:
                logger.warning(
                    "W&B failed (%s). Training goes on, and the run folder has it all.",
                    first_line(error),
                )
            self._has_warned = True
