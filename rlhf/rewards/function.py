"""A reward written as a function for TRL, verl or OpenRLHF, sync or async. Its parameters tell which."""

import copy
import hashlib
import inspect
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.data.text_formats import plain_name
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.rewards import openrlhf
from rlhf.rewards.base import BadReply, RewardResult, as_score, one_each
from rlhf.rewards.builtin import BUILT_IN
from rlhf.rewards.calls import Caller, spread
from rlhf.utils.plugins import load_named, load_object

_TRL = (
    "prompts",
    "completions",
    "completion_ids",
    "finished",
    "trainer_state",
    "log_extra",
    "log_metric",
)
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


class FunctionScorer:
    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        columns: set[str],
        steps: int,
        decode: openrlhf.Decode,
        caller: Caller,
        world: World,
    ) -> None:
        self.name, self._options, self._steps = f"reward.function={name}", options, steps
        self._decode, self._caller, self._world = decode, caller, world
        self._function = _load(name)
        parameters = inspect.signature(self._function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._accepted = None if any(p.kind == p.VAR_KEYWORD for p in parameters) else set(named)
        # A parameter finds its column however the file spells it.
        spelt = {
            plain_name(parameter): parameter for parameter in named if parameter not in columns
        }
        self._columns = {c: spelt.get(plain_name(c), c) for c in sorted(columns) if c not in _TRL}

        self._form: Callable[[list[Prompt], list[Episode], int], list[RewardResult]]
        if "solution_str" in named:
            self._form, available = self._as_verl, [*_VERL]
            if "ground_truth" in named and not columns & {"answer", "ground_truth"}:
                raise UserError(
                    f"{self.name} needs ground_truth. Set data.answer_column to one of: {', '.join(sorted(columns))}."
                )
        elif (
            len(named) >= 3
            and next(iter(named)) in ("queries", "query")
            and "completions" not in named
        ):
            self._form, available = self._as_openrlhf, list(named)[:3]
            openrlhf.check_labels(columns, self.name)
        else:
            self._form, available = self._as_trl, [*_TRL, *self._columns.values()]
        available += options
        if missing := [
            key for key, p in named.items() if p.default is p.empty and key not in available
        ]:
            raise UserError(
                f"{self.name} needs the argument {missing[0]}, which is neither a column of the data nor in "
                f"reward.kwargs. It can be given: {', '.join(available)}."
            )
        if self._accepted is not None and (unknown := set(options) - self._accepted):
            raise UserError(
                f"reward.kwargs.{min(unknown)} is not an argument of {name}. It takes: {', '.join(named)}."
            )
        file = Path(name.rpartition(":")[0] or name).expanduser()
        file = (
            file
            if file.suffix == ".py"
            else Path(getattr(inspect.getmodule(self._function), "__file__", ""))
        )
        self.fingerprint = hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()[
            :16
        ]
        if name.startswith("python:"):  # it may depend on anything in the caller's process
            self.fingerprint = uuid.uuid4().hex

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        each_alone = self._form == self._as_verl
        size = 1 if each_alone else max(len(episodes), 1)
        starts = range(0, len(episodes), size)
        jobs: list[Any] = [
            partial(self._form, prompts[i : i + size], episodes[i : i + size], step) for i in starts
        ]
        with self._world.propagate_errors():
            # Elsewhere than in the main thread, a verifier's alarms raise an error that it may well turn into a 0.
            side_by_side = each_alone and (
                self._caller.options.threads or inspect.iscoroutinefunction(self._function)
            )
            return spread(self._caller.run(jobs, in_place=not side_by_side), [size] * len(jobs))

    def _call(self, *positional: Any, **offered: Any) -> Any:
        arguments = {
            k: v
            for k, v in (offered | self._options).items()
            if self._accepted is None or k in self._accepted
        }
        return self._caller.result_of(self._function(*positional, **arguments))

    def _as_trl(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        verdicts = [RewardResult() for _ in episodes]

        def log_extra(name: str, values: Any) -> None:
            for verdict, value in zip(
                verdicts,
                one_each(values, len(episodes), f"{self.name} logged as {name}"),
                strict=True,
            ):
                verdict.log(name, value)

        returned = self._call(
            **{
                name: [prompt.columns.get(column) for prompt in prompts]
                for column, name in self._columns.items()
            },
            prompts=[copy.deepcopy(prompt.content) for prompt in prompts],
            completions=[
                e.response if isinstance(p.content, str) else copy.deepcopy(e.messages)
                for p, e in zip(prompts, episodes, strict=True)
            ],
            completion_ids=[episode.tokens[episode.start :] for episode in episodes],
            finished=[episode.finished for episode in episodes],
            trainer_state=SimpleNamespace(global_step=step, max_steps=self._steps),
            log_extra=log_extra,
            log_metric=lambda name, value: log_extra(name, [value] * len(episodes)),
        )
        values = one_each(returned, len(episodes), f"{self.name} returned")
        for verdict, value, episode in zip(verdicts, values, episodes, strict=True):
            verdict.score = as_score(value, episode, self.name)
        return verdicts

    def _as_verl(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        columns = copy.deepcopy(prompts[0].columns)
        truth, source = (
            columns.pop("answer", columns.get("ground_truth")),
            columns.pop("data_source", prompts[0].source),
        )
        extra = columns["extra_info"] if isinstance(columns.get("extra_info"), dict) else columns
        returned = self._call(
            data_source=source,
            solution_str=episodes[0].response,
            ground_truth=truth,
            extra_info={"num_turns": None, "rollout_reward_scores": {}} | extra,
        )
        logged = dict(returned) if isinstance(returned, dict) else {"score": returned}
        if "score" not in logged:
            raise BadReply(
                f"{self.name} returned a dictionary without the key score. It has: {', '.join(map(str, logged))}."
            )
        verdict = RewardResult(as_score(logged.pop("score"), episodes[0], self.name))
        for name, value in logged.items():
            verdict.log(name, value)
        return [verdict]

    def _as_openrlhf(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        reply = self._call(*openrlhf.question(prompts, episodes, self._decode).values())
        return openrlhf.verdicts(reply, episodes, self.name)


def _load(name: str) -> Callable[..., Any]:
    if name.startswith("builtin:"):
        return load_named(name, "reward.function", BUILT_IN)()
    if name.endswith(".py"):  # the names that verl and OpenRLHF assume
        path = Path(name).expanduser()
        name += (
            ":reward_func"
            if path.is_file() and b"def reward_func(" in path.read_bytes()
            else ":compute_score"
        )
    return load_object(name, "reward.function")
