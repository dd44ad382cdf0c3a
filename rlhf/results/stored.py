"""Find the trained weights that a path stands for, and the settings that they were trained with."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from rlhf.checkpoint.best import best_checkpoint
from rlhf.checkpoint.formats import (
    Checkpoint,
    is_checkpoint,
    saved_steps,
    verify,
)
from rlhf.checkpoint.logs import METRICS, read_log
from rlhf.checkpoint.run_folder import export_config, export_step, read_run_id
from rlhf.checkpoint.selection import latest_weights
from rlhf.comparison.sides import find_model
from rlhf.comparison.telling import verdict_lines
from rlhf.comparison.verdict import against_start
from rlhf.config.keys import Tag, flatten, has_tag, tagged
from rlhf.config.schema import Config
from rlhf.config.stored import stored_settings
from rlhf.data.template import stop_ids
from rlhf.errors import UserError
from rlhf.models.export.usage import GENERATION_CONFIG
from rlhf.models.loading.pretrained import LoadOptions, Pretrained
from rlhf.models.loading.trained import open_checkpoint, open_model

logger = logging.getLogger(__name__)

RECORD = "rlhf.json"
RECORD_VERSION = 1
_ANY_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Looks a key up.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "The key."}},
            "required": ["key"],
        },
    },
}


@dataclass(frozen=True)
class StoredResult:
    """Trained weights on disk.

    Attributes:
        weights: A checkpoint, or a model's folder.
        step: The training step that they are from.
        stored_config: The run's config as it was stored, or as much of it as an export records.
        settings: The recorded keys of that config, resolved. All other keys have their defaults.
        evaluation: The `eval/` metrics that the run logged at that step, if they are in reach.
        base_name: The model that the run began from.
        trust_remote_code: Whether the models may run the code that they ship with.
    """

    weights: Checkpoint | Path
    step: int
    stored_config: dict[str, Any]
    settings: Config
    evaluation: dict[str, float]
    base_name: str
    trust_remote_code: bool

    def open(self) -> Pretrained:
        """Return the trained model, with no weights loaded yet."""
        source: Pretrained
        if isinstance(self.weights, Path):
            is_moved = self.base_name != self.settings.model.name
            options = LoadOptions(base=self.base_name if is_moved else None)
            source = Pretrained(str(self.weights), "the result", self.trust_remote_code, options)
        else:
            source = open_checkpoint(self.weights, "--base", self.trust_remote_code, self.base_name)
        source.processor_kwargs = self.settings.model.processor_kwargs
        return source

    def open_base(self) -> Pretrained:
        """Return the model that the run began from, with no weights loaded yet."""
        revision = None if Path(self.base_name).exists() else self.settings.model.revision
        return open_model(self.base_name, "--base", self.trust_remote_code, LoadOptions(revision))

    def stop_ids(self, source: Pretrained, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
        """Return the tokens at which the run's responses ended."""
        known = set(source.eos_ids(tokenizer))
        if isinstance(self.weights, Path) and (self.weights / GENERATION_CONFIG).exists():
            listed = GenerationConfig.from_pretrained(self.weights).eos_token_id
            known |= set(listed if isinstance(listed, list) else [listed]) - {None}
        data = self.settings.data
        environment = self.stored_config.get("env", {})
        if environment.get("tools") or environment.get("factory"):
            # How a template ends a call does not depend on the tool, whose code is not run here.
            options = data.chat_template_kwargs | {"tools": [_ANY_TOOL]}
            data = replace(data, chat_template_kwargs=options)
        return stop_ids(tokenizer, data, frozenset(known))

    @property
    def folder(self) -> Path:
        return self.weights if isinstance(self.weights, Path) else self.weights.path

    def verdict(self) -> list[str]:
        """Return how these weights compare with the run's start, if its logs are in reach."""
        if (self.folder / RECORD).exists():
            return list(_read_record(self.folder / RECORD).get("verdict", ()))
        with suppress(UserError):
            return verdict_lines(against_start(self.folder))
        return []

    def record(self, files: list[str]) -> dict[str, Any]:
        """Return the content of the `rlhf.json` of an export that consists of `files`."""
        values = flatten(self.stored_config) | {"model.name": self.base_name}
        recorded = {key: value for key, value in values.items() if has_tag(key, Tag.RECORDED)}
        return {
            "format": RECORD_VERSION,
            "step": self.step,
            "config": recorded,
            "evaluation": self.evaluation,
            "verdict": self.verdict(),
            "is_chosen": find_model(self.folder).is_chosen,
            "files": files,
        }


def find_result(
    path: Path, best: bool = False, base: str | None = None, trust_remote_code: bool = False
) -> StoredResult:
    """Return the weights of a run, of a checkpoint, of a run's `final/` or of an export.

    Args:
        path: The folder. A run stands for its latest weights.
        best: Whether a run stands for its best checkpoint instead.
        base: Where the model that the run began from is, if it has moved.
        trust_remote_code: Whether the models may run the code that they ship with.
    """
    path = path.expanduser()
    weights = _find_weights(path, best)
    if isinstance(weights, Checkpoint):
        step = weights.step
        stored_config = weights.config
        evaluation = _logged_evaluation(weights.path.absolute().parent.parent, step)
    elif (weights / RECORD).exists():
        record = _read_record(weights / RECORD)
        step = record["step"]
        stored_config = record["config"]
        evaluation = record["evaluation"]
    else:
        run = weights.absolute().parent
        step = export_step(run) or 0
        stored_config = export_config(run)
        evaluation = _logged_evaluation(run, step)

    settings = stored_settings(stored_config, tagged(Tag.RECORDED))
    if settings.model.kind == "choice":
        raise UserError(
            f"{path} holds a choice policy, which is no language model. Load a run's final/ with "
            "rlhf.load_choice_policy. To turn a checkpoint into one, train its recipe with "
            "model.name=CHECKPOINT run.steps=0 supervised.start_epochs=0."
        )
    logger.info("Step %d, from %s", step, weights if isinstance(weights, Path) else weights.path)
    base_name = base or settings.model.name
    return StoredResult(
        weights, step, stored_config, settings, evaluation, base_name, trust_remote_code
    )


def _find_weights(path: Path, best: bool) -> Checkpoint | Path:
    if read_run_id(path) is not None:
        if best:
            return best_checkpoint(path)
        if not saved_steps(path) and export_step(path) is None:
            raise UserError(f"The run in {path} has saved no weights yet. Train it first.")
        return latest_weights(path)
    if best:
        raise UserError(f"--best chooses among a run's checkpoints, and {path} is no run folder.")
    if is_checkpoint(path):
        return verify(path)
    is_final = path.absolute().name == "final" and read_run_id(path.absolute().parent) is not None
    if (is_final and path.is_dir()) or (path / RECORD).exists():
        return path
    raise UserError(
        f"{path} is not a run folder, a checkpoint, a run's final/ or an export "
        f"(looked from {Path.cwd()})."
    )


def _logged_evaluation(run: Path, step: int) -> dict[str, float]:
    row = next(read_log(run / METRICS, from_step=step), {})
    if row.get("step") != step:
        return {}
    return {
        name: value for name, value in row.items() if name.startswith("eval/") and value is not None
    }


def _read_record(file: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(file.read_bytes()))
        is_newer = record["format"] > RECORD_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}. Export the run again.") from error
    if is_newer:
        raise UserError(f"{file} is from a newer rlhf. Upgrade to open it.")
    return record
