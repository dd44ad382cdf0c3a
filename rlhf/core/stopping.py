"""Decide when a run is done: after its steps, or earlier at a limit."""

import time

from rlhf.checkpoint.manager import RunState
from rlhf.config.schema import EvalConfig, RunConfig
from rlhf.distributed.world import World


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
