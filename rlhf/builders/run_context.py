"""What every kind of trainer is given: its folder, progress line, optimiser, tracker and passes."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from torch import nn

from rlhf.checkpoint.manager import CheckpointManager
from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.flex import FlexPack
from rlhf.models.packing import Pack
from rlhf.tracking.progress import Progress
from rlhf.tracking.tracker import Tracker
from rlhf.tracking.wandb_log import choose_mode
from rlhf.training.loop import Evaluation
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.optimizer import Optimizer
from rlhf.utils.plugins import require_package

logger = logging.getLogger(__name__)

LOADING_ADVICE = (
    "The models do not fit. Set model.lora.rank, parallel.offload=true or parallel.mode=fsdp2."
)


class RunContext(ExitStack):
    """Closes what it opened. Every method is collective."""

    def __init__(self, config: Config, world: World) -> None:
        super().__init__()
        self.config, self.world = config, world
        if config.run.tensorboard:
            require_package("tensorboard", "run.tensorboard=true")
        self._wandb_mode = world.on_main(lambda: choose_mode(config.wandb.mode))
        self.progress = self.enter_context(closing(Progress(world.is_main)))

    def open_store(self, data_fingerprint: str, has_critic: bool = False) -> CheckpointManager:
        self._store = self.enter_context(
            closing(CheckpointManager(self.config, self.world, has_critic))
        )
        self._store.expect({"data.path": data_fingerprint})
        logger.info("Run folder: %s", self._store.path)
        return self._store

    def begin(
        self,
        trained: dict[str, dict[str, nn.Parameter]],
        evaluator: Evaluation | None,
        export: Callable[[], None],
        expects_an_end: bool = False,
    ) -> dict[str, Any]:
        """Load the checkpoint, if there is one, and return the arguments of a `TrainingLoop`."""
        optimizer = Optimizer(trained, self.config)
        state = self._store.begin(optimizer.load)
        optimizer.skipped_in_a_row = state.skipped_in_a_row
        tracker = Tracker(self.config, self._store, self.progress, self._wandb_mode, expects_an_end)
        self.push(lambda kind, *_: tracker.close(failed=kind is not None))
        shared = {
            "config": self.config,
            "store": self._store,
            "progress": self.progress,
            "tracker": tracker,
        }
        return shared | {
            "state": state,
            "optimizer": optimizer,
            "evaluator": evaluator,
            "export": export,
        }


def make_passes(
    config: Config, world: World, progress: Progress, all_fast: bool
) -> MicrobatchRunner:
    is_flex = config.model.attention == "flex"
    if is_flex and not all_fast:
        raise UserError(
            "model.attention=flex needs the fast path, which cannot serve this model. Set it to sdpa."
        )
    return MicrobatchRunner(
        world,
        progress,
        config.update.microbatch_tokens if all_fast else 0,
        FlexPack if is_flex else Pack,
    )
