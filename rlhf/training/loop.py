"""What every kind of training does around its step: evaluate, log, save and stop."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import transformers

from rlhf.checkpoint.manager import CheckpointManager, RunState
from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.errors import RunError, suggest
from rlhf.tracking.progress import Progress
from rlhf.tracking.rows import sample_rows
from rlhf.tracking.tracker import Tracker
from rlhf.training.optimizer import Optimizer
from rlhf.utils.memory import OutOfMemory, peak_bytes
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)


class Evaluation(Protocol):
    def evaluate(self) -> tuple[dict[str, float], list[Episode]]: ...


class StepResult(NamedTuple):
    """What one step has to report."""

    metrics: dict[str, Any]
    samples: list[dict[str, Any]]


class TrainingStep(Protocol):
    """One step of learning. Every rank calls each method."""

    def run(self, step: int, state: RunState) -> StepResult:
        """Take the step. `state` changes only at its end, so an interruption leaves no trace."""

    def publish(self, version: int, exclusive: bool) -> None:
        """Give the sampler the current weights. `exclusive` keeps it free for an evaluation."""

    @property
    def is_half_done(self) -> bool:
        """Whether the weights have been updated by a step that has not finished."""


@dataclass
class TrainingLoop:
    """Every method is collective."""

    config: Config
    training_step: TrainingStep
    state: RunState
    optimizer: Optimizer
    evaluator: Evaluation | None
    checkpoints: CheckpointManager
    tracker: Tracker
    progress: Progress
    export: Callable[[], None]

    def run(self) -> None:
        try:
            self._report()
            while not self._is_done():
                self.step()
                self._report()
        except RunError as error:
            alone = (
                isinstance(error, OutOfMemory) and self.checkpoints.world.size > 1
            )  # saving takes every rank
            if not self.training_step.is_half_done and not alone:
                self._save()
            raise
        self._save()
        self.export()
        self.tracker.conclude()

    def step(self) -> None:
        step, started = self.state.step + 1, time.perf_counter()
        self.progress.begin_step(step, self.config.run.steps)
        self.publish("train")
        metrics, samples = self.training_step.run(step, self.state)
        metrics = {"step": step, **metrics, **self.progress.seconds()}
        metrics["perf/step_seconds"] = time.perf_counter() - started
        metrics["perf/peak_memory_gb"] = peak_bytes(self.checkpoints.world.device) / 1e9
        self.state.step, self.state.unreported = step, {"metrics": metrics, "samples": samples}

    def publish(self, purpose: str) -> None:
        """Before the weights are used. The global streams are seeded for the sake of users' own code."""
        transformers.set_seed(
            derive_seed(self.config.run.seed, purpose, self.state.step, self.checkpoints.world.rank)
            % 2**32
        )
        self.training_step.publish(self.state.step, exclusive=purpose == "eval")

    def _report(self) -> None:
        """Evaluate if it is due, log the last step, and save if that is due."""
        state, config = self.state, self.config
        if state.unreported is None:
            return
        metrics, samples = state.unreported["metrics"], state.unreported["samples"]
        if self.evaluator is not None and (state.step % config.eval.every == 0 or self._is_done()):
            self.publish("eval")
            scores, episodes = self.evaluator.evaluate()
            metrics = metrics | scores | self.progress.seconds()
            samples = samples + sample_rows(episodes, state.step, "eval")
            if (
                state.step
                and state.best_step is None
                and (best := config.checkpoint.best)
                and best not in metrics
            ):
                logger.warning(
                    "checkpoint.best=%s is no metric, so no best is kept.%s",
                    best,
                    suggest(best, metrics),
                )
        self.tracker.record(metrics, samples)
        state.unreported = None

        score = metrics.get(config.checkpoint.best) if state.step else None
        if score is not None and str(config.checkpoint.best).endswith("loss"):
            score = -score
        is_best = score is not None and (state.best_score is None or score > state.best_score)
        if is_best:
            state.best_step, state.best_score = state.step, score
        if self.optimizer.skipped_in_a_row >= config.update.max_skipped:
            self.optimizer.skipped_in_a_row = 0
            raise RunError(
                f"{config.update.max_skipped} gradients in a row were not finite, and none was applied. "
                "Look for huge rewards, lower optim.lr, or set model.precision=fp32; then repeat the command."
            )
        if is_best or state.step % max(config.checkpoint.every, 1) == 0:
            self._save()

    def _is_done(self) -> bool:
        run = self.config.run
        return self.state.step >= run.steps or (
            run.max_responses is not None and self.state.responses >= run.max_responses
        )

    def _save(self) -> None:
        if self.config.checkpoint.every and self.state.step:
            self.state.skipped_in_a_row = self.optimizer.skipped_in_a_row
            self.checkpoints.save(self.state, self.optimizer.tensors())
