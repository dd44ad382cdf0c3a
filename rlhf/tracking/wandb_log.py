"""Send results to Weights & Biases, on our own step axis so that a resume can repeat a step.

Nothing here prompts the user or contacts W&B. wandb is imported only when it is needed, since
that takes about a second.
"""

import logging
import math
import os
import queue
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.checkpoint.logs import read_log
from rlhf.comparison.telling import verdict_lines
from rlhf.comparison.verdict import against_start
from rlhf.config.schema import WandbConfig
from rlhf.config.secrets import redact
from rlhf.errors import UserError, first_line
from rlhf.tracking.console import printable
from rlhf.tracking.record import StepRecord
from rlhf.tracking.rows import is_showcased, reward_metric

logger = logging.getLogger(__name__)

Row = dict[str, Any]

START_TIMEOUT_SECONDS = 20
FINISH_TIMEOUT_SECONDS = 60
_MODEL_UPLOAD_TIMEOUT_SECONDS = 600
_TABLE_ROWS = 16
_WAITING_TABLE_STEPS = 32
_SAMPLE_COLUMNS = ["step", "prompt", "response", "reward", "kl", "length", "ending"]
_DIAGNOSIS_COLUMNS = ["step", "name", "message"]
_BEST_OF = {"reward": max, "accuracy": max, "loss": min}
# The text under these keys is part of the prompts, or says what a response should be.
_TEXT_KEYS = ("template", "system_prompt", "rubric", "stop", "kwargs")
_PLACEHOLDER = re.compile(r"\?\?\?|\$\{oc\.env:\w+\}")
_WITHHELD = "(withheld without wandb.samples=true)"


def choose_mode(options: WandbConfig) -> str:
    """Return "online", "offline" or "disabled". If `auto` turns W&B off, one line says why."""
    mode = options.mode
    if run := _callers_run(options):
        return _mode_of(run)
    if mode == "auto":
        mode = _automatic_mode()
    elif mode == "online" and not is_logged_in():
        raise UserError(
            "wandb.mode=online, but you are not logged in. Run `wandb login`, or set "
            "wandb.mode=offline."
        )
    if mode != "disabled":
        _check_labels(options)
    return mode


def _callers_run(options: WandbConfig) -> Any:
    """Return the W&B run that the caller has open, unless a key asks for a different one."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None or options.mode not in ("auto", _mode_of(run)):
        return None
    labels = ("project", "entity", "name", "group", "notes")
    agrees = all(getattr(options, label) in (None, getattr(run, label)) for label in labels)
    return run if agrees and set(options.tags) <= set(run.tags or ()) else None


def uploads_terminal() -> bool:
    """Whether a W&B run that the caller has open is sent what this process prints."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return run is not None and not run.disabled and run.settings.console != "off"


def _mode_of(run: Any) -> str:
    return "disabled" if run.disabled else "offline" if run.offline else "online"


def _automatic_mode() -> str:
    try:
        mode = library_settings().mode
        if mode in ("offline", "dryrun"):
            return "offline"
        if mode == "disabled":
            advice = "WANDB_MODE or `wandb disabled` says so. To turn it on, set wandb.mode=online."
        elif is_logged_in():
            return "online"
        else:
            advice = (
                "you are not logged in. To turn it on, run `wandb login`, or set "
                "wandb.mode=offline."
            )
    except UserError as error:
        logger.warning("W&B is off. %s", error)
        return "disabled"
    logger.info("W&B is off, because %s", advice)
    return "disabled"


def library_settings() -> Any:
    """Return the settings that wandb takes from its files and environment variables."""
    import wandb
    from wandb.sdk import wandb_setup

    # wandb reads its variables once, but a notebook may change them between two runs.
    if wandb.run is None and wandb_setup.singleton().did_environment_change():
        wandb.teardown()
    try:
        return wandb_setup.singleton().settings
    except (ValueError, wandb.Error) as error:
        wandb.teardown()
        raise UserError(f"Mend your WANDB_ variables: {_describe(error)}") from error


def is_logged_in() -> bool:
    """Return whether wandb has credentials for the host that it is set to use."""
    import wandb
    from wandb.sdk.lib import wbauth

    host = library_settings().base_url
    try:
        credentials = wbauth.authenticate_session(
            host=host, source="rlhf", prompt=False, verify=False, update_session=False
        )
    except wandb.Error as error:
        raise UserError(
            f"The W&B login cannot be used: {first_line(error)} Mend it, or run "
            "`wandb login --relogin`."
        ) from error
    return credentials is not None


def project_name(options: WandbConfig) -> str:
    """Return `wandb.project`, or else the project of wandb's own settings, or else ours."""
    return options.project or library_settings().project or "rlhf"


