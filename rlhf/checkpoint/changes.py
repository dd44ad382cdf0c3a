"""What has changed since a checkpoint was saved, and which changes a resume must refuse."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from rlhf.checkpoint.formats import Checkpoint
from rlhf.config.keys import OPEN_SECTIONS, Tag, flatten, has_tag, tagged
from rlhf.config.schema import Config
from rlhf.config.secrets import changed_settings, stored_form
from rlhf.errors import UserError

_START_ANEW = "choose a new run.dir and leave run.resume at auto"


def changes_since(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    """Return a phrase, such as "run.seed was 0, now 1", for each dotted key that has changed."""
    changes = changed_settings(checkpoint.config, config, checkpoint.state.get("digests"))
    saved_keys = flatten(checkpoint.config).keys()
    keys = flatten(stored_form(config)).keys()
    for key in sorted(keys - saved_keys):
        # An option that the checkpoint's release lacked had its default.
        if key in tagged(Tag.FIXED) and not key.startswith("critic."):
            read = attrgetter(key)
            if read(config) != read(Config()):
                changes[key] = f"{key} was {read(Config())}, now {read(config)}"
    for key in sorted(saved_keys ^ keys):
        # A release may add options, to algorithms too. Other open sections hold the user's keys.
        if key in changes or not key.startswith(OPEN_SECTIONS) or key.startswith("algorithm."):
            continue
        changes[key] = f"{key} is new" if key in keys else f"{key} is no longer set"
    return changes


def check_same_settings(changes: Mapping[str, str], has_critic: bool) -> None:
    """Refuse a change that would make the checkpoint mean something else."""
    fixed = [key for key in changes if has_tag(key, Tag.FIXED)]
    _refuse(changes[key] for key in fixed if has_critic or not key.startswith("critic."))


def check_not_past_the_end(checkpoint: Checkpoint, config: Config) -> None:
    if checkpoint.step <= config.run.steps:
        return
    advice = f"Set run.steps={checkpoint.step} or more"
    if config.epochs is not None:
        advice = "Raise run.epochs" if config.run.epochs else "Raise supervised.epochs"
    raise UserError(
        f"The checkpoint is at step {checkpoint.step}, past run.steps={config.run.steps}. "
        f"{advice}, or {_START_ANEW}."
    )


def asks_for_more(changes: Mapping[str, str], config: Config) -> bool:
    """Whether the command is more than a repeat, so that a run that was told to stop goes on."""
    names_checkpoint = "run.resume" in changes and config.run.resume != "auto"
    return names_checkpoint or any(not has_tag(key, Tag.INCIDENTAL) for key in changes)


def check_no_relabelling(changes: Mapping[str, str], step: int, config: Config) -> None:
    """Refuse settings that no step is left to use, since they would label weights of others."""
    harmless = Tag.INCIDENTAL | Tag.ENDING
    listing = "".join(f"\n  {text}" for key, text in changes.items() if not has_tag(key, harmless))
    if not listing:
        return
    limit = "run.steps"
    if step < config.run.steps:
        limit = "the limit that ended it"
    elif config.epochs is not None:
        limit = "run.epochs" if config.run.epochs else "supervised.epochs"
    raise UserError(
        f"The run ended at step {step}, so nothing would be trained with this:{listing}\n"
        f"Undo the change, raise {limit} to train on, or {_START_ANEW}."
    )


def can_move_to_new_data(
    checkpoint: Checkpoint, config: Config, fingerprints: Mapping[str, str]
) -> bool:
    """Whether the fingerprints name new data that a branch from the checkpoint can train on."""
    saved = checkpoint.fingerprints.get("data.path")
    # A choice policy's reference is made from its labels, so it would change with them.
    if fingerprints.get("data.path", saved) == saved or config.supervised.start_epochs:
        return False
    if config.epochs is not None:
        raise UserError(
            f"A branch goes on counting from step {checkpoint.step}, so epochs cannot measure it "
            f"on new data. For the same passes, set run.steps={checkpoint.step + config.run.steps}."
        )
    if checkpoint.step == config.run.steps:
        raise UserError(
            f"A branch goes on counting from step {checkpoint.step}, so none of its steps would "
            "be on the new data. Raise run.steps."
        )
    return True


def check_same_content(
    checkpoint: Checkpoint, changes: Mapping[str, str], fingerprints: Mapping[str, str]
) -> None:
    """Refuse a model or data that the run did not begin with. A moved copy passes.

    The fingerprints are keyed by the config key that names the thing. An empty one stands for
    a thing that the run does without.
    """
    differences = []
    for key, fingerprint in fingerprints.items():
        if checkpoint.fingerprints.get(key, "") == fingerprint:
            continue
        section = key.partition(".")[0] + "."
        causes = [phrase for changed, phrase in changes.items() if changed.startswith(section)]
        difference = "; ".join([f"what {key} gives is not what the run began with", *causes])
        if key == "data.path":
            difference += f". To go on with it, set run.resume={checkpoint.path} in a new run.dir"
        differences.append(difference)
    _refuse(differences)


def _refuse(differences: Iterable[str]) -> None:
    listing = "".join(f"\n  {difference}" for difference in differences)
    if listing:
        raise UserError(
            f"This is not the run that was saved:{listing}\nUndo the change, or {_START_ANEW}."
        )
