"""What every kind of training run has around its step: a folder, a progress line and a tracker."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from rlhf.builders.callbacks import build_callbacks
from rlhf.builders.environments import named_factories
from rlhf.builders.tracking import build_tracker, check_tracking
from rlhf.checkpoint.best import BestRule
from rlhf.checkpoint.code_digest import code_digest, weights_digest
from rlhf.checkpoint.manager import CheckpointManager
from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config
from rlhf.distributed.world import World
from rlhf.models.precision import Precision
from rlhf.rewards.loading import load_function
from rlhf.tracking.progress import Progress
from rlhf.training.callbacks import CallbackRunner
from rlhf.training.loop import Evaluation, TrainingLoop, TrainingStep
from rlhf.training.optimizer import Optimizer
from rlhf.training.stopping import StoppingRule
from rlhf.utils.plugins import load_object

logger = logging.getLogger(__name__)


class RunContext:
    """An open run folder, and the means to build a training loop in it.

    Every rank must make one and call its methods. `resources` closes whatever it opens. A run that
    `is_prelude` to another is repeated with that one's settings, whatever they have become.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        resources: ExitStack,
        has_critic: bool = False,
        is_prelude: bool = False,
    ) -> None:
        self._config = config
        self._world = world
        self._resources = resources
        self._wandb_mode = check_tracking(config, world)
        with world.propagate_errors():
            self._callbacks = build_callbacks(config, world.is_main)
        self.progress = resources.enter_context(closing(Progress(world.is_main)))
        reward_digests = world.on_main(lambda: _reward_digests(config))
        self._stopping = StoppingRule(config.run, config.eval, world)
        is_done = None if is_prelude else self._stopping.is_done
        self.checkpoints = CheckpointManager(config, world, has_critic, reward_digests, is_done)
        resources.callback(self.checkpoints.close)
        logger.info("Run folder: %s", self.checkpoints.path)

    def build_loop(
        self,
        training_step: TrainingStep,
        optimizer: Optimizer,
        evaluator: Evaluation | None,
        export: Callable[[], None],
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        expects_an_end: bool = False,
    ) -> TrainingLoop:
        """Load the checkpoint into the optimiser, if there is one, and return the loop.

        `model` and `tokenizer` are what the callbacks are shown.
        """
        state = self.checkpoints.begin(optimizer.load)
        optimizer.skipped_in_a_row = state.skipped_in_a_row
        tracker = build_tracker(
            self._config,
            self._world,
            self.checkpoints,
            self.progress,
            self._wandb_mode,
            expects_an_end,
        )
        self._resources.push(lambda kind, *_: tracker.close(failed=kind is not None))
        precision = Precision.resolve(self._config.model.precision, self._world.device)
        return TrainingLoop(
            run_config=self._config.run,
            checkpoint_config=self._config.checkpoint,
            eval_every=self._config.eval.every,
            max_skipped=self._config.update.max_skipped,
            training_step=training_step,
            state=state,
            optimizer=optimizer,
            evaluator=evaluator,
            checkpoints=self.checkpoints,
            tracker=tracker,
            progress=self.progress,
            world=self._world,
            export=export,
            stopping=self._stopping,
            needs_reward=self._config.algorithm.uses_reward,
            best=BestRule(self._config),
            callbacks=CallbackRunner(model, tokenizer, precision, self._callbacks),
        )


def _reward_digests(config: Config) -> dict[str, str]:
    """Return digests of the reward's functions and local models, by which a resume sees others."""
    functions = []
    models = ""
    for source, _ in reward_entries(config.reward).values():
        if source.model:
            models += weights_digest(Path(source.model))
        if source.function and not source.function.startswith("builtin:"):
            functions.append(load_function(source.function))
    if config.agent.function:
        functions.append(load_object(config.agent.function, "agent.function"))
    functions += named_factories(config.env).values()
    return {"reward_code": code_digest(functions), "reward_models": models}
