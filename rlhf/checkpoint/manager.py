"""A run's folder as all ranks see it: opening it, resuming from it and saving to it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlhf.checkpoint import changes, formats, logs, resume
from rlhf.checkpoint.formats import Checkpoint, checkpoint_path
from rlhf.checkpoint.retuned import TUNING
from rlhf.checkpoint.run_folder import RunFolder, export_step
from rlhf.checkpoint.tensors import (
    CheckpointWriter,
    NamedTensors,
    StoredTensor,
    digest_files,
    stored_tensors,
)
from rlhf.config.keys import Tag, has_tag
from rlhf.config.schema import Config
from rlhf.config.secrets import hidden_value_digests, redact, stored_form
from rlhf.distributed.world import World
from rlhf.errors import RunError

logger = logging.getLogger(__name__)


@dataclass
class RunState:
    """All that a run consists of, besides its weights and its optimiser.

    Every random stream is derived from the seed and these counters, so no generator is saved.

    Attributes:
        kl_coef: The KL coefficient, which changes if it is adaptive.
        step: The last step that was completed.
        position: The place of the next prompt in the order of the data.
        responses: How many responses have been sampled.
        skipped_in_a_row: How many of the latest gradients were not finite.
        reward_moments: The running statistics of the reward, for `reward.normalize`.
        bookmarks: Where each environment of a choice policy stands.
        best_step: The step with the best value of `checkpoint.best`, which may be 0.
        best_score: That value, negated if it is a loss.
        best_prompts: How many prompts it is a mean of, or 0 if it is no such mean.
        best_stderr: Its standard error, if it has one.
        former_bests: Steps that an earlier command left as the best. They are never deleted.
        stop_reason: Why `StopTraining` ended the run, if it did.
        parts: The state of a user's advantage, loss or KL controller.
        reward_format: How the reward model that is being trained reads.
        unreported: The last step's `metrics` and `samples`, until they are in the logs.
    """

    kl_coef: float
    step: int = 0
    position: int = 0
    responses: int = 0
    skipped_in_a_row: int = 0
    reward_moments: list[float] = field(default_factory=list)
    bookmarks: list[Any] = field(default_factory=list)
    best_step: int | None = None
    best_score: float | None = None
    best_prompts: float = 0
    best_stderr: float | None = None
    former_bests: list[int] = field(default_factory=list)
    stop_reason: str | None = None
    parts: dict[str, list[str]] = field(default_factory=dict)
    reward_format: dict[str, Any] | None = None
    unreported: dict[str, Any] | None = None


class CheckpointManager:
    """Resumes a run from its folder, and saves to it.

    Every rank must make one and call each method. Ranks other than 0 touch only a checkpoint's
    tensors, and only if all of them see the folder, so nodes need no shared disk. The manager is
    given the whole config because it stores it and compares it.

    Attributes:
        path: The run folder.
        run_id: The id of the run, which W&B shares.
        start: The state that training starts from.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        has_critic: bool,
        reward_digests: dict[str, str],
        is_done: Callable[[RunState], bool] | None,
    ) -> None:
        """Lock the folder and find the checkpoint to resume from. Nothing stored changes yet.

        `is_done` says whether a run in a given state would take no further step. Such a run
        refuses other settings, unless `is_done` is None.
        """
        self.path = Path(str(config.run.dir)).absolute()  # Users' code may change directory.
        self._world = world
        self._config = config
        self._reward_digests = reward_digests
        self._hidden_value_digests = hidden_value_digests(config)
        self._fingerprints: dict[str, str] = {}
        self._last_saved: tuple[int, bool, bool] | None = None
        self._opened_folder: RunFolder | None = None
        self._checkpoint: Checkpoint | None = None
        self._changes: dict[str, str] = {}
        self.start = RunState(config.kl.coef)
        uses_background = config.checkpoint.background
        if uses_background is None:
            uses_background = world.device.type == "cuda"
        self._writer = CheckpointWriter(world, uses_background)
        try:
            self.run_id: str = world.on_main(self._open_folder)
            digests = self._digest_likeliest_checkpoint()
            if fields := world.on_main(lambda: self._find_checkpoint(digests)):
                path, files, state, kept_steps, exported_step = fields
                self._checkpoint = Checkpoint(Path(path), files, state)
                self._changes = changes.changes_since(self._checkpoint, config)
                changes.check_same_settings(self._changes, has_critic)
                changes.check_not_past_the_end(self._checkpoint, config)
                self.start = RunState(**state["run"])
                self._apply_changes(self._checkpoint, kept_steps, exported_step, is_done)
        except BaseException:
            self.close()
            raise

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint that the run goes on from, if any. Only rank 0 may read its files."""
        return self._checkpoint

    def expect(self, fingerprints: dict[str, str]) -> None:
        """Record what the run is made of, by config key, and refuse to resume if that differs.

        Only a branch, which has a folder of its own, may go on with other data.
        """
        self._fingerprints |= fingerprints
        checkpoint = self._checkpoint
        if checkpoint is None:
            return
        is_branch = checkpoint.run_id != self.run_id
        if is_branch and changes.can_move_to_new_data(checkpoint, self._config, fingerprints):
            logger.warning(
                "The data is not that of the checkpoint. This branch starts at the new data's "
                "beginning, and keeps the optimiser and the reference model."
            )
            self.start.position = 0
            self.start.best_step = None
            self.start.best_score = None
            fingerprints = {key: value for key, value in fingerprints.items() if key != "data.path"}
        changes.check_same_content(checkpoint, self._changes, fingerprints)

    def begin(self, load: Callable[[Iterable[tuple[str, StoredTensor]]], None]) -> RunState:
        """Hand the checkpoint's tensors, if any, to `load`, and bring the folder to its step."""
        state = self.start
        checkpoint = self._checkpoint
        if checkpoint is not None:
            load(stored_tensors(checkpoint, self._world))
            logger.info("Resuming after step %d, from %s", state.step, checkpoint.path)
        elif self._config.eval.every:
            state.unreported = {"metrics": {"step": 0}, "samples": []}

        saved_steps = self._world.on_main(self._rewind_folder)
        if checkpoint is not None and state.step in saved_steps:
            self._last_saved = _save_point(state)
        return state

    def append_logs(self, rows_by_log: dict[str, list[logs.Row]]) -> None:
        """Append rows to the logs, which are named without `.jsonl`."""

        def append() -> None:
            for name, rows in rows_by_log.items():
                if rows:
                    self._folder.append(f"{name}.jsonl", rows)

        self._writer.check()
        self._world.on_main(append)

    def save(self, state: RunState, tensors: NamedTensors, may_return_early: bool = False) -> None:
        """Save a checkpoint unless the folder has this one already, and prune older ones.

        With `may_return_early`, the writing may go on in the background until the next call.
        """
        self._writer.wait()
        if self._last_saved == _save_point(state):
            return
        path = checkpoint_path(self.path, state.step)
        content = {
            "run": asdict(state),
            "config": stored_form(self._config),
            "tuning": self._checkpoint.state.get("tuning", 0) if self._checkpoint else TUNING,
            "digests": self._hidden_value_digests,
            "fingerprints": self._fingerprints,
            "wandb_id": self.run_id,
            "origin": self._world.on_main(lambda: self._describe_origin(state)),
        }
        best_step = state.best_step
        former_bests = list(state.former_bests)

        def finish() -> None:
            self._folder.prune(self._config.checkpoint.keep, best_step, former_bests)
            logger.info("Saved %s", path)

        self._writer.save(path, content, tensors, finish, may_return_early)
        self._last_saved = _save_point(state)

    def export(self, step: int, write_final: Callable[[], None]) -> None:
        """Have `write_final` write `final/`, unless that holds this step already."""
        if self._world.on_main(lambda: self._folder.has_export_of(step)):
            logger.info("The run had finished already, so final/ stays as it is.")
            return
        try:
            self._world.on_main(lambda: self._folder.begin_export(step, stored_form(self._config)))
            write_final()
        except BaseException:
            if self._world.is_main:
                with suppress(OSError, RunError):  # It then stays where it was set aside.
                    self._folder.abandon_export()
            raise

    def close(self) -> None:
        """Let a save in the background end, and unlock the folder."""
        try:
            self._writer.close()
        finally:
            if self._opened_folder is not None:
                self._opened_folder.close()

    @property
    def _folder(self) -> RunFolder:
        """The locked folder, which only rank 0 has."""
        assert self._opened_folder is not None
        return self._opened_folder

    def _open_folder(self) -> str:
        self._opened_folder = RunFolder(self.path)
        return self._opened_folder.id

    def _digest_likeliest_checkpoint(self) -> dict[Path, str]:
        """Share out the reading of the files that rank 0 is about to check."""
        if self._world.size == 1:
            return {}
        path = self._world.on_main(
            lambda: str(resume.likeliest_checkpoint(self.path, self._config) or "")
        )
        return digest_files(Path(path), self._world) if path else {}

    def _find_checkpoint(self, known_digests: dict[Path, str]) -> list[Any]:
        """Return what the other ranks need to know of the checkpoint, in a form that can be sent.

        That is its fields, the steps whose checkpoints will stay, and the step of `final/`.
        """
        checkpoint = resume.find_checkpoint(self.path, self._config, known_digests)
        if checkpoint is None:
            return []
        kept_steps, exported_step = [], None
        if resume.find_history(self.path, checkpoint) == self.path:
            kept_steps = [
                step for step in formats.saved_steps(self.path) if step <= checkpoint.step
            ]
            exported_step = export_step(self.path)
        return [str(checkpoint.path), checkpoint.files, checkpoint.state, kept_steps, exported_step]

    def _rewind_folder(self) -> list[int]:
        """Rewind the folder, and return the steps whose checkpoints remain in it."""
        checkpoint = self._checkpoint
        history = None
        if checkpoint is not None:
            history = resume.find_history(self.path, checkpoint)
            if history is None and checkpoint.logged_step > 0:
                logger.warning(
                    "The logs that led to %s were not found, so these begin after it.",
                    checkpoint.path,
                )
        self._folder.rewind(checkpoint, history)
        self._folder.save_config(stored_form(self._config))
        return formats.saved_steps(self.path)

    def _apply_changes(
        self,
        checkpoint: Checkpoint,
        kept_steps: list[int],
        exported_step: int | None,
        is_done: Callable[[RunState], bool] | None,
    ) -> None:
        """Drop the part of the state that the command outdates, and say what has changed."""
        state, config = self.start, self._config
        changed = dict(self._changes)
        if state.best_step is None:
            changed.pop("checkpoint.best", None)  # It has decided nothing yet.
        is_new_reward = any(has_tag(key, Tag.REWARD) for key in changed)
        digests = self._reward_digests.items()
        if any(checkpoint.origin.get(name, digest) != digest for name, digest in digests):
            is_new_reward = True
            changed["reward"] = "the reward has changed in its code or its weights"
        if "kl.coef" in changed:
            state.kl_coef = config.kl.coef
        if changes.asks_for_more(changed, config):
            state.stop_reason = None

        best_step = state.best_step
        reason = None
        if is_new_reward:
            reason = "the reward has changed"
        elif any(has_tag(key, Tag.EVALUATION) for key in changed):
            reason = "it is now measured in another way"
        elif best_step not in (0, *kept_steps, state.step):
            reason = f"step {best_step} is not in this folder"
        if reason is not None:
            state.best_step = None
            state.best_score = None
        # The user may count on the best of a finished run, or on the best by the old measure.
        had_finished = (exported_step or 0) >= state.step or "run.resume" in changed
        former_bests = set(state.former_bests)
        if (had_finished or reason) and best_step is not None and best_step != exported_step:
            former_bests.add(best_step)
        state.former_bests = sorted(former_bests & set(kept_steps))

        if state.unreported is None and is_done is not None and is_done(state):
            changes.check_no_relabelling(changed, state.step, config)
        for key, phrase in changed.items():
            if key not in ("run.dir", "run.resume", "reward"):
                logger.info("Changed since the checkpoint: %s.", phrase)
        if is_new_reward:
            logger.warning(
                "The reward has changed: the %d steps so far were trained on the old one, and "
                "%d are left for this one. To train on it alone, choose a new run.dir.",
                state.step,
                config.run.steps - state.step,
            )
        if reason is not None and best_step is not None:
            logger.info("The best checkpoint is chosen anew, since %s.", reason)

    def _describe_origin(self, state: RunState) -> dict[str, Any]:
        """Describe the run well enough to find its logs from a copy of the checkpoint."""
        # Otherwise a power cut could keep the checkpoint and lose the rows that it points to.
        self._folder.sync_logs()
        logged_step = state.step if state.unreported is None else state.step - 1
        return {
            "format": formats.ORIGIN_VERSION,
            "folder": redact(str(self.path.resolve())),
            "last_row": logs.row_digest(self.path / logs.METRICS, logged_step),
            **self._reward_digests,
        }


def _save_point(state: RunState) -> tuple[int, bool, bool]:
    """A step is saved again once it has been logged, and once it has turned out to be the last."""
    return state.step, state.unreported is None, state.stop_reason is None
