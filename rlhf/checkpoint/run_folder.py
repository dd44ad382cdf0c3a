"""The folder of a run: who may write to it, and its config and logs. Used on rank 0 only."""

import json
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlhf.config.keys import flatten
from rlhf.config.schema import Config
from rlhf.errors import UserError
from rlhf.utils.files import partial_name, publish, sync, write_text, writing

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl", "traces.jsonl", "diagnoses.jsonl")


def new_run_path() -> Path:
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def read_log(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """The rows of a log whose lines hold `containing`, less a last line that is not whole."""
    if path.exists():
        with path.open("rb") as lines:
            yield from (
                json.loads(line) for line in lines if line.endswith(b"\n") and containing in line
            )


def _escaped(value: Any) -> Any:
    """The config is resolved, so a `${` that is left in it is text, and must be read back as text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Lock `path`, which must be new, empty or a run's."""
        self.path = path
        marker = path / "run.json"
        if path.exists() and not path.is_dir():
            raise UserError(f"run.dir={path} is a file. Choose a new or empty folder.")
        strangers = sorted(
            item.name for item in path.glob("*") if item.name not in (".lock", ".run.json.partial")
        )
        if strangers and not marker.exists():
            raise UserError(
                f"run.dir={path} holds something else ({strangers[0]}). Choose a new or empty folder."
            )
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / ".lock")
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise UserError(
                    f"Another process is training in {path}. Stop it, or choose another run.dir."
                ) from None
        if not marker.exists():
            write_text(
                marker, json.dumps({"rlhf_run_format": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]})
            )
        self.id = self._read_id(marker)
        for leftover in (*path.glob(".*.partial"), *path.glob("checkpoints/.*.partial")):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def _read_id(self, marker: Path) -> str:
        try:
            content = json.loads(marker.read_bytes())
            version, run_id = content["rlhf_run_format"], content["id"]
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"run.dir={self.path} holds something else: its run.json is not ours."
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has run format {version}, from a newer rlhf. Upgrade to open it."
            )
        return str(run_id)

    def close(self) -> None:
        self._lock.release()

    def save_config(self, config: Config) -> None:
        text = yaml.safe_dump(_escaped(asdict(config)), sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def saved_setting(self, key: str) -> Any:
        file = self.path / "config.yaml"
        return flatten(yaml.safe_load(file.read_bytes())).get(key) if file.exists() else None

    def append(self, log: str, rows: Iterable[dict[str, Any]]) -> None:
        with writing(self.path / log), (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def sync_logs(self) -> None:
        with writing(self.path):
            for log in LOGS:
                if (self.path / log).exists():
                    sync(self.path / log)

    def rewind_logs(self, step: int, source: Path) -> None:
        """Keep the rows up to `step`, from the logs in `source`; the later steps are about to be run again."""
        for log in LOGS:
            with writing(self.path / log):
                with partial_name(self.path / log).open("w", encoding="utf-8") as file:
                    file.writelines(
                        json.dumps(row) + "\n"
                        for row in read_log(source / log)
                        if row["step"] <= step
                    )
                publish(self.path / log)

    def set_aside(self, items: list[Path]) -> Path:
        """Move what a resume would overwrite into a folder of its own, with a copy of the logs."""
        aside = self.path / "set-aside" / new_run_path().name
        with writing(aside):
            aside.mkdir(parents=True)
            for kept in (*LOGS, "config.yaml"):
                if (self.path / kept).exists():
                    shutil.copy(self.path / kept, aside)
            for item in items:
                item.rename(aside / item.name)
        return aside
