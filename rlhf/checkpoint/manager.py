"""A run's folder as all ranks see it: opening it, resuming from it and saving to it."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf.checkpoint import formats as checkpoints
from rlhf.checkpoint import resume
from rlhf.checkpoint.run_folder import RunFolder
from rlhf.config.schema import Config
from rlhf.distributed.world import World

logger = logging.getLogger(__name__)


@dataclass
class RunState:
    """With the weights and the optimiser, all there is to a run: the seed and these name every random stream."""

    kl_coef: float
    step: int = 0
    position: int = 0  # in the prompt order
    responses: int = 0
    skipped_in_a_row: int = 0
    reward_moments: list[float] = field(default_factory=list)
    bookmarks: list[Any] = field(default_factory=list)  # of a choice policy's environments
    best_step: int | None = None
    best_score: float | None = None
    unreported: dict[str, Any] | None = (
        None  # the step's metrics and samples, until they are in the logs
    )


class CheckpointManager:
    """Every method but `close` is collective. Only rank 0 has a `folder`, so nodes need no shared disk."""

    def __init__(self, config: Config, world: World, has_critic: bool) -> None:
        """Lock the folder and find the checkpoint to resume from. Nothing that the folder holds changes yet."""
        self.config, self.world = config, world
        self.path = Path(str(config.run.dir))
        self._fingerprints: dict[str, str] = {}
        self._saved_step: int | None = None

        def open_folder() -> tuple[str, dict[str, Any]] | None:
            self.folder = RunFolder(self.path)
            found = resume.find_checkpoint(self.folder, config.run.resume)
            if found is not None:
                resume.check_same_settings(found[1], config, has_critic)
            return found

        try:
            self._found = world.on_main(open_folder)
        except BaseException:
            self.close()
            raise
        self.start = (
            RunState(config.kl.coef) if self._found is None else RunState(**self._found[1]["run"])
        )

    def expect(self, fingerprints: dict[str, str]) -> None:
        """Record what the run is made of, and refuse to resume if that differs. Keys are those of the config."""
        self._fingerprints |= fingerprints
        if self._found is not None:
            resume.check_same_content(self._found[1], self.config, fingerprints)

    def begin(self, load: Callable[[Iterable[tuple[str, Tensor]]], None]) -> RunState:
        """Hand the checkpoint's tensors, if there is one, to `load`, and bring the folder back to its step."""
        config, checkpoint = self.config, None
        state = self.start
        if self._found is None and config.eval.every:
            state.unreported = {"metrics": {"step": 0}, "samples": []}
        if self._found is not None:
            checkpoint, saved = Path(self._found[0]), self._found[1]
            load(checkpoints.load(checkpoint, self.world))
            if checkpoint.resolve() == checkpoints.checkpoint_path(self.path, state.step).resolve():
                self._saved_step = state.step
            if saved["config"]["kl"]["coef"] != config.kl.coef:
                state.kl_coef = config.kl.coef
            if saved["config"]["checkpoint"]["best"] != config.checkpoint.best:
                state.best_step = state.best_score = None
            logger.info("Resuming after step %d, from %s", state.step, checkpoint)

        def rewind() -> None:
            resume.rewind(
                self.folder, checkpoint, state.step, state.step - (state.unreported is not None)
            )
            self.folder.save_config(config)

        self.world.on_main(rewind)
        return state

    def append_logs(self, logs: dict[str, list[dict[str, Any]]]) -> None:
        def append() -> None:
            for name, rows in logs.items():
                if rows:
                    self.folder.append(f"{name}.jsonl", rows)

        self.world.on_main(append)

    def save(self, state: RunState, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._saved_step == state.step:
            return
        path = checkpoints.checkpoint_path(self.path, state.step)
        # Otherwise a power cut could keep the checkpoint and lose the log lines before it.
        self.world.on_main(lambda: self.folder.sync_logs())
        content = {
            "run": asdict(state),
            "config": asdict(self.config),
            "fingerprints": self._fingerprints,
            "wandb_id": self.folder.id if self.world.is_main else None,
        }
        checkpoints.save(path, content, tensors, self.world)
        self._saved_step = state.step
        self.world.on_main(
            lambda: checkpoints.prune(self.path, self.config.checkpoint.keep, state.best_step)
        )
        logger.info("Saved %s", path)

    def close(self) -> None:
        if hasattr(self, "folder"):
            self.folder.close()
