"""Split a step's responses into calls of a reward, and try each again if it fails."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rlhf.config.schema import RewardConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.errors import UserError
from rlhf.rewards.base import RewardResult
from rlhf.usercode.failures import CallFailed
from rlhf.usercode.runner import Runner
from rlhf.utils.retries import with_retries

ScoreBatch = Callable[[list[Prompt], list[Episode]], list[RewardResult]]


class RewardCaller:
    """Makes the calls of all of a run's reward terms, within the limits of the `reward` section."""

    def __init__(self, options: RewardConfig, is_stopping: Callable[[], bool]) -> None:
        self._options = options
        self._is_stopping = is_stopping
        self._runner = Runner("reward", options.timeout_seconds, options.concurrency, is_stopping)

    def score_in_batches(
        self,
        score_batch: ScoreBatch,
        prompts: list[Prompt],
        episodes: list[Episode],
        batch_size: int,
        concurrently: bool,
    ) -> list[RewardResult]:
        """Return a result for each episode. Those of a call that failed hold its cause.

        Unless they run `concurrently`, the calls are made one by one, and in the main thread if
        this is it.
        """
        causes: list[str] = []

        def should_give_up() -> bool:
            return self._is_stopping() or (bool(causes) and self._options.on_failure == "stop")

        def score_from(start: int) -> list[RewardResult]:
            batch = slice(start, start + batch_size)
            if not should_give_up():
                job = partial(score_batch, prompts[batch], episodes[batch])
                try:
                    return self._call_with_retries(job, should_give_up)
                except CallFailed as failure:
                    causes.append(str(failure))
                    cause = str(failure)
            else:
                cause = "was interrupted"
            if causes and self._options.on_failure == "stop":
                cause = causes[0]  # the others were cut short by it
            return [RewardResult(failure=cause) for _ in episodes[batch]]

        self._runner.check_abandoned_calls()
        starts = range(0, len(episodes), batch_size)
        if concurrently:
            with ThreadPoolExecutor(self._options.concurrency) as pool:
                batches = list(pool.map(score_from, starts))
        else:
            batches = [score_from(start) for start in starts]
        return [result for batch in batches for result in batch]

    def _call_with_retries(
        self, job: Callable[[], list[RewardResult]], should_give_up: Callable[[], bool]
    ) -> list[RewardResult]:
        tries = 0

        def attempt() -> list[RewardResult]:
            nonlocal tries
            tries += 1
            try:
                return self._runner.call(job)
            except CallFailed as failure:
                _refuse_signals_in_threads(failure.__cause__)
                raise

        options = self._options
        try:
            return with_retries(attempt, options.retries, options.timeout_seconds, should_give_up)
        except CallFailed as failure:
            if tries == 1:
                raise
            raise CallFailed(f"{failure} ({tries} tries)") from failure


def _refuse_signals_in_threads(error: BaseException | None) -> None:
    if isinstance(error, ValueError) and "signal" in str(error) and "thread" in str(error):
        raise UserError(
            "The reward uses signals, which work in a main thread only. Set "
            "reward.processes=true, or else reward.threads=false and rollout.max_staleness=0."
        )