def _check_labels(options: WandbConfig) -> None:
    """Refuse now what W&B would refuse once the model has loaded."""
    import wandb

    labels = {
        "wandb.project": {"project": project_name(options)},
        "wandb.tags": {"run_tags": tuple(options.tags)},
    }
    for key, setting in labels.items():
        try:
            wandb.Settings.model_validate(setting)
        except (ValueError, wandb.Error) as error:
            raise UserError(f"W&B does not accept {key}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    """Describe a refused setting. Pydantic's full message would quote the value, perhaps a key."""
    if hasattr(error, "errors"):
        detail = error.errors()[0]
        return f"{detail['loc'][0]}: {detail['msg']}"
    return first_line(error)


class WandbLog:
    """One W&B run. A failure of W&B is reported once, and never stops the training.

    Without `wandb.samples` it is sent numbers, names and our own diagnoses, and no other text.
    A run that the caller has open is used, and left open.
    """

    def __init__(
        self, options: WandbConfig, mode: str, run_id: str, folder: Path, stored_config: Row
    ) -> None:
        """Start the run, or go on with it. `stored_config` must be free of secrets."""
        import wandb

        self._wandb = wandb
        self._options = options
        self._folder = folder
        self._chooses_best = stored_config["checkpoint"]["best"] is not None
        if not options.samples:
            stored_config = without_text(stored_config) | {"wandb": stored_config["wandb"]}
        self._diagnoses = list(read_log(folder / "diagnoses.jsonl"))
        self._has_warned = False
        self._run = _callers_run(options)
        self._is_callers = self._run is not None
        self._names_on_our_axis: set[str] = set()
        self._waiting_tables: queue.Queue[Row | None] = queue.Queue()
        self._table_sender = threading.Thread(target=self._send_tables, daemon=True)
        self._table_sender.start()
        with self._tolerating_failure(), _redacted_command_line(options.samples):
            if self._is_callers:
                self._run.config.update(stored_config, allow_val_change=True)
            else:
                self._run = self._start_or_go_offline(mode, run_id, stored_config)
                self._run.define_metric("*", step_metric="step")
            logger.info("W&B: %s", self._run.dir if self._run.offline else self._run.url)

    def _start_or_go_offline(self, mode: str, run_id: str, stored_config: Row) -> Any:
        try:
            return self._start(mode, run_id, stored_config)
        except self._wandb.Error as error:
            logger.warning(
                "W&B did not start (%s). Logging offline, for `wandb sync`.", first_line(error)
            )
            if self._wandb.run is None:  # It would end the caller's.
                self._wandb.teardown()
            return self._start("offline", run_id, stored_config)

    def _start(self, mode: Any, run_id: str, stored_config: Row) -> Any:
        options = self._options
        finish_timeout = FINISH_TIMEOUT_SECONDS
        if options.upload_model:
            finish_timeout = _MODEL_UPLOAD_TIMEOUT_SECONDS
        theirs = library_settings()
        name = options.name or theirs.run_name or printable(self._folder.resolve().name)
        # wandb fills each argument that is None from its own settings.
        return self._wandb.init(
            id=None if theirs.run_id or theirs.sweep_id else run_id,
            name=name,
            project=project_name(options),
            entity=options.entity,
            group=options.group,
            tags=list(options.tags) or None,
            notes=options.notes,
            config=stored_config,
            dir=None if os.environ.get("WANDB_DIR") else self._folder,
            mode=mode,
            resume="allow" if mode == "online" and not theirs.resume else None,
            reinit="create_new" if self._wandb.run else None,
            allow_val_change=True,
            save_code=None if options.samples else False,  # a script or a notebook may hold rows
            settings=self._wandb.Settings(
                init_timeout=START_TIMEOUT_SECONDS,
                finish_timeout=finish_timeout,
                console="off",
                silent=True,
            ),
        )

    def log(self, record: StepRecord) -> None:
        """Send a step's metrics, with histograms and tables of its samples, and its diagnoses."""
        values = {name: value for name, value in record.metrics.items() if value is not None}
        self._diagnoses += record.diagnoses
        tables: Row = {}
        with self._tolerating_failure():  # A chart that cannot be made must not cost the metrics.
            values |= self._histograms(record)
            tables = self._tables(record)
        with self._tolerating_failure():
            if self._is_callers:  # Its own metrics keep their axis.
                for name in values.keys() - self._names_on_our_axis:
                    self._run.define_metric(name, step_metric="step")
                self._names_on_our_axis.update(values)
            if self._run.offline:
                values |= tables
            elif tables and self._waiting_tables.qsize() < _WAITING_TABLE_STEPS:
                self._waiting_tables.put({"step": values["step"], **tables})
            self._run.log(values)
            for finding in record.diagnoses:
                self._run.summary[f"diagnosis/{finding['name']}"] = finding["message"]

    def conclude(self) -> None:
        """Add the verdict and the first and best evaluation to the summary. Upload any model."""
        summary = _verdict_summary(self._folder)
        for row in read_log(self._folder / "metrics.jsonl", containing=b'"eval/'):
            for name, choose in _BEST_OF.items():
                value: Any = row.get(f"eval/{name}")
                if value is None:
                    continue
                summary.setdefault(f"first/{name}", value)
                is_partial = name != "loss" and row.get("eval/unscored_responses")
                if self._chooses_best and not is_partial:
                    summary[f"best/{name}"] = choose(value, summary.get(f"best/{name}", value))
        with self._tolerating_failure():
            for name, value in summary.items():
                self._run.summary[name] = value
            if self._options.upload_model:
                final = str(self._folder / "final")
                self._run.log_artifact(final, name=f"model-{self._run.id}", type="model")

    def close(self, failed: bool) -> None:
        """End the run, and wait a limited time for its uploads."""
        self._waiting_tables.put(None)
        self._table_sender.join(FINISH_TIMEOUT_SECONDS)
        if not self._is_callers:
            with self._tolerating_failure():
                self._run.finish(exit_code=1 if failed else 0)

    def _send_tables(self) -> None:
        """Log tables apart from the training, since an online table waits for W&B to answer."""
        for tables in iter(self._waiting_tables.get, None):
            with self._tolerating_failure():
                self._run.log(tables)

    def _histograms(self, record: StepRecord) -> Row:
        trained = [row for row in record.samples if row["split"] == "train"]
        histograms = {}
        for name in ("reward", "length"):
            if numbers := [row[name] for row in trained if row[name] is not None]:
                # numpy refuses bins that are narrower than its floats can tell apart.
                margin = 1e-6 * max(1, *map(abs, numbers))
                counts = np.histogram(numbers, 32, (min(numbers) - margin, max(numbers) + margin))
                histograms[f"histograms/{name}"] = self._wandb.Histogram(np_histogram=counts)
        return histograms

    def _tables(self, record: StepRecord) -> Row:
        trained = [row for row in record.samples if row["split"] == "train"]
        evaluated = [row for row in record.samples if row["split"] == "eval"]
        tables = {}
        if self._options.samples and trained and is_showcased(record.metrics["step"]):
            tables["samples/train"] = self._sample_table(record.traces or trained[:_TABLE_ROWS])
        if self._options.samples and evaluated:
            tables["samples/eval"] = self._sample_table(evaluated[:_TABLE_ROWS])
        if record.diagnoses:
            cells = [[row[column] for column in _DIAGNOSIS_COLUMNS] for row in self._diagnoses]
            tables["diagnoses"] = self._wandb.Table(list(_DIAGNOSIS_COLUMNS), cells)
        return tables

    def _sample_table(self, rows: list[Row]) -> Any:
        numeric_extras = set()
        for row in rows:
            numeric_extras |= {k for k, value in row["extras"].items() if isinstance(value, float)}
        terms = sorted(numeric_extras)
        columns: list[Any] = [*_SAMPLE_COLUMNS, *map(reward_metric, terms)]
        cells = [[*map(row.get, _SAMPLE_COLUMNS), *map(row["extras"].get, terms)] for row in rows]
        return self._wandb.Table(columns, cells, allow_mixed_types=True)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        # wandb's own process may have died, and that shows as any kind of error.
        except Exception as error:
            if not self._has_warned:
                logger.warning(
                    "W&B failed (%s). Training goes on, and the run folder has it all.",
                    first_line(error),
                )
            self._has_warned = True


def _verdict_summary(folder: Path) -> Row:
    try:
        comparison = against_start(folder)
    except UserError:  # The run's last lines say why it has no verdict.
        return {}
    summary: Row = {
        "verdict": comparison.main.verdict,
        "verdict/measure": f"eval/{comparison.measure}",
        "verdict/text": "\n".join(verdict_lines(comparison)),
    }
    for name in comparison.judged:
        found = comparison.measures[name]
        summary[f"verdict/eval/{name}"] = found.verdict
        summary[f"gain/{name}"] = found.difference
        if math.isfinite(found.low):
            summary |= {f"gain/{name}_low": found.low, f"gain/{name}_high": found.high}
    return summary


def without_text(value: Any, is_text: bool = False) -> Any:
    """Return a stored config with its numbers and names, and without its prose and free values."""
    if isinstance(value, dict):
        return {
            key: without_text(inner, is_text or str(key).endswith(_TEXT_KEYS))
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [without_text(item, is_text) for item in value]
    if not isinstance(value, str) or _PLACEHOLDER.fullmatch(value):
        return value
    return _WITHHELD if is_text or re.search(r"\s", value) else value


@contextmanager
def _redacted_command_line(may_hold_text: bool) -> Iterator[None]:
    """Hide secrets and text in `sys.argv`, which wandb records as a run starts."""
    arguments = sys.argv
    sys.argv = [redact(argument) for argument in (arguments if may_hold_text else arguments[:1])]
    try:
        yield
    finally:
        sys.argv = arguments
