"""The loop that every kind of training shares: take a step, evaluate, log, save, and export."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import transformers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from rlhf.checkpoint.best import BestRule
from rlhf.checkpoint.code_digest import code_digest, weights_digest
from rlhf.checkpoint.manager import CheckpointManager, RunState
from rlhf.checkpoint.tensors import StoredTensor
from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config, EvalConfig, RunConfig
from rlhf.core.callbacks import CallbackRunner, as_callbacks
from rlhf.core.evaluator import evaluation_rows
from rlhf.core.optimizer import Optimizer
from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.errors import RunError, StopTraining, UserError
from rlhf.models.precision import Precision
from rlhf.tracking.rows import Row, json_safe
from rlhf.tracking.tracker import check_tracking, open_tracker
from rlhf.utils.devices import OutOfMemory, deterministic_kernels, peak_bytes
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]


class StoppingRule:
    """Gives the same answer on every rank.

    All but the time limit follows from the run's state, so a repeated command stays finished.
    """

    def __init__(self, run: RunConfig, evaluation: EvalConfig, world: World) -> None:
        self._run = run
        self._eval = evaluation
        self._world = world
        self._started = 0.0
        self._is_out_of_time = False

    def start_clock(self) -> None:
        """Count `run.max_seconds` from now."""
        self._started = time.monotonic()

    def read_clock(self) -> None:
        """Note whether the time is up. Every rank must call this."""
        if self._run.max_seconds is not None:
            seconds = max(self._world.gather(time.monotonic() - self._started))
            self._is_out_of_time = seconds >= self._run.max_seconds

    def is_done(self, state: RunState) -> bool:
        """Whether no further step is to be taken."""
        return state.step >= self._run.steps or self.early_reason(state) is not None

    def early_reason(self, state: RunState) -> str | None:
        """Return a sentence that says which limit ends the run before its last step, if any."""
        run = self._run
        if state.step >= run.steps:
            return None
        if state.stop_reason is not None:
            return state.stop_reason
        if run.max_responses is not None and state.responses >= run.max_responses:
            return f"It has sampled run.max_responses={run.max_responses} responses."
        if self._is_out_of_patience(state):
            return (
                f"No evaluation of the last eval.patience={self._eval.patience} was better than "
                f"step {state.best_step}."
            )
        if self._is_out_of_time:
            return f"run.max_seconds={run.max_seconds:g} have passed. To go on, resume the run."
        return None

    def _is_out_of_patience(self, state: RunState) -> bool:
        every = self._eval.every
        if self._eval.patience is None or state.best_step is None or not every:
            return False
        evaluations_since_best = state.step // every - state.best_step // every
        return evaluations_since_best >= self._eval.patience


class Evaluation(Protocol):
    """Scores the current weights on held-out data."""

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics, and any episodes of this rank. Every rank must call this."""


class StepResult(NamedTuple):
    """What one step has to report. Only rank 0 has the rows of the samples."""

    metrics: Metrics
    samples: list[dict[str, Any]]


