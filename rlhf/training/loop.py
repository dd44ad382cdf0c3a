"""The training loop: take a step, evaluate, log, save, and export at the end.

Every kind of training uses this loop. What differs between them is the `TrainingStep`.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import transformers

from rlhf.checkpoint.best import BestRule
from rlhf.checkpoint.manager import CheckpointManager, RunState
from rlhf.config.schema import CheckpointConfig, RunConfig
from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.errors import RunError, StopTraining, UserError
from rlhf.tracking.progress import Progress
from rlhf.tracking.rows import Row, gather_sample_rows, json_safe
from rlhf.tracking.tracker import Tracker
from rlhf.training.callbacks import CallbackRunner
from rlhf.training.optimizer import Optimizer
from rlhf.training.stopping import StoppingRule
from rlhf.utils.memory import OutOfMemory, peak_bytes
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]


class Evaluation(Protocol):
    """Scores the current weights on held-out data."""

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics, and any episodes of this rank. Every rank must call this."""


class StepResult(NamedTuple):
    """What one step has to report. Only rank 0 has the rows of the samples."""

    metrics: Metrics
    samples: list[dict[str, Any]]


class TrainingStep(Protocol):
    """One step of learning. Every rank must call each method."""

    def run(self, step: int, state: RunState) -> StepResult:
        """Take the step. `state` changes only at its end, so an interruption leaves no trace."""

    def publish(self, version: int, exclusive: bool) -> None:
        """Give the sampler the current weights. `exclusive` keeps it free for an evaluation."""

    @property
    def is_half_done(self) -> bool:
        """Whether the weights have been updated by a step that has not finished."""


