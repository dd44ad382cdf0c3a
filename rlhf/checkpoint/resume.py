"""Find the checkpoint that a run goes on from, and the logs that led to it. Nothing is changed."""

import logging
from collections.abc import Mapping
from pathlib import Path

from rlhf.checkpoint import logs
from rlhf.checkpoint.changes import changes_since
from rlhf.checkpoint.formats import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_path,
    is_checkpoint,
    read_checkpoint,
    saved_steps,
    verify,
)
from rlhf.checkpoint.logs import METRICS
from rlhf.checkpoint.run_folder import export_step, read_run_id
from rlhf.config.schema import Config
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

RESUME_KEYWORDS = ("auto", "never")


def likeliest_checkpoint(run: Path, config: Config) -> Path | None:
    """Return the folder that `find_checkpoint` will look at first, without checking it."""
    if config.run.resume not in RESUME_KEYWORDS and not is_repeated_resume(run, config):
        return Path(config.run.resume)
    steps = saved_steps(run)
    if config.run.resume == "never" or not steps:
        return None
    return checkpoint_path(run, steps[-1])


def find_checkpoint(
    run: Path, config: Config, known_digests: Mapping[Path, str]
) -> Checkpoint | None:
    """Return the verified checkpoint to train on from, or None to start at step 0."""
    resume = config.run.resume
    if resume not in RESUME_KEYWORDS:
        if not is_repeated_resume(run, config):
            return _named_checkpoint(run, resume, known_digests)
        logger.info(
            "This run has already gone on from run.resume=%s, so it keeps the steps it has taken "
            "since. To start from there again, choose a new run.dir.",
            resume,
        )
    if resume == "never" and (_has_trained_weights(run) or logs.last_step(run / METRICS) >= 0):
        raise UserError(f"run.resume=never, but {run} already holds a run. {_ways_on(run)}")
    checkpoint = newest_checkpoint(run, known_digests)
    if checkpoint is None and _has_trained_weights(run):
        raise UserError(
            f"{run} holds a finished run with no checkpoint to go on from. Choose a new run.dir."
        )
    if checkpoint is not None and checkpoint.run_id != read_run_id(run):
        raise UserError(
            f"{checkpoint.path} was saved by another run than the one in {run}. To branch from "
            f"it, set run.resume={checkpoint.path} and choose a new run.dir."
        )
    return checkpoint


def newest_checkpoint(
    run: Path, known_digests: Mapping[Path, str] | None = None
) -> Checkpoint | None:
    """Return the newest checkpoint in a run folder that is whole, or None if it has none at all."""
    steps = saved_steps(run)
    for step in reversed(steps):
        try:
            return verify(checkpoint_path(run, step), known_digests)
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise UserError(
                    f"{error} There is no earlier one. Restore it, or choose a new run.dir."
                ) from error
            logger.warning("%s Falling back to the one before.", error)
    return None


def is_repeated_resume(run: Path, config: Config) -> bool:
    """Say whether the folder's newest checkpoint was saved by a command with this `run.resume`."""
    for step in reversed(saved_steps(run)):
        try:
            newest = read_checkpoint(checkpoint_path(run, step))
        except DamagedCheckpoint:
            continue
        if "run.resume" not in changes_since(newest, config):
            return True
        return Path(newest.config["run"]["resume"]).resolve() == Path(config.run.resume).resolve()
    return False


def check_names_checkpoint(resume: str) -> Path:
    """Return the folder that `run.resume` names, or refuse it if it is not a checkpoint's."""
    path = Path(resume)
    if is_checkpoint(path):
        return path
    message = f"run.resume={resume} is not auto, never or a checkpoint's folder."
    for run in (path, path.parent, path.parent.parent):
        if steps := saved_steps(run):
            raise UserError(f"{message} The newest one there is {checkpoint_path(run, steps[-1])}.")
    raise UserError(message)


def find_history(run: Path, checkpoint: Checkpoint) -> Path | None:
    """Return the folder whose logs led to the checkpoint, or None if none is in reach.

    A checkpoint holds a digest of the last row of metrics that was logged before it. That row
    includes timings, so it tells apart even two attempts at the same step of the same run.
    """
    path = checkpoint.path
    is_in_place = path.resolve() == checkpoint_path(run, checkpoint.step).resolve()
    # A checkpoint lies two levels below its logs, or one if it was set aside.
    nearby = [path.absolute().parent.parent, path.resolve().parent.parent, path.resolve().parent]

    last_row = checkpoint.origin.get("last_row")
    if last_row is not None:
        runs = [run, *nearby, Path(checkpoint.origin["folder"])]
        # A folder that was set aside without a config holds only the ends of logs.
        asides = [file.parent for top in runs for file in top.glob("set-aside/*/config.yaml")]
        for folder in (*runs, *asides):
            if logs.row_digest(folder / METRICS, checkpoint.logged_step) == last_row:
                return folder
        return run if is_in_place else None

    # Without a digest, the checkpoint's place and its run's id are all there is to go by.
    if is_in_place:
        return run
    if (path.resolve().parent / METRICS).exists() and path.resolve().match("set-aside/*/*"):
        return path.resolve().parent
    for folder in (run, *nearby):
        if read_run_id(folder) == checkpoint.run_id:
            return folder
    return None


def _named_checkpoint(run: Path, resume: str, known_digests: Mapping[Path, str]) -> Checkpoint:
    checkpoint = verify(check_names_checkpoint(resume), known_digests)
    if checkpoint.run_id != read_run_id(run) and _has_trained_weights(run):
        raise UserError(f"{run} holds another run than that of {resume}. {_ways_on(run)}")
    return checkpoint


def _has_trained_weights(run: Path) -> bool:
    return bool(saved_steps(run)) or (export_step(run) or 0) > 0


def _ways_on(run: Path) -> str:
    if saved_steps(run):
        return "Choose a new run.dir, or set run.resume=auto to go on with that run."
    return "Choose a new run.dir."