class RunContext:
    """A run's folder, opened and locked before any weights load. Every rank must make one.

    Args:
        callbacks: The user's, by the names that messages call them.
        reward_code: The user's functions that decide a score, by which a resume notices other code.
        is_prelude: Whether it leads up to another run, and is repeated with that one's settings.

    Attributes:
        resources: Closes the folder, and whatever else the run opens.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        has_critic: bool = False,
        callbacks: Mapping[str, Any] | None = None,
        reward_code: Sequence[Any] = (),
        is_prelude: bool = False,
    ) -> None:
        self.config = config
        self.world = world
        self.reward_code = reward_code
        self.wandb_mode = check_tracking(config, world)
        with world.propagate_errors():
            self._callbacks = as_callbacks(callbacks or {}, config, world.is_main)
        self.stopping = StoppingRule(config.run, config.eval, world)
        digests = world.on_main(lambda: _reward_digests(config, reward_code))
        is_done = None if is_prelude else self.stopping.is_done
        self.checkpoints = CheckpointManager(config, world, has_critic, digests, is_done)
        self.resources = ExitStack()
        if config.run.deterministic and world.device.type == "cuda":
            self.resources.enter_context(deterministic_kernels())
        self.resources.enter_context(world.progress.shown(world.is_main))
        self.resources.enter_context(closing(self.checkpoints))
        logger.info("Run folder: %s", self.checkpoints.path)

    def show(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        expects_an_end: bool = False,
    ) -> None:
        """Name what callbacks are shown, and whether a response that is cut off is a fault."""
        precision = Precision.resolve(self.config.model.precision, self.world.device)
        self.callbacks = CallbackRunner(model, tokenizer, precision, self._callbacks)
        self.expects_an_end = expects_an_end

    def close(self) -> None:
        """Unlock the folder."""
        self.resources.close()


class TrainingLoop:
    """Trains from the folder's checkpoint to the end of the run. Every rank must call each method.

    Attributes:
        state: All that the run consists of, besides its weights and its optimiser.
        listeners: Each is called with the metrics of every step, once they are logged.
    """

    def __init__(
        self, context: RunContext, optimizer: Optimizer, evaluator: Evaluation | None
    ) -> None:
        """Load the checkpoint, if there is one, and cut the logs back to it."""
        self.context = context
        self.config = config = context.config
        self.world = context.world
        self.progress = context.world.progress
        self.checkpoints = context.checkpoints
        self.stopping = context.stopping
        self.callbacks = context.callbacks
        self.optimizer = optimizer
        self.evaluator = evaluator
        self.best = BestRule(config)
        self.needs_reward = False  # whether a run in which nothing was scored has learnt nothing
        self.listeners: list[Callable[[Metrics], object]] = []
        self.state = self.checkpoints.begin(self.load)
        optimizer.skipped_in_a_row = self.state.skipped_in_a_row
        self.tracker = open_tracker(
            config, self.world, self.checkpoints, context.wandb_mode, context.expects_an_end
        )
        context.resources.push(lambda kind, *_: self.tracker.close(failed=kind is not None))

    def take_step(self, step: int) -> StepResult:
        """Take the step. `state` changes only at its end, so an interruption leaves no trace."""
        raise NotImplementedError

    def export(self, path: Path) -> None:
        """Write the trained model to a new folder."""
        raise NotImplementedError

    def publish(self, for_evaluation: bool) -> None:
        """Give any sampler the current weights, and for an evaluation keep it free."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what a checkpoint holds."""
        return self.optimizer.tensors()

    def load(self, tensors: Iterable[tuple[str, StoredTensor]]) -> None:
        """Take back what `tensors` gave."""
        self.optimizer.load(tensors)

    @property
    def is_half_done(self) -> bool:
        """Whether the weights have been updated by a step that has not finished."""
        return False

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
            if self.is_half_done:  # These weights belong to no step, so they cannot be saved.
                raise UserError(
                    "StopTraining was raised in the middle of an update. Raise it in a callback."
                ) from stop
            self.state.stop_reason = str(stop)
        if (reason := self.stopping.early_reason(self.state)) is not None:
            logger.info("Training ends after step %d. %s", self.state.step, reason)
        self._save()
        if self.needs_reward and self.state.responses and not any(self.state.reward_moments):
            raise UserError(
                "No response had a reward, so nothing was trained and nothing is exported. Check "
                "that the reward returns a number."
            )
        self.checkpoints.export(
            self.state.step, lambda: self.export(self.checkpoints.path / "final")
        )
        self.tracker.conclude()
        with suppress(StopTraining):
            self._announce("on_end")

    def step(self) -> None:
        """Take one step, and leave its results in `state.unreported`."""
        step = self.state.step + 1
        started = time.perf_counter()
        self.progress.begin_step(step, self.config.run.steps)
        self.begin("train")
        result = self.take_step(step)

        metrics = {"step": step, **result.metrics, **self.progress.seconds()}
        metrics["perf/step_seconds"] = time.perf_counter() - started
        metrics["perf/peak_memory_gb"] = peak_bytes(self.world.device) / 1e9
        self.state.step = step
        self.state.unreported = {"metrics": metrics, "samples": result.samples}

    def begin(self, purpose: str) -> None:
        """Get ready to sample from the current weights, for the purpose "train" or "eval"."""
        # Our own random streams are derived. The global ones are seeded for users' code.
        seed = derive_seed(self.config.run.seed, purpose, self.state.step, self.world.rank)
        transformers.set_seed(seed % 2**32)
        self.publish(for_evaluation=purpose == "eval")

    def _finish_step(self) -> None:
        """Evaluate the last step if that is due, call back, log it, and save if that is due."""
        if self.state.unreported is None:
            return
        with self._saving_on(Exception):
            unreported = self.state.unreported
            metrics, rows = self._with_evaluation(unreported["metrics"], unreported["samples"])
            # Whatever a callback raises waits until the step is logged.
            samples = [row for row in rows if row["split"] != "example"]
            event = self.callbacks.event(self.state.step, json_safe(metrics), samples)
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
        every = self.config.checkpoint.every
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
        return self.state.step % self.config.eval.every == 0 or self.stopping.is_done(self.state)

    def _with_evaluation(self, metrics: Metrics, samples: list[Row]) -> tuple[Metrics, list[Row]]:
        """Add an evaluation's scores and samples to those of the step, if one is due."""
        if self.evaluator is not None and self._is_evaluation_due():
            self.begin("eval")
            scores, episodes = self.evaluator.evaluate()
            metrics = metrics | scores | self.progress.seconds()
            samples = samples + evaluation_rows(
                self.evaluator, episodes, self.state.step, self.world
            )
        return metrics, samples

    def _score_resumed_step(self) -> None:
        """When the best is chosen anew, the weights that the run goes on from are the start."""
        state = self.state
        lacks_start = state.step > 0 and state.best_step is None and state.unreported is None
        if self.evaluator is None or not self.best.needs_evaluation:
            return
        if lacks_start and not self.stopping.is_done(state):
            self.begin("eval")
            scores, _ = self.evaluator.evaluate()
            self.best.update(state, json_safe(scores))

    def _check_skipped_updates(self) -> None:
        if self.optimizer.skipped_in_a_row < self.config.update.max_skipped:
            return
        self.optimizer.skipped_in_a_row = 0  # The resumed run gets as many tries again.
        raise RunError(
            f"{self.config.update.max_skipped} gradients in a row were not finite, and none was "
            "applied. Look for huge rewards, lower optim.lr, or set model.precision=fp32; then "
            "repeat the command."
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
            if (is_on_all_ranks or self.world.size == 1) and not self.is_half_done:
                self._save()
            raise

    def _save(self, may_return_early: bool = False) -> None:
        if self.config.checkpoint.every == 0 or self.state.step == 0:
            return
        self.state.skipped_in_a_row = self.optimizer.skipped_in_a_row
        self.checkpoints.save(self.state, self.tensors(), may_return_early)


def _reward_digests(config: Config, functions: Sequence[Any]) -> dict[str, str]:
    """Return digests of the reward's functions and local models, by which a resume sees others."""
    sources = [source for source, _ in reward_entries(config.reward).values()]
    models = "".join(weights_digest(Path(source.model)) for source in sources if source.model)
    return {"reward_source": code_digest(list(functions)), "reward_models": models}


def _error_of(call: Callable[[], object]) -> BaseException | None:
    """Call users' code, and return what it raises."""
    try:
        call()
    except BaseException as error:
        return error
    return None