@dataclass
class TrainingLoop:
    """Trains from `state` to the end of the run. Every rank must call each method.

    Attributes:
        eval_every: The steps between evaluations, if there is an evaluator.
        max_skipped: How many gradients in a row may be not finite before the run stops.
        export: Writes the trained model to the run's `final/`.
        callbacks: The user's callbacks, which see each step before it is logged.
        needs_reward: Whether a run in which no response was scored has learnt nothing.
        listeners: Each is called with the metrics of every step, once they are logged.
    """

    run_config: RunConfig
    checkpoint_config: CheckpointConfig
    eval_every: int
    max_skipped: int
    training_step: TrainingStep
    state: RunState
    optimizer: Optimizer
    evaluator: Evaluation | None
    checkpoints: CheckpointManager
    tracker: Tracker
    progress: Progress
    world: World
    export: Callable[[], None]
    stopping: StoppingRule
    best: BestRule
    callbacks: CallbackRunner
    needs_reward: bool = False
    listeners: list[Callable[[Metrics], object]] = field(default_factory=list)

    def run(self) -> None:
        """Train until the run is done or is asked to stop, then save and export."""
        # A branch or a rollback may start from a checkpoint that is not in the folder yet.
        self._save()
        self.stopping.start_clock()
        try:
            self._announce("on_begin")
            self._score_resumed_step()
            self._finish_step()  # This logs step 0, or a step that an interruption left unlogged.
            while not self.stopping.is_done(self.state):
                with self._saving_on(RunError):
                    self.step()
                self.stopping.read_clock()
                self._finish_step()
        except StopTraining as stop:
            self.state.stop_reason = str(stop)
        if (reason := self.stopping.early_reason(self.state)) is not None:
            logger.info("Training ends after step %d. %s", self.state.step, reason)
        self._save()
        if self.needs_reward and self.state.responses and not any(self.state.reward_moments):
            raise UserError(
                "No response had a reward, so nothing was trained and nothing is exported. Check "
                "that the reward returns a number."
            )
        self.checkpoints.export(self.state.step, self.export)
        self.tracker.conclude()
        with suppress(StopTraining):
            self._announce("on_end")

    def step(self) -> None:
        """Take one step, and leave its results in `state.unreported`."""
        step = self.state.step + 1
        started = time.perf_counter()
        self.progress.begin_step(step, self.run_config.steps)
        self.publish("train")
        result = self.training_step.run(step, self.state)

        metrics = {"step": step, **result.metrics, **self.progress.seconds()}
        metrics["perf/step_seconds"] = time.perf_counter() - started
        metrics["perf/peak_memory_gb"] = peak_bytes(self.world.device) / 1e9
        self.state.step = step
        self.state.unreported = {"metrics": metrics, "samples": result.samples}

    def publish(self, purpose: str) -> None:
        """Give the sampler the current weights, for the purpose "train" or "eval"."""
        # Our own random streams are derived. The global ones are seeded for users' code.
        seed = derive_seed(self.run_config.seed, purpose, self.state.step, self.world.rank)
        transformers.set_seed(seed % 2**32)
        self.training_step.publish(self.state.step, exclusive=purpose == "eval")

    def _finish_step(self) -> None:
        """Evaluate the last step if that is due, call back, log it, and save if that is due."""
        if self.state.unreported is None:
            return
        with self._saving_on(Exception):
            unreported = self.state.unreported
            metrics, rows = self._with_evaluation(unreported["metrics"], unreported["samples"])
            # Whatever a callback raises waits until the step is logged.
            event = self.callbacks.event(self.state.step, json_safe(metrics), rows)
            error = _error_of(partial(self.callbacks.call, "on_step", event))
            logged_on_main_rank = self.world.gather(event.logged)[0]
            metrics = metrics | logged_on_main_rank
            is_last = self.stopping.is_done(self.state)
            self.best.check_name(self.state, metrics, self._is_evaluation_due(), is_last)
            self.tracker.record(metrics, rows)
            self.state.unreported = None
            metrics = json_safe(metrics)
            is_best = self.best.update(self.state, metrics)
            self._check_skipped_updates()
        every = self.checkpoint_config.every
        if is_best or (every and self.state.step % every == 0):
            self._save(may_return_early=True)
        for listener in self.listeners:
            # A request to stop lets the other listeners hear of this step. A failure does not.
            if error is None or isinstance(error, StopTraining):
                error = _error_of(partial(listener, dict(metrics))) or error
        self._raise_on_all_ranks(error)

    def _is_evaluation_due(self) -> bool:
        if self.evaluator is None:
            return False
        return self.state.step % self.eval_every == 0 or self.stopping.is_done(self.state)

    def _with_evaluation(self, metrics: Metrics, samples: list[Row]) -> tuple[Metrics, list[Row]]:
        """Add an evaluation's scores and samples to those of the step, if one is due."""
        if self.evaluator is not None and self._is_evaluation_due():
            self.publish("eval")
            scores, episodes = self.evaluator.evaluate()
            metrics = metrics | scores | self.progress.seconds()
            samples = samples + gather_sample_rows(episodes, self.state.step, "eval", self.world)
        return metrics, samples

    def _score_resumed_step(self) -> None:
        """When the best is chosen anew, the weights that the run goes on from are the start."""
        state = self.state
        lacks_start = state.step > 0 and state.best_step is None and state.unreported is None
        if self.evaluator is None or not self.best.needs_evaluation:
            return
        if lacks_start and not self.stopping.is_done(state):
            self.publish("eval")
            scores, _ = self.evaluator.evaluate()
            self.best.update(state, json_safe(scores))

    def _check_skipped_updates(self) -> None:
        if self.optimizer.skipped_in_a_row < self.max_skipped:
            return
        self.optimizer.skipped_in_a_row = 0  # The resumed run gets as many tries again.
        raise RunError(
            f"{self.max_skipped} gradients in a row were not finite, and none was applied. Look "
            "for huge rewards, lower optim.lr, or set model.precision=fp32; then repeat the "
            "command."
        )

    def _announce(self, method: str) -> None:
        """Tell the callbacks that training begins or ends."""
        event = self.callbacks.event(self.state.step, {}, [])
        self._raise_on_all_ranks(_error_of(partial(self.callbacks.call, method, event)))

    def _raise_on_all_ranks(self, error: BaseException | None) -> None:
        """If a callback has raised on any rank, all ranks save and leave the loop."""
        has_failed = error is not None and not isinstance(error, StopTraining)
        outcomes = self.world.gather({"raised": error is not None, "failed": has_failed})
        if any(outcome["failed"] for outcome in outcomes):
            self._save()
            if error is not None and has_failed:
                raise error
            raise RunError("A callback failed on another rank.")
        if any(outcome["raised"] for outcome in outcomes):
            raise error or StopTraining("A callback on another rank asked for it.")

    @contextmanager
    def _saving_on(self, kind: type[Exception]) -> Iterator[None]:
        """Save the last whole step if an error of this kind is raised, and saving is possible."""
        try:
            yield
        except kind as error:
            # Saving takes every rank, so the error must be one that all of them have raised.
            is_on_all_ranks = isinstance(error, RunError) and not isinstance(error, OutOfMemory)
            if (is_on_all_ranks or self.world.size == 1) and not self.training_step.is_half_done:
                self._save()
            raise

    def _save(self, may_return_early: bool = False) -> None:
        if self.checkpoint_config.every == 0 or self.state.step == 0:
            return
        self.state.skipped_in_a_row = self.optimizer.skipped_in_a_row
        self.checkpoints.save(self.state, self.optimizer.tensors(), may_return_early)


def _error_of(call: Callable[[], object]) -> BaseException | None:
    """Call users' code, and return what it raises."""
    try:
        call()
    except BaseException as error:
        return error
    return None
