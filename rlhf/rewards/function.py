"""A reward written as a Python function, sync or async, or as a factory that makes one."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from rlhf.config.schema import RewardConfig, RewardSource
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import RunError, UserError
from rlhf.rewards.answers import BadAnswer, is_missing
from rlhf.rewards.base import BadReply, RewardResult, RowCheck, one_per_response
from rlhf.rewards.builtin import ANSWER_CHECKS
from rlhf.rewards.calls import RewardCaller
from rlhf.rewards.forms import Decode, Form, choose_form
from rlhf.rewards.loading import Parameters, fingerprint, is_ours, never_returns
from rlhf.usercode.failures import call_inline, describe_failure
from rlhf.usercode.workers import WorkerPool
from rlhf.utils.threads import awaited


class Logged(NamedTuple):
    """What a function passed to `log_extra` or `log_metric`."""

    name: str
    value: Any
    is_per_response: bool


@dataclass
class Invocation:
    """One call of a function. It offers TRL's two loggers under those of `logger_names`."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    logger_names: tuple[str, ...] = ()

    def __call__(self) -> tuple[Any, list[Logged]]:
        logged: list[Logged] = []

        def log_extra(name: str, values: Any) -> None:
            logged.append(Logged(name, _snapshot(values), is_per_response=True))

        def log_metric(name: str, value: Any) -> None:
            logged.append(Logged(name, _snapshot(value), is_per_response=False))

        loggers = {"log_extra": log_extra, "log_metric": log_metric}
        kwargs = {name: loggers[name] for name in self.logger_names} | self.kwargs
        return awaited(self.function(*self.args, **kwargs)), logged


def _snapshot(value: Any) -> Any:
    """The function may go on to change a list or a tensor that it has logged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, list) else value


class FunctionScorer:
    """Checks a function's parameters against the data, and calls it in its own form."""

    def __init__(
        self,
        function: Callable[..., Any],
        source: RewardSource,
        options: RewardConfig,
        columns: set[str],
        max_steps: int,
        decode: Decode,
        caller: RewardCaller,
        world: World,
        has_environments: bool = False,
    ) -> None:
        reference = str(source.function)
        self.name = f"reward.function={reference}"
        self._caller = caller
        self._world = world
        self._function = function
        self._kwargs = source.kwargs
        self.fingerprint = fingerprint(reference, self._function)

        form_of = partial(
            choose_form,
            self.name,
            columns=columns,
            max_steps=max_steps,
            decode=decode,
            has_environments=has_environments,
        )
        self._parameters = Parameters(self._function)
        self._form: Form = form_of(self._parameters)
        self._parameters.check(reference, self._form.names, self._kwargs)
        if self._may_be_a_factory() and callable(product := self._call_factory()):
            self._function = product
            self._kwargs = {}
            self._parameters = Parameters(product)
            self._form = form_of(self._parameters)
            self._parameters.check(reference, self._form.names, {})

        self._workers = WorkerPool("reward.processes") if options.processes else None
        # Outside a main thread, a verifier's alarm raises an error that it may well turn into a 0.
        may_overlap = (
            options.threads or options.processes or inspect.iscoroutinefunction(self._function)
        )
        self._is_concurrent = may_overlap and not self._form.is_batched
        self._checks_answers = is_ours(self._function) and self._function in ANSWER_CHECKS

    def check_rows(self, prompts: Iterable[Prompt], check: RowCheck) -> None:
        """Try a built-in reward's arguments, and an answer check on every row's answer.

        Every rank must call this, with its share of the rows.
        """
        if not is_ours(self._function):
            return
        with self._world.propagate_errors():
            for prompt in prompts if self._checks_answers else itertools.islice(prompts, 1):
                if self._checks_answers and is_missing(prompt.columns.get("answer")):
                    check.add_inapplicable(prompt, "it has no answer")
                else:
                    check.add(prompt, self._try_on(prompt))
        check.conclude(self.name, "Check data.answer_column")

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        if not self._checks_answers:
            return self._score(prompts, episodes, step)
        # The rows that cannot be judged were allowed at the start, and get no score.
        rows = [row for row, prompt in enumerate(prompts) if self._try_on(prompt) is None]
        answers = [_answer_alone(episodes[row]) for row in rows]
        results = self._score([prompts[row] for row in rows], answers, step)
        result_of_row = dict(zip(rows, results, strict=True))
        return [result_of_row.get(row) or RewardResult() for row in range(len(prompts))]

    def _try_on(self, prompt: Prompt) -> str | None:
        """Have a built-in reward score an empty reply. Return why it cannot, if the row is why."""
        silence = Episode([0, 0], [False, True], [0.0])
        try:
            self._invocation([prompt], [silence], step=0)()
        except BadAnswer as error:
            return error.reason
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} cannot use its kwargs {self._kwargs}: {error}.") from None
        return None

    def _score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        batch_size = max(len(episodes), 1) if self._form.is_batched else 1
        score_batch = partial(self._score_batch, step=step)
        with self._world.propagate_errors():
            return self._caller.score_in_batches(
                score_batch, prompts, episodes, batch_size, self._is_concurrent
            )

    def _may_be_a_factory(self) -> bool:
        """A factory is a class, or a function that asks for nothing about the responses."""
        if inspect.isclass(self._function):
            return True
        reads_responses = any(self._parameters.accepts(name) for name in self._form.names)
        return not reads_responses and not inspect.iscoroutinefunction(self._function)

    def _call_factory(self) -> Any:
        try:
            return call_inline(self.name, self._function, **deepcopy(self._kwargs))
        except RunError:
            raise
        except Exception as error:
            raise UserError(f"{self.name} {describe_failure(error)}.") from error

    def _invocation(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> Invocation:
        accepts = self._parameters.accepts
        args, offered = self._form.arguments(prompts, episodes, step)
        kwargs = {name: value for name, value in offered.items() if accepts(name)}
        logger_names = tuple(filter(accepts, self._form.logger_names))
        return Invocation(self._function, args, kwargs | deepcopy(self._kwargs), logger_names)

    def _score_batch(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        invocation = self._invocation(prompts, episodes, step)
        returned, logged = self._workers.call(invocation) if self._workers else invocation()
        if returned is None and not self._form.is_batched and never_returns(self._function):
            # In a sum, the other terms would hide it.
            raise BadReply(f"{self.name} has no `return`, so it gives no score. Return a number.")

        results = self._form.read(returned, episodes, self.name)
        for name, value, is_per_response in logged:
            if is_per_response:
                values = one_per_response(value, len(episodes), f"{self.name} logged as {name}")
            else:
                values = [value] * len(episodes)
            for result, response_value in zip(results, values, strict=True):
                result.log(name, response_value)
        return results


def _answer_alone(episode: Episode) -> Episode:
    """Return the episode as an answer check reads it: its last reply, without the thought."""
    transcript = episode.transcript
    ending = "stop" if transcript.has_answered else episode.ending
    answer = replace(transcript, response=transcript.answer, thought="", conversation=[])
    return replace(episode, transcript=answer, ending=ending)
