"""The folder of a run, and every change that is made to what it holds. Only rank 0 opens it.

One rule covers those changes: only our own outdated checkpoints are deleted. A log is replaced only
by one that contains it. All else that is in the way, such as a finished model, is set aside.
"""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.checkpoint import logs
from rlhf.checkpoint.formats import (
    Checkpoint,
    checkpoint_path,
    is_checkpoint,
    read_checkpoint,
    saved_steps,
)
from rlhf.checkpoint.logs import LOGS, METRICS, Row, read_log
from rlhf.config.keys import flatten, schema_key
from rlhf.errors import RunError, UserError, first_line
from rlhf.utils import files

__all__ = [
    "RunFolder",
    "export_config",
    "export_step",
    "new_run_path",
    "read_log",
    "read_run_id",
    "read_settings",
    "read_stored_config",
]

logger = logging.getLogger(__name__)

_IN_USE = "used-by-run-"
_MODEL_KEYS = ("model.name", "critic.name", "teacher.name", "reward.model")

FORMAT_VERSION = 1
EXPORT_RECORD_VERSION = 1


def new_run_path() -> Path:
    return Path("runs") / _unique_name()


def read_run_id(run: Path) -> str | None:
    """Return the id of the run in a folder, or None if the folder is not a run's."""
    try:
        content = json.loads((run / "run.json").read_bytes())
        is_newer = content["rlhf_run_format"] > FORMAT_VERSION
        run_id = str(content["id"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise UserError(
            f"{run} has run format {content['rlhf_run_format']}, from a newer rlhf. "
            "Upgrade to open it."
        )
    return run_id


def read_stored_config(run: Path) -> dict[str, Any]:
    """Return the config of the last command that ran in a folder, or nothing if there is none."""
    file = run / "config.yaml"
    if not file.is_file():
        return {}
    return dict(yaml.safe_load(file.read_bytes()))


@lru_cache(maxsize=8)
def _parse_config(content: bytes) -> Any:
    """A report and a verdict read one config several times, and YAML is slow to parse."""
    return yaml.safe_load(content)


def read_settings(run: Path) -> dict[str, Any]:
    """Return a run's config with dotted keys, and refuse a folder that has none."""
    file = run / "config.yaml"
    if not file.is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml.")
    try:
        config = deepcopy(_parse_config(file.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{file} cannot be read: {first_line(error)}") from error
    if not isinstance(config, dict):
        raise UserError(f"{run} is not a run folder: its config.yaml holds no settings.")
    return flatten(config)


def export_step(run: Path) -> int | None:
    """Return the latest step that the run's `final/` may hold, or None if there is no `final/`."""
    if not (run / "final").exists():
        return None
    if "step" in (record := _export_record(run)):
        return int(record["step"])
    # Release 0.1 kept no record, and nothing is exported before it is logged.
    return max(logs.last_step(run / METRICS), *saved_steps(run), 0)


def export_config(run: Path) -> dict[str, Any]:
    """Return the config that `final/` was trained with. `config.yaml` may be a later command's."""
    return _export_record(run).get("config") or read_stored_config(run)


def _export_record(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / "export.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class RunFolder:
    """A locked run folder. Opening one changes nothing that an earlier command stored."""

    def __init__(self, path: Path) -> None:
        """Lock `path`, which must be new, empty or a run's."""
        _check_is_usable(path)
        self.path = path
        self._earlier_export: Path | None = None
        self._lock = FileLock(path / ".lock")
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise UserError(
                    f"Another process is training in {path}. Stop it, or choose another run.dir."
                ) from None
            for folder in (path, path / "checkpoints", path / "set-aside"):
                files.recover(folder)
        self.id = read_run_id(path) or self._assign_id()

    def close(self) -> None:
        self._lock.release()

    def save_config(self, stored_config: Mapping[str, Any]) -> None:
        step = export_step(self.path)
        if step is not None and "config" not in _export_record(self.path):
            self._record_export(step, read_stored_config(self.path), is_exact=False)
        files.write_text(self.path / "config.yaml", _as_yaml(stored_config))
        self._mark_checkpoints_in_use(stored_config)

    def _mark_checkpoints_in_use(self, stored_config: Mapping[str, Any]) -> None:
        """Keep another run from pruning a checkpoint that this one loads as a model."""
        for key, value in flatten(stored_config).items():
            if schema_key(key) in _MODEL_KEYS and value and is_checkpoint(Path(value)):
                # Where we cannot write, as in a read-only copy, nothing is pruned either.
                with suppress(RunError):
                    files.write_text(Path(value, f"{_IN_USE}{self.id}"), f"{self.path.name}\n")

    def append(self, log: str, rows: Iterable[Row]) -> None:
        with files.writing(self.path / log):
            logs.append_rows(self.path / log, rows)

    def sync_logs(self) -> None:
        with files.writing(self.path):
            for log in self._existing_logs():
                files.sync(log)

    def has_export_of(self, step: int) -> bool:
        """Whether `final/` is sure to hold this step. Older records give an upper bound."""
        is_recorded = export_step(self.path) == step and _export_record(self.path).get("is_exact")
        return bool(is_recorded and files.contents(self.path / "final"))

    def begin_export(self, step: int, stored_config: Mapping[str, Any]) -> None:
        """Set aside any `final/`, and record the one that is about to be written."""
        final = self.path / "final"
        self._earlier_export = None
        if final.is_symlink() or final.is_file() or files.contents(final):
            config = _as_yaml(export_config(self.path))
            self._earlier_export = self.set_aside([final], "the model that it had finished with")
            files.write_text(self._earlier_export / "config.yaml", config)
        self._record_export(step, stored_config, is_exact=True)

    def abandon_export(self) -> None:
        """Bring back the `final/` that `begin_export` set aside, since no other took its place."""
        aside = self._earlier_export
        if aside is None or (self.path / "final").exists():
            return
        # This only renames, since the disk may be full.
        for record in aside.glob("export.json"):
            record.replace(self.path / record.name)
        files.move(aside / "final", self.path)
        files.remove(aside, ["config.yaml", "run.json"])
        logger.warning("The earlier model is back in %s.", self.path / "final")

    def prune(self, keep: int, best_step: int | None, former_bests: Collection[int]) -> None:
        """Delete all but the newest `keep` checkpoints, the best, and any that a run began from.

        A former best is set aside.
        """
        for step in saved_steps(self.path)[:-keep]:
            path = checkpoint_path(self.path, step)
            try:
                checkpoint = read_checkpoint(path)
            except UserError:
                continue  # Nothing says which of its files are ours.
            if step == best_step or checkpoint.run_id != self.id or any(path.glob(f"{_IN_USE}*")):
                continue
            if step in former_bests:
                self.set_aside([path], "the checkpoint that was its best")
                continue
            with files.writing(path):
                files.remove(path, checkpoint.file_names)

    def set_aside(self, items: list[Path], what: str, copies: Iterable[Path] = ()) -> Path:
        """Move `items` to a new folder in `set-aside/`, beside the `copies`, and return it."""
        aside = self.path / "set-aside" / _unique_name()
        if self.path / "final" in items:  # With these, the commands take it for a run's.
            copies = [*copies, self.path / "run.json", *self.path.glob("export.json")]
        with files.new_folder(aside) as partial:
            for file in copies:
                shutil.copy(file, partial)
        with files.writing(aside):
            for item in items:
                files.move(item, aside)
        places = ", ".join(str(aside / item.name) for item in items) or aside
        logger.warning("The run has set aside %s: %s", what, places)
        return aside

    def rewind(self, checkpoint: Checkpoint | None, history: Path | None) -> None:
        """Make the folder end where the checkpoint was saved, or be as new if there is none.

        Args:
            checkpoint: The checkpoint that the run goes on from.
            history: The folder whose logs led to that checkpoint. It may be this one, or None if
                there is no such folder.
        """
        with files.writing(self.path):
            if checkpoint is not None and history == self.path:
                self._go_back_to(checkpoint)
            else:
                self._replace_history(checkpoint, history)
            for name in LOGS:
                if not (self.path / name).exists():
                    (self.path / name).touch()

    def _go_back_to(self, checkpoint: Checkpoint) -> None:
        """Undo the steps after a checkpoint that this folder's own logs led to."""
        later = self._other_checkpoints(checkpoint, from_step=checkpoint.step)
        exported = export_step(self.path)
        if exported is not None and exported > checkpoint.step:
            later.insert(0, self.path / "final")
        if later:
            self._set_aside_with_logs(later)
        else:
            self._set_aside_log_ends(checkpoint.logged_step)
        for log in self._existing_logs():
            if log.stat().st_nlink > 1:
                # A backup made of hard links must not change along with this log.
                _copy_log(log, log, checkpoint.logged_step)
            logs.cut_after(log, checkpoint.logged_step)

    def _replace_history(self, checkpoint: Checkpoint | None, history: Path | None) -> None:
        """Set aside all that the folder holds, and take over the logs in `history`."""
        items = [*self.path.glob("final"), *self._other_checkpoints(checkpoint, from_step=0)]
        has_rows = any(logs.last_step(log) >= 0 for log in self._existing_logs())
        if items or has_rows:
            self._set_aside_with_logs(items)
        for name in LOGS:
            log = self.path / name
            if checkpoint is None or history is None or not (history / name).exists():
                files.write_text(log, "")
                continue
            _copy_log(history / name, log, checkpoint.logged_step)
            logs.cut_after(log, checkpoint.logged_step)

    def _other_checkpoints(self, checkpoint: Checkpoint | None, from_step: int) -> list[Path]:
        """List the checkpoints from a step on, newest first, without the given one."""
        steps = [step for step in saved_steps(self.path) if step >= from_step]
        paths = [checkpoint_path(self.path, step) for step in reversed(steps)]
        if checkpoint is None:
            return paths
        return [path for path in paths if path.resolve() != checkpoint.path.resolve()]

    def _set_aside_with_logs(self, items: list[Path]) -> None:
        """A resume from what is set aside needs the logs that led to it."""
        copies = [*self._existing_logs(), *self.path.glob("config.yaml")]
        self.set_aside(items, "what this command would overwrite, with the logs", copies)

    def _set_aside_log_ends(self, step: int) -> None:
        """Keep the rows after `step`, and only those, so that the cost is that of those rows."""
        longer_logs = [log for log in self._existing_logs() if logs.last_step(log) > step]
        if not longer_logs:
            return
        aside = self.path / "set-aside" / _unique_name()
        with files.new_folder(aside) as partial:
            for log in longer_logs:
                start = logs.end_of_step(log, step)
                logs.copy_bytes(log, partial / log.name, start, log.stat().st_size)
        logger.info("Set aside in %s the rows that were logged after the checkpoint.", aside)

    def _record_export(self, step: int, config: Mapping[str, Any], is_exact: bool) -> None:
        record = {"step": step, "is_exact": is_exact, "config": config}
        text = json.dumps({"format": EXPORT_RECORD_VERSION} | record)
        files.write_text(self.path / "export.json", text)

    def _existing_logs(self) -> list[Path]:
        return [self.path / name for name in LOGS if (self.path / name).exists()]

    def _assign_id(self) -> str:
        run_id = uuid.uuid4().hex[:12]
        marker = {"rlhf_run_format": FORMAT_VERSION, "id": run_id}
        files.write_text(self.path / "run.json", json.dumps(marker))
        return run_id


def _check_is_usable(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"run.dir={path} is a file. Choose a new or empty folder.")
    if read_run_id(path) is None:
        names = {item.name for item in files.contents(path)} - {".lock"}
        if names:
            raise UserError(
                f"run.dir={path} holds something else ({min(names)}). Choose a new or empty folder."
            )
    if not path.exists():
        files.check_output_folder(path)
    checkpoints = path / "checkpoints"
    if checkpoints.is_symlink() and not checkpoints.exists():
        raise UserError(
            f"{checkpoints} is a link to {checkpoints.readlink()}, which is not there. "
            "Restore it, or choose a new run.dir."
        )


def _copy_log(source: Path, target: Path, last_step: int) -> None:
    with files.new_file(target) as partial:
        logs.copy_bytes(source, partial, 0, logs.end_of_step(source, last_step))


def _as_yaml(stored_config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(stored_config, sort_keys=False, allow_unicode=True)


def _unique_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
