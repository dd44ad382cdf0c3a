"""Choose the weights that `run.dir` or `run.resume` stands for, and tell their training."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rlhf.checkpoint.formats import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    is_checkpoint,
    read_checkpoint,
    saved_steps,
    verify,
)
from rlhf.checkpoint.resume import (
    RESUME_KEYWORDS,
    check_names_checkpoint,
    is_repeated_resume,
    newest_checkpoint,
)
from rlhf.checkpoint.run_folder import export_step, read_run_id, read_stored_config
from rlhf.config.entries import reward_entries
from rlhf.config.keys import Tag, tagged
from rlhf.config.schema import Config
from rlhf.config.stored import stored_settings
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

# What a run did whose config has no such keys.
_UNRECORDED_RULES = {"hold_out": "rows", "strict": False}


def latest_weights(run: Path) -> Checkpoint | Path:
    """Return a run's newest whole checkpoint, or its `final/` if that is of a later step."""
    exported = export_step(run)
    if exported is not None:
        for step in reversed(saved_steps(run)):
            if step < exported:
                break
            try:
                return verify(checkpoint_path(run, step))
            except DamagedCheckpoint as error:
                logger.warning("%s It is passed over.", error)
        return run / "final"
    checkpoint = newest_checkpoint(run)
    if checkpoint is None:
        raise UserError(
            f"run.dir={run} holds no checkpoint and no final/. Train it first, or set "
            "run.dir=null to score model.name."
        )
    return checkpoint


def stored_recipe(run: str | None, resume: str, scratch: Path) -> Path | None:
    """Return a recipe file with the config of a checkpoint, or else of a run, if there is one."""
    if resume not in RESUME_KEYWORDS:
        checkpoint = read_checkpoint(check_names_checkpoint(os.path.expanduser(resume)))
        recipe = scratch / "config.yaml"
        recipe.write_text(yaml.safe_dump(checkpoint.config))
        return recipe
    if run is None:
        return None
    recipe = Path(run, "config.yaml").expanduser()
    return recipe if recipe.is_file() else None


def weights_to_evaluate(config: Config, typed_keys: Collection[str]) -> dict[str, str]:
    """Return the `model.name` to score, and as `run.resume` the checkpoint to lay over it.

    What was typed on the command line wins over the recipe, because a run's own config.yaml, used
    as the recipe, names its folder and its base model alike.
    """
    resume = config.run.resume
    names_checkpoint = resume not in RESUME_KEYWORDS
    is_model_typed = "model.name" in typed_keys
    model_alone = {"model.name": config.model.name, "run.resume": "auto"}

    weights: Checkpoint | Path
    if names_checkpoint and "run.resume" in typed_keys:
        weights = verify(check_names_checkpoint(resume))
    elif config.run.dir is None:
        if is_model_typed or not names_checkpoint:
            return model_alone
        weights = verify(check_names_checkpoint(resume))
    else:
        run = Path(config.run.dir)
        if is_model_typed and not _began_from(run, config.model.name):
            logger.info("The run in %s is passed over for model.name.", run)
            return model_alone
        if names_checkpoint and not is_repeated_resume(run, config):
            weights = verify(check_names_checkpoint(resume))
        elif read_run_id(run) is None and "run.dir" not in typed_keys:
            return model_alone  # The recipe names a folder that has yet to be trained in.
        else:
            weights = latest_weights(run)

    if isinstance(weights, Path):
        return {"model.name": str(weights), "run.resume": "auto"}
    _check_same_kind(weights, config)
    logger.info("Scoring step %d, from %s", weights.step, weights.path)
    base = weights.config["model"]["name"]
    # A name that came from the environment is stored unresolved, and the config has its value.
    if is_model_typed or "${" in base:
        base = config.model.name
    return {"model.name": base, "run.resume": str(weights.path)}


def resumed_config(config: Config) -> dict[str, Any]:
    """Return the stored config of the run that this one goes on from, or nothing for a new one."""
    stored: dict[str, Any] = {}
    if config.run.dir is not None and saved_steps(Path(config.run.dir)):
        stored = read_stored_config(Path(config.run.dir))
    if config.run.resume not in RESUME_KEYWORDS:
        with suppress(UserError):  # Resuming says what is wrong with it.
            stored = read_checkpoint(Path(config.run.resume)).config
    return stored


def data_rules(config: Config) -> dict[str, Any]:
    """Settle `data.hold_out` and `data.strict`, so that a stored run keeps the rows that it had."""
    stored = resumed_config(config)
    earlier = _UNRECORDED_RULES | stored.get("data", {}) if stored else {"hold_out": "prompts"}
    hold_out = config.data.hold_out
    return {
        "data.hold_out": earlier["hold_out"] if hold_out == "auto" else hold_out,
        "data.strict": config.data.strict and earlier.get("strict", True),
    }


def reading_rules(config: Config) -> dict[str, Any]:
    """Settle `reward.format`, so that a stored run's reward models read as they have so far."""
    reward = resumed_config(config).get("reward", {})
    terms = [term for term in reward.get("terms", {}).values() if isinstance(term, dict)]
    has_model = any(source.get("model") for source in [reward, *terms])
    has_model &= any(source.model for source, _ in reward_entries(config.reward).values())
    if (
        not has_model
        or reward.get("format", "policy") != "policy"
        or config.reward.format != "auto"
    ):
        return {}
    truncate = reward.get("truncate", True) or config.reward.truncate
    return {"reward.format": "policy", "reward.truncate": truncate}


def trained_config(config: Config) -> Config | None:
    """Return the keys that chose the training rows of the model to score, if a run made it."""
    model = Path(config.model.name).resolve()
    if config.run.resume not in RESUME_KEYWORDS:
        stored = read_checkpoint(Path(config.run.resume)).config
    elif is_checkpoint(model):
        stored = read_checkpoint(model).config
    elif model.name == "final" and read_run_id(model.parent) is not None:
        stored = read_stored_config(model.parent)
    else:
        return None
    data = _UNRECORDED_RULES | stored.get("data", {})
    # These do not choose rows, and may need a variable that is not at hand.
    for key in ("system_prompt", "chat_template", "chat_template_kwargs"):
        data.pop(key, None)
    return stored_settings(stored | {"data": data}, tagged(Tag.ROWS))


def _began_from(run: Path, model: str) -> bool:
    base = read_stored_config(run).get("model", {}).get("name")
    return base is not None and ("${" in base or Path(base).resolve() == Path(model).resolve())


def _check_same_kind(checkpoint: Checkpoint, config: Config) -> None:
    """A language model may be scored on any stage's task, but a score head or a choice may not."""
    stage = checkpoint.config.get("stage", "rl")
    kind = checkpoint.config["model"].get("kind", config.model.kind)
    if kind != config.model.kind or (stage == "reward_model") != (config.stage == "reward_model"):
        raise UserError(
            f"{checkpoint.path} was trained with stage={stage} and model.kind={kind}, which this "
            "recipe cannot score. Leave out +recipe to use the run's own config."
        )
