"""Choose the weights that `run.dir` or `run.resume` stands for outside training."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

import yaml

from rlhf.checkpoint.formats import Checkpoint, read_checkpoint, saved_steps, verify
from rlhf.checkpoint.resume import (
    RESUME_KEYWORDS,
    check_names_checkpoint,
    is_repeated_resume,
    newest_checkpoint,
)
from rlhf.checkpoint.run_folder import export_step, read_run_id, read_stored_config
from rlhf.config.schema import Config
from rlhf.errors import UserError

logger = logging.getLogger(__name__)


def latest_weights(run: Path) -> Checkpoint | Path:
    """Return a run's newest whole checkpoint, or its `final/` if that is of a later step."""
    exported = export_step(run)
    if exported is not None and exported > max(saved_steps(run), default=-1):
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
            logger.info("Scoring model.name, and not the run in %s.", run)
            return model_alone
        if names_checkpoint and not is_repeated_resume(run, config):
            weights = verify(check_names_checkpoint(resume))
        elif read_run_id(run) is None and "run.dir" not in typed_keys:
            return model_alone  # The recipe names a folder that has yet to be trained in.
        else:
            weights = latest_weights(run)

    if isinstance(weights, Path):
        logger.info("Scoring %s", weights)
        return {"model.name": str(weights), "run.resume": "auto"}
    _check_same_kind(weights, config)
    logger.info("Scoring step %d, from %s", weights.step, weights.path)
    base = weights.config["model"]["name"]
    # A name that came from the environment is stored unresolved, and the config has its value.
    if is_model_typed or "${" in base:
        base = config.model.name
    return {"model.name": base, "run.resume": str(weights.path)}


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
