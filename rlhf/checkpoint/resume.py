"""Choose the checkpoint that a run goes on from, and check that it is the same run. Used on rank 0 only."""

import logging
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.checkpoint.formats import DamagedCheckpoint, checkpoint_path, saved_steps, verify
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.config.keys import flatten
from rlhf.config.schema import Config
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

# What the saved weights, optimiser and data position mean depends on these.
_FIXED = (
    "algorithm.name",
    "algorithm.advantage.",
    "algorithm.loss.",
    "algorithm.aggregation",
    "env.name",
    "model.kind",
    "model.lora.",
    "run.seed",
    "stage",
)
_FIXED_WITH_CRITIC = ("critic.kind",)


def find_checkpoint(folder: RunFolder, resume: str) -> tuple[str, dict[str, Any]] | None:
    """The checkpoint's path and state, or None to start at step 0. Nothing on disk changes."""
    run, steps = folder.path, saved_steps(folder.path)
    path = Path(resume)
    is_own = path.resolve().is_relative_to(run.resolve())
    # A branch that has saved since goes on from its own checkpoints when its command is repeated.
    if resume not in ("auto", "never") and (
        is_own or not steps or folder.saved_setting("run.resume") != resume
    ):
        if not path.is_dir():
            raise UserError(f"run.resume={resume} is not auto, never or a checkpoint's folder.")
        if (steps or (run / "final").exists()) and not is_own:
            raise UserError(
                f"{run} holds another run than that of {resume}. Choose a new run.dir, or drop run.resume."
            )
        return str(path), verify(path)
    if resume == "never" and (steps or (run / "metrics.jsonl").exists()):
        raise UserError(f"run.resume=never, but {run} already holds a run. Choose a new run.dir.")
    if not steps and (run / "final").exists():
        raise UserError(
            f"{run} holds a finished run with no checkpoint to go on from. Choose a new run.dir."
        )
    for step in reversed(steps):
        try:
            return str(checkpoint_path(run, step)), verify(checkpoint_path(run, step))
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise UserError(
                    f"{error} There is no earlier one. Restore it, or choose a new run.dir."
                ) from error
            logger.warning("%s Falling back to the one before.", error)
    return None


def check_same_settings(saved: dict[str, Any], config: Config, has_critic: bool) -> None:
    """Refuse a change that would make the checkpoint mean something else, and mention any other."""
    was, now = flatten(saved["config"]), flatten(asdict(config))
    # A key that one release has and another lacks is no change.
    changed = {
        key: f"{key} was {was[key]}, now {now[key]}"
        for key in now
        if key in was and was[key] != now[key]
    }
    fixed = _FIXED + (_FIXED_WITH_CRITIC if has_critic else ())
    _refuse(text for key, text in changed.items() if key.startswith(fixed))
    if saved["run"]["step"] > config.run.steps:
        raise UserError(
            f"The checkpoint is at step {saved['run']['step']}, past run.steps={config.run.steps}. Raise it."
        )
    for key, text in changed.items():
        if key not in ("run.dir", "run.resume"):
            logger.info("Changed since the checkpoint: %s.", text)


def check_same_content(saved: dict[str, Any], config: Config, fingerprints: dict[str, str]) -> None:
    """`fingerprints` are keyed by the config key that names the thing. A moved copy passes, and an edited one not."""
    was, now = flatten(saved["config"]), flatten(asdict(config))

    def describe(key: str) -> str:
        section = key.partition(".")[0] + "."
        changed = [
            f"{k} was {was.get(k)}, now {v}"
            for k, v in now.items()
            if k.startswith(section) and was.get(k) != v
        ]
        return f"what {key}={now[key]} gives is not what the run began with" + "".join(
            f"; {c}" for c in changed
        )

    _refuse(
        describe(key)
        for key, value in fingerprints.items()
        if saved["fingerprints"].get(key) != value
    )


def rewind(folder: RunFolder, checkpoint: Path | None, step: int, last_logged: int) -> None:
    """Make the folder end at the checkpoint of `step`, or be new without one. Later ones are set aside, not deleted."""
    if later := [checkpoint_path(folder.path, s) for s in saved_steps(folder.path) if s > step]:
        aside = folder.set_aside([*later, *folder.path.glob("final")])
        logger.warning(
            "Moved the checkpoints after step %d, and a copy of the logs, to %s.", step, aside
        )
    folder.rewind_logs(
        last_logged if checkpoint else -1,
        checkpoint.resolve().parent.parent if checkpoint else folder.path,
    )


def _refuse(differences: Iterable[str]) -> None:
    if found := list(differences):
        listing = "".join(f"\n  {text}" for text in found)
        raise UserError(
            f"This is not the run that was saved:{listing}\nUndo the change, or choose a new run.dir."
        )
